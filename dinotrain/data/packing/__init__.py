"""`dinotrain pack`, which writes any source as shuffled WebDataset shards."""

"""WebDataset shards: finding, indexing, reading and writing them."""

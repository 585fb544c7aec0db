"""WebDataset shards: finding, scanning, indexing and caching them."""

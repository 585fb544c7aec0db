"""A folder of features in `.npy` shards: its format, and how it is written and resumed."""

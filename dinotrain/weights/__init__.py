"""Opens any `model=` as a `StoredBackbone`, and reads and writes dinotrain's own folders of weights."""

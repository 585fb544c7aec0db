"""Labels, groups and other metadata: reading tables, and matching their rows to images."""

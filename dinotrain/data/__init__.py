"""From image files to micro-batches, as a function of (seed, step, micro-batch)."""

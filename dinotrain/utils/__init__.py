"""Plumbing that knows nothing of DINO: files, storage, signals, processes and the host."""

"""Plumbing that knows nothing of DINO: signals, processes, files and the host."""

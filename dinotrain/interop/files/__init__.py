"""Reads and writes files of tensors one tensor at a time. Reading never runs code from a file."""

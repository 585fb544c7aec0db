"""Targets and loss terms: tensors in, tensors out."""

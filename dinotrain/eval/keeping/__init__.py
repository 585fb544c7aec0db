"""Keeps what an evaluation has learnt: its head, its validation predictions, and examples for the report."""

"""The kinds of image source, and `opening.py`, which chooses the kind that a path names."""

"""Decodes an image file's bytes into pixels. Start with `images.py`."""

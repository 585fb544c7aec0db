"""Reads tiles of whole-slide images."""

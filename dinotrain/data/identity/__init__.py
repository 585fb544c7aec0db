"""Tells whether data has changed since a result was made from it, and which images are copies of each other."""

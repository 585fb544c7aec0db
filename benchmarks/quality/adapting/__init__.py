"""Compares ways to adapt a released model to a small set of images, without labels."""

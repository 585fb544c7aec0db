"""Reads images from Parquet and Arrow files."""

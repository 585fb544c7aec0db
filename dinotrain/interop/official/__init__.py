"""Importing from the official trainers, and exporting to them."""

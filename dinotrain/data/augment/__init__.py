"""Crops, colour distortions and masks."""

"""Reads satellite scenes and other GeoTIFFs."""

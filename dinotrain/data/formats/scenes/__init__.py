"""Satellite scenes."""

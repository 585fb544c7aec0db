"""Measurements of speed, memory and learning."""

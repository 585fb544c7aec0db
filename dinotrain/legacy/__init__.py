"""Readers of what earlier releases stored."""

"""Measurements of what runs learn, and of whether they survive interruptions."""

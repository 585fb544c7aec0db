"""Scores for a frozen backbone."""

"""Watches a run: its health, speed and scores, its ranks and its images, and whether it is asked to stop."""

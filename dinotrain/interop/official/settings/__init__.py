"""Translates the settings of the official trainers to ours, and back.

Throughout this package, "ours" means dinotrain's settings, and "theirs" or "official" means the other trainer's.
"""

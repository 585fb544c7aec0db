"""Decides which files of a folder are images, and which are masks, thumbnails or dinotrain's outputs."""

"""The one path from images to features."""

"""Puts the predictions for the tiles of a slide or scene together as a map."""

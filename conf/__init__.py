"""Hydra groups: recipes, and the methods, model sizes and data they are made of."""

"""Ranks, their devices and their collectives."""

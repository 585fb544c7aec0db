"""Estimates of a job's memory and time."""

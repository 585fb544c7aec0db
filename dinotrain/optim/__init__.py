"""Schedules, parameter groups, clipping, AdamW and the EMA."""

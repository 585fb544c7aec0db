"""Schedules, parameter groups, clipping, AdamW and the moving average."""

"""The loop, the step and their placement on devices."""

"""Augmentation: crops, colour distortions and masks. Random numbers are drawn on the CPU and applied on the device."""

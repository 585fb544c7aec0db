"""Which images, and which random draws, each step gets."""

"""Resolves the final settings of a command. `order.py` shows where the values of a training run come from."""

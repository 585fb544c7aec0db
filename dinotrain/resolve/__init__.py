"""The final settings of a command."""

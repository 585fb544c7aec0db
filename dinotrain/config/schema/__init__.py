"""The dataclasses of all settings. Each field carries its help text and its limits."""

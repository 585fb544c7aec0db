"""Plain modules that know nothing of ranks or files."""

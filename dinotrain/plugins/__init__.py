"""Plug-ins: their base classes, the registry, and loading users' files."""

"""Plug-ins: their base classes, the registry, the loading of users' files, and their settings."""

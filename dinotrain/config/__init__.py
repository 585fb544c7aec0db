"""The settings as dataclasses, and the code that parses, composes, checks and lists them.

`dinotrain.resolve` decides which value each setting finally gets.
"""

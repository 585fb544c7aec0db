"""The heads that `eval` keeps, and that `predict` and `export` use: their modules, and their files."""

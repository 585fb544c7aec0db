"""Where each network of a job starts from: random weights, a backbone, an earlier stage, a resume or a fork.

`find.py` chooses a `Start`, and checks it before any weight is allocated.
"""

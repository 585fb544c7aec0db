"""Whether data is the same as when a result was made from it. Every command asks `record.py`."""

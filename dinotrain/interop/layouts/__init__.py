"""How other libraries name and shape a backbone's tensors. Each layout is stated once, for reading and for writing.

Throughout this package, "ours" means dinotrain's name for a tensor, and "theirs" means the other library's.
"""

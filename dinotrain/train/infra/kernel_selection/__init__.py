"""On a GPU, versions and shapes not seen before, each fast path runs against its reference before training uses it."""

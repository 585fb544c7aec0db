"""The tasks of `dinotrain eval`. Each gives the same result on any number of ranks, up to rounding."""

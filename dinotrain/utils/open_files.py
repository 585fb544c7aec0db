"""The limit on open files."""

import resource


def raise_open_file_limit() -> None:
    """The usual soft limit is 1,024. Rank 0 holds three sockets for each peer, and its loader workers inherit them."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

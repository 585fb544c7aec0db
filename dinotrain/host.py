"""The machine that this process runs on."""

import os
import socket


def host_name() -> str:
    """As SLURM knows it."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()

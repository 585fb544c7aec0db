"""Prints the notices that come with resolved settings."""

import os
import sys
from collections.abc import Sequence
from typing import TextIO


def show_notices(notices: Sequence[str], stream: TextIO | None = None) -> None:
    """Only rank 0 prints, since all ranks have the same settings."""
    if os.environ.get("RANK", "0") != "0":
        return
    for notice in notices:
        print(f"notice: {notice}", file=stream or sys.stdout, flush=True)

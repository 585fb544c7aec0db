"""Derives seeds for PyTorch's generators from a key, such as the run's seed and a module's name."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def keyed_seed(*key: int | str) -> int:
    """A 64-bit hash of `key`. Do not change the formula: the initial weights of every stored run depend on it."""
    text = "/".join(str(part) for part in key)
    digest = hashlib.sha256(text.encode()).digest()
    return int.from_bytes(digest[:8], "little")


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Seeds PyTorch's global generator within the block, for layers that initialise themselves from it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(keyed_seed(*key))
        yield

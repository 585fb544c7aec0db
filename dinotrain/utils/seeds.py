"""Seeds for PyTorch's generators that follow from a run's seed, a name and a place."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def keyed_seed(*key: int | str) -> int:
    """Changing the rule would change the initial weights of every stored run."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, key)).encode()).digest()[:8], "little")


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """For layers that initialise themselves from the global generator, which is put back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(keyed_seed(*key))
        yield

"""Puts back the process-wide switches that training and inference set, for a caller whose program goes on."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dinotrain.utils.torch_internals import child_handler_restored, switches_restored


@contextmanager
def process_restored() -> Iterator[None]:
    """The caller's gradient mode and autocast have no effect within."""
    environment, open_files = dict(os.environ), resource.getrlimit(resource.RLIMIT_NOFILE)
    strict, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    gpu, dtype = torch.cuda.current_device() if torch.cuda.is_initialized() else None, torch.get_default_dtype()
    excepthook = sys.excepthook  # a new process group wraps it
    torch.set_default_dtype(torch.float32)
    try:
        with (
            switches_restored(),
            child_handler_restored(),
            torch.random.fork_rng(devices=[]),  # a DataLoader draws a seed, which nothing here uses
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cuda" if gpu is not None else "cpu", enabled=False),
        ):
            yield
    finally:
        sys.excepthook = excepthook
        torch.set_default_dtype(dtype)
        if gpu is not None:
            torch.cuda.set_device(gpu)
        if torch.are_deterministic_algorithms_enabled() != strict or warns:
            torch.use_deterministic_algorithms(strict, warn_only=warns)
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)

"""Restores the process-wide settings that training and inference change, for callers whose program goes on."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dinotrain.utils.torch_internals import restoring_patches, restoring_sigchld_handler


@contextmanager
def process_restored() -> Iterator[None]:
    """Runs a block with PyTorch's default dtype, gradient mode and autocast, and then restores the caller's state."""
    with (
        _restoring_python_state(),
        _restoring_torch_state(),
        restoring_patches(),
        restoring_sigchld_handler(),
        torch.random.fork_rng(devices=[]),  # a DataLoader draws a seed, although nothing here uses it
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cuda" if torch.cuda.is_initialized() else "cpu", enabled=False),
    ):
        torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def _restoring_python_state() -> Iterator[None]:
    environment = dict(os.environ)
    open_file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    excepthook = sys.excepthook  # a new process group wraps it
    try:
        yield
    finally:
        sys.excepthook = excepthook
        resource.setrlimit(resource.RLIMIT_NOFILE, open_file_limits)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


@contextmanager
def _restoring_torch_state() -> Iterator[None]:
    dtype = torch.get_default_dtype()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        if gpu is not None:
            torch.cuda.set_device(gpu)
        if torch.are_deterministic_algorithms_enabled() != deterministic or warn_only:
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)

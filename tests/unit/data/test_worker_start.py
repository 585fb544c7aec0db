"""A worker that hangs inside `os.fork` is replaced, in the loader and in the process pool."""

import multiprocessing
import os
import time

import pytest

from dinotrain.data.loader import Workers, prefetch
from dinotrain.utils import forking
from dinotrain.utils.parallel import in_processes

HANG_S = 20


def in_loader(work, numbers):
    return prefetch(work, numbers, Workers(2))


def in_pool(work, numbers):
    return in_processes(work, numbers, 2)


@pytest.fixture
def hang_forks(monkeypatch):
    """Makes the children of the given forks hang, and returns the list that collects all children's process ids."""
    real_fork = os.fork
    children = []
    hanging = set()

    def fork():
        pid = real_fork()
        if pid == 0 and len(children) in hanging:
            time.sleep(HANG_S)
            os._exit(1)  # so that a test fails instead of hanging
        children.append(pid)
        return pid

    def hang(*numbers):
        hanging.update(numbers)
        return children

    monkeypatch.setattr(os, "fork", fork)
    return hang


def assert_all_ended(children):
    multiprocessing.active_children()  # reaps those that have ended
    for pid in children:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize("in_workers", [in_loader, in_pool])
def test_a_worker_that_hangs_in_the_fork_is_replaced(in_workers, hang_forks, monkeypatch):
    monkeypatch.setattr(forking, "START_TIMEOUTS_S", (0.5, 10))
    children = hang_forks(0)
    assert list(in_workers(lambda number: number**2, range(5))) == [0, 1, 4, 9, 16]
    assert len(children) > 2
    assert_all_ended(children[:1])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from the half-built DataLoader
@pytest.mark.parametrize("in_workers", [in_loader, in_pool])
def test_a_worker_that_never_starts_is_an_error_and_leaves_no_process(in_workers, hang_forks, monkeypatch):
    monkeypatch.setattr(forking, "START_TIMEOUTS_S", (0.5, 0.5))
    children = hang_forks(1, 2)
    with pytest.raises(OSError, match="did not start in 2 attempts"):
        list(in_workers(abs, range(5)))
    assert_all_ended(children)

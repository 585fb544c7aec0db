"""Makes a case's inputs, and runs its two sides in turn."""

import contextlib
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.speed.commands.case import Call, Case, Workload
from benchmarks.speed.commands.child import Usage, time_calls, time_process

T = TypeVar("T")
SIDES = ("ours", "plain")


class CaseFailed(Exception):
    pass


class Timer:
    def __init__(self, scratch: Path, search_path: Path) -> None:
        """`search_path` holds the packages `dinotrain` and `benchmarks` that the timed processes import."""
        self._scratch = scratch
        self._search_path = search_path
        self._made: dict[tuple[object, int, bool], Path] = {}

    def measure(self, case: Case, repeats: int) -> list[dict[str, Any]]:
        """A row for each size, with the lowest of each side's figures."""
        rows: dict[int, dict[str, Any]] = {size: {"size": size, "ours": {}, "plain": {}} for size in case.sizes}
        one_round = self._as_processes if isinstance(case.ours, str) else self._as_calls
        for _ in range(repeats):
            for size, side, usage in one_round(case):
                lowest = rows[size][side]
                for name, value in usage.items():
                    lowest[name] = min(round(value, 5), lowest.get(name, value))
        return list(rows.values())

    def _as_processes(self, case: Case) -> Iterator[tuple[int, str, Usage]]:
        for size in case.sizes:
            for side in SIDES:
                with self._folder() as folder:
                    workload = Workload(self._inputs(case, size), size, folder / "out")
                    arguments = _arguments(getattr(case, side), workload, folder)
                    yield size, side, self._in_child(partial(time_process, arguments), folder)

    def _as_calls(self, case: Case) -> Iterator[tuple[int, str, Usage]]:
        for side in SIDES:
            with self._folder() as folder:
                warmup = Workload(self._inputs(case, case.size, is_warmup=True), case.size, folder / "warmup")
                workloads = [Workload(self._inputs(case, size), size, folder / f"out{size}") for size in case.sizes]
                usages = self._in_child(partial(time_calls, getattr(case, side), warmup, workloads), folder)
            for size, usage in zip(case.sizes, usages, strict=True):
                yield size, side, usage

    def _inputs(self, case: Case, size: int, is_warmup: bool = False) -> Path:
        """A warm-up has inputs of its own, so that it fills no cache with those that are timed."""
        key = case.make, size, is_warmup
        if key not in self._made:
            folder = Path(tempfile.mkdtemp(prefix="inputs-", dir=self._scratch))
            with contextlib.redirect_stdout(sys.stderr):
                case.make(folder, size)
            self._made[key] = folder
        return self._made[key]

    @contextlib.contextmanager
    def _folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder)

    def _in_child(self, call: Callable[[], T], folder: Path) -> T:
        call_file = folder / "timed.call"
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self._search_path), os.environ.get("PYTHONPATH")])),
            "DINOTRAIN_CACHE": str(folder / "cache"),
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
        }
        ended = subprocess.run(
            _python_calling(call, call_file),
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if ended.returncode:
            raise CaseFailed(ended.stdout.decode(errors="replace")[-2000:])
        return pickle.loads(call_file.with_suffix(".result").read_bytes())


def _arguments(side: str | Call, workload: Workload, folder: Path) -> list[str]:
    if isinstance(side, str):
        arguments = [argument.format(**vars(workload)) for argument in shlex.split(side)]
        return [sys.executable, "-m", "dinotrain", *arguments]
    return _python_calling(partial(side, workload), folder / "plain.call")


def _python_calling(call: Callable[[], object], call_file: Path) -> list[str]:
    call_file.write_bytes(pickle.dumps(call))
    return [sys.executable, "-m", "benchmarks.speed.commands.child", str(call_file)]

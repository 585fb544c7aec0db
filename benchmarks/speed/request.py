"""Describes one measurement, and runs it in a new process, so that its peak memory and its crashes affect no other."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dinotrain.config.lengths import with_fitted_heads
from dinotrain.config.schema.training import Config
from dinotrain.resolve.training import load_config
from dinotrain.train.infra.runtime import Runtime

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Request:
    overrides: list[str]
    warmup: int | None = None  # untimed steps; by default, as many as suit the device
    steps: int | None = None
    per_crop_augmentation: bool = False  # the plain loader, in place of the trainer's
    pretend_ranks: int | None = None  # run as rank 0 of this many, with fake collectives

    def plus(self, *overrides: str) -> "Request":
        return replace(self, overrides=[*self.overrides, *overrides])

    def plain(self) -> "Request":
        """The baseline: unpacked, whole logits, eager, no kernel of ours, and each crop augmented in a worker."""
        plain = self.plus("compute.packed=false", "compute.chunked_loss=false", "compute.compile=false")
        return replace(plain.plus("compute.kernels=[]", "compute.first_contact=false"), per_crop_augmentation=True)

    def config(self, ranks: int = 1) -> Config:
        """Unless the overrides set `batch.size`, each rank gets one micro-batch, as in the published runs."""
        return with_fitted_heads(load_config(self._with_batch_size(ranks)))

    def _with_batch_size(self, ranks: int) -> list[str]:
        given = dict(override.partition("=")[::2] for override in self.overrides)
        if "batch.size" in given:
            return self.overrides
        one_micro_batch = [f"batch.size={given['batch.micro']}"] if "batch.micro" in given else []
        micro = load_config([*self.overrides, *one_micro_batch]).batch.micro
        return [*self.overrides, f"batch.size={micro * ranks}"]

    def lengths(self, runtime: Runtime) -> tuple[int, int]:
        """Warm-up and timed steps. On a GPU the warm-up must also drain what workers made while the step compiled."""
        warmup, steps = (2 * runtime.workers.count + 5, 30) if runtime.device.type == "cuda" else (1, 3)
        return self.warmup or warmup, self.steps or steps

    def run_in_subprocess(self, seconds: float | None = None) -> dict[str, Any]:
        """Return the figures, or an `error`."""
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder) / "result.json"
            error = run_python(["-m", "benchmarks.speed.measure", json.dumps(asdict(self)), str(out)], seconds)
            return {"error": error} if error else json.loads(out.read_text())


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run_python(
    arguments: Sequence[str],
    seconds: float | None,
    python: str = sys.executable,
    environment: dict[str, str] | None = None,
) -> str | None:
    """Run Python for at most `seconds`, and return what went wrong, if anything did."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": search_path} | (environment or {})
        process = subprocess.Popen([python, *arguments], stdout=output, stderr=output, env=environment, process_group=0)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"ran out of time after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its loader and compiler workers too
            process.wait()
        output.seek(0)
        return f"exit status {status}: {output.read()[-3000:]}" if status else None

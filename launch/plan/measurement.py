"""Reads the report of `make bench` that `cluster.benchmark` names."""

import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from dinotrain.errors import UserError
from dinotrain.launch.plan.hardware import PlannedGpu
from dinotrain.train.infra.gpus import known_gpu


class Measurement(NamedTuple):
    """One timed training step."""

    overrides: list[str]  # the settings of the run that was timed
    ranks: int
    images_per_rank: int
    step_s: float
    data_wait_s: float  # the part of `step_s` that was spent waiting for the loader
    on_gpu: bool
    hardware: str  # the GPU's name, or "a CPU"


def read_measurement(path: str, gpu: PlannedGpu | None) -> Measurement:
    """Read the report, and refuse it unless it was measured on the hardware that the job is planned for."""
    setting = f"cluster.benchmark={path}"
    try:
        measurement = _parse_report(Path(path).expanduser())
    except (OSError, ValueError, KeyError, TypeError, AttributeError, StopIteration) as error:
        raise UserError(f"{setting} is not the JSON of `make bench`: {str(error) or 'it has no timed step'}") from error
    planned = gpu.info.name if gpu else "a CPU"
    if measurement.on_gpu != (gpu is not None) or not _is_same_hardware(planned, measurement.hardware):
        raise UserError(f"{setting} was measured on {measurement.hardware}, and this job is planned for {planned}")
    return measurement


def _parse_report(path: Path) -> Measurement:
    report = json.loads(path.read_bytes())
    rows = report["rows"]
    row = rows.get("default") or next(row for row in rows.values() if "phase_s" in row)
    arguments = shlex.split(report["command"])
    on_gpu = row["device"] == "cuda"
    return Measurement(
        overrides=[argument for argument in arguments if "=" in argument and not argument.startswith("-")],
        ranks=row["ranks"],
        images_per_rank=row["images_per_rank"],
        step_s=row["step_s"],
        data_wait_s=row["phase_s"]["data"],
        on_gpu=on_gpu,
        hardware=report["card"] if on_gpu else "a CPU",
    )


def _is_same_hardware(planned: str, measured: str) -> bool:
    if known_gpu(planned) or known_gpu(measured):
        return known_gpu(planned) == known_gpu(measured)
    return _letters_and_digits(planned) in _letters_and_digits(measured)


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())

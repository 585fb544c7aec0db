"""Under `compute.precision=auto`, a resume keeps the precision that the run has had."""

from dinotrain.config.schema.training import Config
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.recovery import newest_listed


def numerics_so_far(config: Config, folder: RunFolder, on_gpu: bool) -> str | None:
    """The precision of the run's newest checkpoint, as in `record.numerics`. None for a new run or a fork."""
    saved = _newest_checkpoint(config, folder)
    if saved is None:
        return None
    if saved.config.record.numerics:
        return saved.config.record.numerics
    # The oldest checkpoints do not record it. For them, `auto` meant float32 on any CPU.
    precision = saved.config.compute.precision
    if precision == "bf16" or (precision == "auto" and on_gpu):
        return "bfloat16"
    return "float32"


def _newest_checkpoint(config: Config, folder: RunFolder) -> Checkpoint | None:
    students = [RunFolder(folder.path / name) for name in config.students]
    for run in (folder, *students, RunFolder(folder.teacher_heads)):
        if saved := newest_listed(run):
            return saved
    return None

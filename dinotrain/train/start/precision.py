"""Under `compute.precision=auto`, a resume keeps the precision that the run has had."""

from dinotrain.config.schema.training import Config
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.recovery import newest_listed


def numerics_so_far(config: Config, folder: RunFolder, on_gpu: bool) -> str | None:
    """What `record.numerics` is to start from; None for a new run, which a fork is too."""
    saved = _newest_checkpoint(config, folder)
    if saved is None:
        return None
    if saved.config.record.numerics:
        return saved.config.record.numerics
    # The oldest checkpoints record none. For them, `auto` meant float32 on any CPU.
    precision = saved.config.compute.precision
    return "bfloat16" if precision == "bf16" or (precision == "auto" and on_gpu) else "float32"


def _newest_checkpoint(config: Config, folder: RunFolder) -> Checkpoint | None:
    students = [RunFolder(folder.path / name) for name in config.students]
    for own in (folder, *students, RunFolder(folder.teacher_heads)):
        if saved := newest_listed(own):
            return saved
    return None

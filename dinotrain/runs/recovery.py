"""Finds the checkpoint from which a run resumes, and skips damaged checkpoints."""

from collections.abc import Callable, Sequence
from pathlib import Path

from dinotrain.distributed.calls import on_all_ranks, on_main_rank
from dinotrain.distributed.collectives import max_over_students
from dinotrain.errors import UserError
from dinotrain.runs.checkpoint import Checkpoint, DamagedCheckpoint
from dinotrain.runs.folder import RunFolder

Damage = dict[Path, str]  # what is wrong with each damaged checkpoint


def newest_listed(folder: RunFolder) -> Checkpoint | None:
    """The newest checkpoint with a valid manifest. Its tensors are not read, which is enough for checking settings."""
    checkpoint, _ = _open_newest(folder, folder.checkpoint_steps(), Checkpoint.open)
    return checkpoint


def newest_valid(folder: RunFolder) -> tuple[Checkpoint | None, Damage]:
    """The newest checkpoint that matches its checksums, and the damage of newer checkpoints. Every rank must call this.

    Students that share a teacher must resume from the same step, so they take the newest step that all of them have.
    """
    stored_steps = on_main_rank(folder.checkpoint_steps)
    candidates = stored_steps
    while True:
        checkpoint, damage = _open_newest(folder, candidates, _open_and_verify)
        oldest, newest = _range_over_students(checkpoint.step if checkpoint else 0)
        if oldest == newest:
            break
        candidates = [step for step in candidates if step <= oldest]
    # A student with a single checkpoint may start again, since the job may have died during the first save.
    if not checkpoint and stored_steps and (len(stored_steps) > 1 or folder.has_backbone()):
        raise UserError(f"{folder.path} shares no checkpoint with the other students; leave those out, or start anew")
    return checkpoint, damage


def _range_over_students(step: int) -> tuple[int, int]:
    """The least and the greatest `step` of all students, from one all-reduce."""
    greatest, negated_least = max_over_students([step, -step])
    return -negated_least, greatest


def _open_newest(
    folder: RunFolder, steps: Sequence[int], open_checkpoint: Callable[[Path], Checkpoint]
) -> tuple[Checkpoint | None, Damage]:
    damage: Damage = {}
    for step in reversed(steps):
        path = folder.checkpoint_path(step)
        try:
            return open_checkpoint(path), damage
        except DamagedCheckpoint as error:
            damage[path] = str(error)
    if damage:
        # The damaged checkpoints stay in place, so that the next attempt stops here too and does not start from step 0.
        raise UserError(
            f"run.dir={folder.path} has no valid checkpoint: {'; '.join(damage.values())}. "
            "Restore one from a backup, or choose a new run.dir"
        )
    return None, damage


def _open_and_verify(path: Path) -> Checkpoint:
    on_all_ranks(lambda: Checkpoint.open(path).step)  # if any rank cannot open the checkpoint, all ranks skip it
    checkpoint = Checkpoint.open(path)
    checkpoint.verify(together=True)
    return checkpoint

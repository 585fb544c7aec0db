"""Finds the checkpoint that a run goes on from."""

from collections.abc import Sequence
from pathlib import Path

from dinotrain.distributed.calls import on_all_ranks, on_main_rank
from dinotrain.distributed.collectives import max_over_students
from dinotrain.errors import UserError
from dinotrain.runs.checkpoint import Checkpoint, DamagedCheckpoint
from dinotrain.runs.folder import RunFolder

Damage = dict[Path, str]


def newest_listed(folder: RunFolder) -> Checkpoint | None:
    """The newest checkpoint with a sound manifest. It is quick, and enough for checking settings."""
    return _newest(folder, folder.checkpoint_paths(), verify=False)[0]


def newest_sound(folder: RunFolder) -> tuple[Checkpoint | None, Damage]:
    """The newest checkpoint whose every byte is right, and what is wrong with each newer one. Every rank calls it.

    Students who share a teacher must go on from the same step, so theirs is the newest that all of them have.
    """
    listed = steps = on_main_rank(folder.checkpoint_steps)
    while True:
        saved, damage = _newest(folder, [folder.checkpoint_path(step) for step in steps], verify=True)
        own = saved.step if saved else 0
        newest, negated_oldest = max_over_students([own, -own])
        if newest == -negated_oldest:
            break
        steps = [step for step in steps if step <= -negated_oldest]
    if not saved and listed and (len(listed) > 1 or folder.has_backbone()):
        raise UserError(f"{folder.path} shares no checkpoint with the other students; leave those out, or start anew")
    return saved, damage


def _newest(folder: RunFolder, paths: Sequence[Path], verify: bool) -> tuple[Checkpoint | None, Damage]:
    damage: Damage = {}
    for path in reversed(paths):
        try:
            return _verified(path) if verify else Checkpoint.open(path), damage
        except DamagedCheckpoint as error:
            damage[path] = str(error)
    if damage:  # they stay where they are, so that the next attempt stops here too
        raise UserError(
            f"run.dir={folder.path} has no sound checkpoint: {'; '.join(damage.values())}. "
            "Restore one from a backup, or choose a new run.dir"
        )
    return None, damage


def _verified(path: Path) -> Checkpoint:
    on_all_ranks(lambda: Checkpoint.open(path).step)  # if one rank cannot open it, all pass it over
    saved = Checkpoint.open(path)
    saved.verify(together=True)
    return saved

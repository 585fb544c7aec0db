"""The backbones that were the best so far when a run scored them. Only the main rank changes them.

Each is written once, to `best_so_far/step_N`, so the newest is the run's best. An older one is kept as long as a
checkpoint needs it, because a resume from that checkpoint discards the later ones. On a disk, `best/` holds links to
the files of the newest, for other libraries to open.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import iter_records
from dinotrain.runs.remote import fetch_folder, url_of
from dinotrain.utils.files import link_folder, remove_folder

_MANIFEST = "backbone.json"
BACKBONE_FILES = (
    _MANIFEST,
    "config.json",
    "preprocessor_config.json",
    "model.safetensors",
    "training_only.safetensors",
)


def resolve_best(path: Path) -> Path:
    """If `path` is the `best` of a run, returns the folder that it stands for. Any other path stays as it is."""
    run = RunFolder(path.parent)
    steps = run.best_steps() if path == run.best else []
    return run.best_path(steps[-1]) if steps else path


def needed_steps(best_steps: Sequence[int], checkpoint_steps: Sequence[int]) -> set[int]:
    """The newest of `best_steps`, and the one that was the best at each checkpoint."""
    needed = set(sorted(best_steps)[-1:])
    for checkpoint_step in checkpoint_steps:
        earlier = [step for step in best_steps if step <= checkpoint_step]
        if earlier:
            needed.add(max(earlier))
    return needed


def prune_best(run: RunFolder) -> None:
    """Call this after each score. It also points `best/` at the newest."""
    steps = run.best_steps()
    _link_newest(run)
    for step in set(steps) - needed_steps(steps, run.checkpoint_steps()):
        remove_folder(run.best_path(step), BACKBONE_FILES)


def rewind_best(run: RunFolder) -> None:
    """Discards the backbones whose scores `RunFolder.begin` has discarded, or a kill has kept from being logged."""
    for unfinished in run.best_so_far.glob(".step_*.partial"):
        shutil.rmtree(unfinished, ignore_errors=True)
    steps = run.best_steps()
    abandoned = set(steps) - {record["step"] for record in iter_records(run.scores)}
    if abandoned:
        _unlink_files(run.best)
    for step in sorted(abandoned, reverse=True):
        remove_folder(run.best_path(step), BACKBONE_FILES)
    _link_newest(run)


def inherit_best(run: RunFolder, parent: RunFolder, step: int) -> None:
    """Gives a fork the backbone that was its parent's best at `step`."""
    earlier = [best_step for best_step in parent.best_steps() if best_step <= step]
    if earlier and earlier[-1] not in run.best_steps():
        fetch_folder(parent.best_path(earlier[-1]))
        link_folder(parent.best_path(earlier[-1]), run.best_path(earlier[-1]), or_copy=True)


def _link_newest(run: RunFolder) -> None:
    newest = resolve_best(run.best)
    if newest == run.best or url_of(run.path):  # A bucket has no links.
        return
    with suppress(FileNotFoundError):
        if (run.best / _MANIFEST).read_bytes() == (newest / _MANIFEST).read_bytes():
            return
    _unlink_files(run.best)  # Renaming a hard link onto another link to the same file would do nothing.
    link_folder(newest, run.best, or_copy=True)


def _unlink_files(folder: Path) -> None:
    for name in BACKBONE_FILES:
        (folder / name).unlink(missing_ok=True)

"""Decides which changes a resume or a fork may make, and refuses the others.

A resume needs `run.accept_changes=true` for a change that alters the result. A fork does not. Neither may change the
networks.
"""

from pathlib import Path

from dinotrain.config.changes import result_changes
from dinotrain.config.fields import Flag, flagged
from dinotrain.config.paths import is_same_path
from dinotrain.config.schema.training import Config
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError
from dinotrain.optim.schedule_changes import schedule_effects
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import run_of
from dinotrain.train.start.data_changes import describe_data_change

_MAX_LISTED = 5


def schedule_stretches(config: Config, saved: Checkpoint) -> list[list[int]]:
    """The value of `record.stretches`: those of the checkpoint, and one more if the run is being extended."""
    stretches = list(saved.config.record.stretches)
    stretch = [saved.step, saved.config.run.steps or 0]
    # The settings already hold the stretch if an earlier start extended the run, but saved no checkpoint.
    wants_stretch = config.run.extend or stretch in config.record.stretches
    if wants_stretch and config.run.steps != saved.config.run.steps:
        stretches.append(stretch)
    return stretches


def accepted_changes(config: Config, source: Source, saved: Checkpoint, is_fork: bool) -> dict[str, str]:
    """The changes that alter the result from here on, by key. Raises UserError for any that is not allowed."""
    assert config.run.steps is not None
    changes = result_changes(saved.config, config, saved.step)
    if data_change := describe_data_change(config, source, saved):
        changes["data"] = data_change

    given = f"run.from={config.run.from_}" if is_fork else f"run.dir={config.run.dir}"
    situation = f"{given} holds a run at step {saved.step}"
    if not is_fork and not _has_same_parent(config, saved.config):
        raise UserError(f"{situation} that is no fork of run.from={config.run.from_}; a fork needs a new run.dir")
    _refuse_other_networks(changes, config, saved, situation, is_fork)

    # A fork has not yet skipped anything, so its `run.skip` is new even if its parent had the same.
    has_new_skip = changes.pop("run.skip", None) is not None or is_fork
    if has_new_skip and config.run.skip:
        first, last = config.run.skip
        if "data" in changes:
            raise UserError(f"run.skip counts batches of the data of {given}; skip first, and change the data later")
        if first <= saved.step:
            raise UserError(f"{situation}, too late for run.skip to leave out step {first}; fork an earlier checkpoint")
        changes["run.skip"] = f"the batches of steps {first} to {last} are left out"

    if config.run.steps < saved.step:
        raise UserError(f"{situation}, which is past run.steps={config.run.steps}")
    if _is_extended(config, saved) and "run.steps" in changes:
        changes["run.steps"] += ", with the schedules stretched from here"
    if not is_fork and not config.run.accept_changes:
        _require_consent(changes, config, saved, len(source), situation)
    return changes


def _has_same_parent(config: Config, stored: Config) -> bool:
    if is_same_path(stored.run.from_, config.run.from_, stored.record.cwd):
        return True
    return is_same_path(stored.run.from_, config.run.from_, str(Path.cwd()))


def _is_extended(config: Config, saved: Checkpoint) -> bool:
    return config.record.stretches != saved.config.record.stretches


def _refuse_other_networks(
    changes: dict[str, str], config: Config, saved: Checkpoint, situation: str, is_fork: bool
) -> None:
    plugins = saved.config.record.plugins | config.record.plugins
    # A change has the key `ext.NAME` if the plug-in is new or turned off.
    model_plugins = [f"ext.{name}" for name, record in plugins.items() if record["kind"] == "Model"]
    for key, change in changes.items():
        if key in flagged(Config, Flag.FIXED) or key in model_plugins:
            remedy = "leave that setting out" if is_fork else "choose a new run.dir"
            raise UserError(f"{situation}, but {change}. Its networks cannot change, so {remedy}")
    if config.has_gram_teacher(saved.step) and not saved.config.has_gram_teacher(saved.step):
        raise UserError(f"{situation} without a Gram teacher; to add one, give gram.start_step={saved.step} or later")


def _require_consent(changes: dict[str, str], config: Config, saved: Checkpoint, images: int, situation: str) -> None:
    """Refuses the changes that the user has not agreed to."""
    accepted_before = _recorded_at_checkpoint(saved)
    # Two changes of the data may have the same description, so an earlier consent never covers one.
    unaccepted = {key: text for key, text in changes.items() if key == "data" or text not in accepted_before}
    if _is_extended(config, saved):  # `run.extend=true` is the consent to a new length
        unaccepted.pop("run.steps", None)
    if not unaccepted:
        return

    listed = list(unaccepted.values())[:_MAX_LISTED]
    if len(unaccepted) > _MAX_LISTED:
        listed.append(f"and {len(unaccepted) - _MAX_LISTED} more")
    sentences = [f"{situation}, but {'; '.join(listed)}."]
    if effects := schedule_effects(saved.config, saved.images or images, config, images, saved.step):
        sentences.append(f"Then {'; '.join(effects)}.")
    if "run.steps" in unaccepted:
        sentences.append("run.extend=true changes the length without a jump.")
    sentences.append("Choose a new run.dir, or add run.accept_changes=true to go on anyway")
    raise UserError(" ".join(sentences))


def _recorded_at_checkpoint(saved: Checkpoint) -> set[str]:
    """The changes that an earlier start accepted at this step, before it was killed without a new checkpoint."""
    run = run_of(saved.path)
    if not run.manifest.exists():
        return set()
    _, changes = run.past()
    return {text for step, text in changes if step == saved.step}

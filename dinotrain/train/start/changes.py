"""What may change when a run is resumed or forked, and what is recorded of it."""

from dinotrain.config.changes import is_same_path
from dinotrain.config.changes import result_changes
from dinotrain.config.fields import Flag
from dinotrain.config.fields import flagged
from dinotrain.config.schema.training import Config
from dinotrain.data.errors import MissingData
from dinotrain.data.identity.record import identify
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.opening import open_data
from dinotrain.errors import UserError
from dinotrain.legacy import fingerprints as legacy
from dinotrain.legacy.first_release import as_known
from dinotrain.optim.schedule_changes import schedule_effects
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import run_of
from dinotrain.runs.remote import located
from dinotrain.train.start.data_changes import data_change
from dinotrain.train.start.data_changes import misreading
from dinotrain.train.start.refused_table import open_despite_table
from dinotrain.weights.backbone import find_checkpoint
from pathlib import Path

_MAX_LISTED = 5


def fork_parent(config: Config) -> Checkpoint | None:
    if config.run.from_ is None:
        return None
    path = located(config.run.from_)
    if not (parent := find_checkpoint(path)):
        problem = "is not a checkpoint or a run folder with one" if path.exists() else "does not exist"
        kept = ", ".join(one.name for one in sorted(path.parent.glob("step_????????")))
        raise UserError(f"run.from={config.run.from_} {problem}" + f"; there are {kept}" * bool(kept))
    if config.students or parent.config.distill.is_shared:
        raise UserError("a run of several students cannot be forked; give one's checkpoint as init.weights instead")
    return parent


def open_run_data(config: Config, own: Checkpoint | None) -> Source:
    """With the images that the run began with, and with their digest, which only one rank should have to read."""
    saved = own or fork_parent(config)
    if saved is None or not saved.data_fingerprint:
        source = open_data(config)
    else:
        source = _open_as_saved(config, saved)
        if source.gaps and len(source) < saved.images and own and not config.run.accept_changes:
            raise MissingData(
                f"the images have changed ({saved.images} then, {len(source)} now), and {source.gaps[0]} is missing "
                "or empty. Restore it, or add run.accept_changes=true to go on without"
            )
    identify(source)
    return source


def _open_as_saved(config: Config, saved: Checkpoint) -> Source:
    def is_same(source: Source) -> bool:
        return legacy.has_fingerprint(source, saved.data_fingerprint, saved.config.data.balance)

    def is_known(source: Source) -> bool:
        return is_same(source) or (bool(source.corrections) and len(source) == saved.images)

    source = open_despite_table(config, saved.config, is_known)
    return source if misreading(source, saved) else as_known(source, is_same)


def stretches(config: Config, saved: Checkpoint) -> list[list[int]]:
    """The checkpoint's, and one more if the run is extended now, or was by a start that saved nothing."""
    new = [saved.step, saved.config.run.steps or 0]
    extends = (config.run.extend or new in config.record.stretches) and config.run.steps != saved.config.run.steps
    return [*saved.config.record.stretches, *[new] * extends]


def accepted_changes(config: Config, source: Source, saved: Checkpoint, forks: bool) -> dict[str, str]:
    """What alters the result from here on, by key. A fork may change all that a resume may if it is asked to."""
    assert config.run.steps is not None
    changes = result_changes(saved.config, config, saved.step)
    if what := data_change(config, source, saved):
        changes["data"] = what
    given = f"run.from={config.run.from_}" if forks else f"run.dir={config.run.dir}"
    held = f"{given} holds a run at step {saved.step}"
    parents = saved.config.run.from_, config.run.from_
    if (
        not forks
        and not is_same_path(*parents, saved.config.record.cwd)
        and _resolved(parents[0]) != _resolved(parents[1])
    ):
        raise UserError(f"{held} that is no fork of run.from={config.run.from_}; a fork needs a new run.dir")
    plugins = saved.config.record.plugins | config.record.plugins
    models = [f"ext.{name}" for name, about in plugins.items() if about["kind"] == "Model"]  # if one comes or goes
    for key, change in changes.items():
        if key in flagged(Config, Flag.FIXED) or key in models:
            remedy = "leave that setting out" if forks else "choose a new run.dir"
            raise UserError(f"{held}, but {change}. Its networks cannot change, so {remedy}")
    if config.has_gram_teacher(saved.step) and not saved.config.has_gram_teacher(saved.step):
        raise UserError(f"{held} without a Gram teacher; to add one, give gram.start_step={saved.step} or later")
    if (changes.pop("run.skip", None) or forks) and (skip := config.run.skip):
        if "data" in changes:
            raise UserError(f"run.skip counts batches of the data of {given}; skip first, and change the data later")
        if skip[0] <= saved.step:
            raise UserError(f"{held}, too late for run.skip to leave out step {skip[0]}; fork an earlier checkpoint")
        changes["run.skip"] = f"the batches of steps {skip[0]} to {skip[1]} are left out"
    if config.run.steps < saved.step:
        raise UserError(f"{held}, which is past run.steps={config.run.steps}")
    if is_extended := config.record.stretches != saved.config.record.stretches and "run.steps" in changes:
        changes["run.steps"] += ", with the schedules stretched from here"
    if not (forks or config.run.accept_changes):
        # A start that was killed before its first checkpoint has recorded those that were accepted then.
        run = run_of(saved.path)
        recorded = {what for step, what in (run.past()[1] if run.manifest.exists() else []) if step == saved.step}
        new = {key: what for key, what in changes.items() if key == "data" or what not in recorded}
        if is_extended:
            new.pop("run.steps", None)
        if new:
            raise UserError(f"{held}, but {_refusal(new, config, len(source), saved)}")
    return changes


def _refusal(changes: dict[str, str], config: Config, images: int, saved: Checkpoint) -> str:
    shown, more = list(changes.values()), len(changes) - _MAX_LISTED
    listed = "; ".join(shown[:_MAX_LISTED]) + f"; and {more} more" * (more > 0)
    effects = "; ".join(schedule_effects(saved.config, saved.images or images, config, images, saved.step))
    extend = " run.extend=true changes the length without a jump." * ("run.steps" in changes)
    remedy = "Choose a new run.dir, or add run.accept_changes=true to go on anyway"
    return f"{listed}.{effects and f' Then {effects}.'}{extend} {remedy}"


def _resolved(path: str | None) -> Path | None:
    return Path(path).expanduser().resolve() if path else None

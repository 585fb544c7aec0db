"""Opens the weights that a new run starts from or learns from, and refuses those that do not fit its settings."""

from collections.abc import Iterator
from dataclasses import replace

from dinotrain.config.fields import Flag, Rule, as_typed, leaves
from dinotrain.config.network import HeadsSpec
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.plugins.base import Model
from dinotrain.plugins.selection import active
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import located
from dinotrain.weights.backbone import choosing_by, find_checkpoint, in_checkpoint, open_backbone
from dinotrain.weights.heads import identity_heads
from dinotrain.weights.stored_backbone import StoredBackbone, changed_by


def matching_start(config: Config) -> tuple[StoredBackbone, Checkpoint | None]:
    """The backbone of `init.weights`, and its checkpoint if more than that is taken from it."""
    assert config.init.weights is not None
    given, carry = f"init.weights={config.init.weights}", config.init.carry
    stage = None if carry == "backbone" else find_checkpoint(located(config.init.weights))
    if not stage and carry == "everything":
        raise UserError(
            f"{given} must be a checkpoint or a run folder with one, to carry on its optimizer; "
            "`dinotrain import` makes one of an official run"
        )
    if (
        stage
        and carry == "everything"
        and (models := [plugin.name for plugin in active(config, Model)] or changed_by(stage))
    ):
        raise UserError(
            f"the plug-in {models[0]!r} changes the backbone; set init.carry=backbone, or fork with run.from="
        )
    with choosing_by("init.network"):
        network, heads = config.init.network, config.model.heads
        stored = in_checkpoint(stage, network) if stage else open_backbone(config.init.weights, network, heads)
    needs = stored.misfits(config.model)
    if stage:
        theirs = {key: value for key, value, _ in leaves(stage.config)}
        own = {key: value for key, value, rule in leaves(config) if _shapes_what_is_carried(key, rule, carry)}
        needs += _words({key: (theirs[key], value) for key, value in own.items()})
    elif stored.heads and carry == "teacher":
        own = {key: value for key, value, _ in leaves(config)}
        needs += _words({key: (value, own[key]) for key, value in heads_settings(stored.heads.spec, config).items()})
    _require(given, needs)
    return stored, stage


def _shapes_what_is_carried(key: str, rule: Rule, carry: str) -> bool:
    if carry != "everything":
        return key.startswith("heads.")
    return key == "loss.targets" or (Flag.FIXED in rule.flags and not key.startswith("distill."))


def matching_teacher(config: Config) -> StoredBackbone | None:
    if config.distill.teacher is None:
        return None
    path = located(config.distill.teacher)
    saved = find_checkpoint(path)
    saved = None if saved and changed_by(saved) else saved  # its backbone/ then teaches, with heads trained anew
    with choosing_by("distill.network"):
        network = config.distill.network
        stored = in_checkpoint(saved, network) if saved else open_backbone(config.distill.teacher, network)
    needs: dict[str, tuple[object, object]] = {
        "model.patch_size": (stored.spec.patch_size, config.model.patch_size),
        "model.channels": (stored.spec.channels, config.model.channels),
        "data.mean": (stored.mean, config.data.mean),
        "data.std": (stored.std, config.data.std),
        "data.standardise": (stored.standardises, config.data.standardise),
    }
    if config.distill.loss == "features":
        stored = replace(stored, heads=identity_heads(stored.spec.dim, config.heads.patch_mode))
        own = {key: value for key, value, _ in leaves(config)}
        needs |= {key: (value, own[key]) for key, value in matching_heads(stored.spec.dim).items()}
        _require(f"distill.teacher={config.distill.teacher}", _words(needs))
        return stored
    heads = list(_fitting_heads(stored.heads.spec, config.heads)) if stored.heads else []
    if not saved and (heads or _has_trained_heads(config)):  # it gets heads that fit, as weights without any do
        stored, heads = replace(stored, heads=None), []
    _require(f"distill.teacher={config.distill.teacher}", [*_words(needs), *heads])
    return stored


def matching_heads(teacher_dim: int) -> dict[str, object]:
    """The settings of the heads that predict a teacher's features."""
    sizes = {"last_layer": "linear", "bottleneck": teacher_dim}
    return {f"heads.{head}.{key}": value for head in ("cls", "patch") for key, value in sizes.items()}


def heads_settings(theirs: HeadsSpec, config: Config) -> dict[str, object]:
    """What a run needs to start from these heads. A patch head that they lack is a new one."""
    settings = {f"heads.cls.{key}": value for key, value, _ in leaves(theirs.cls)}
    if theirs.for_patches and config.heads.for_patches:
        settings["heads.patch_mode"] = theirs.patch_mode
        separate = leaves(theirs.patch) if theirs.patch_mode == "separate" else ()
        settings |= {f"heads.patch.{key}": value for key, value, _ in separate}
    return settings


def _has_trained_heads(config: Config) -> bool:
    """An earlier release trained heads for every file, and a run that it began keeps those."""
    run = located(config.run.dir or "")
    return RunFolder(run.parent if config.distill.is_shared else run).teacher_heads.exists()


def _fitting_heads(theirs: HeadsSpec, own: HeadsSpec) -> Iterator[str]:
    yield from _words({"heads.cls.prototypes": (theirs.cls.prototypes, own.cls.prototypes)})
    if own.for_patches and not theirs.for_patches:
        yield "heads.patch_mode=none"
    elif own.for_patches and theirs.for_patches and own.for_patches.prototypes != theirs.for_patches.prototypes:
        yield f"heads.patch_mode=separate heads.patch.prototypes={theirs.for_patches.prototypes}"


def _words(needs: dict[str, tuple[object, object]]) -> list[str]:
    """`needs` holds each key's needed and present value."""
    return [f"{key}={as_typed(needed)}" for key, (needed, present) in needs.items() if needed != present]


def _require(what: str, words: list[str]) -> None:
    if words:
        raise UserError(f"{what} does not fit these settings; it needs {' '.join(dict.fromkeys(words))}")

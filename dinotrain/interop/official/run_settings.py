"""From the official settings, the sizes of the tensors and the user's own words to our settings."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dinotrain.config.fields import as_typed, leaves
from dinotrain.config.lengths import other_units
from dinotrain.config.schema.record import Record
from dinotrain.config.schema.tools import ImportSettings
from dinotrain.config.schema.training import Config
from dinotrain.data.sources import open_source
from dinotrain.errors import UserError
from dinotrain.interop.official.finding import Found
from dinotrain.interop.official.settings import first, later
from dinotrain.interop.official.settings.translation import Translation
from dinotrain.resolve.training import load_config
from dinotrain.weights.stored import PIXELS_KEY, StoredBackbone

_SIZES = (
    "kind",
    "dim",
    "depth",
    "ffn",
    "ffn_ratio",
    "ffn_align",
    "stages",
    "stage_widths",
    "channels",
    "registers",
    "table_grid",
    "local_norm",
)
_NOT_FOR_IMPORT = re.compile(r"recipe|model|run\.(dir|from|stop_at|skip)|(init|students|plugins|ext|cluster)(\..*)?")


def typed_keys(words: Sequence[str]) -> list[str]:
    return [word.lstrip("+").partition("=")[0] for word in words]


def translate_file(
    given: Mapping[str, Any], settings: ImportSettings, steps_done: int | None, source: str
) -> Translation:
    version = later.version_of(given)
    if version and settings.version not in (None, version):
        raise UserError(f"{source} has the settings of DINOv{version}; leave out version={settings.version}")
    if not (version := version or settings.version):
        raise UserError(f"{source} could be DINOv2's or DINOv3's, whose defaults differ; give version=2 or version=3")
    return later.translate(given, version, _gpus(settings, None, source), steps_done, source)


def translate_arguments(found: Found, settings: ImportSettings, words: Sequence[str]) -> tuple[Translation, int]:
    """Of DINO or iBOT. Also returns the steps done, which follow from the epoch and the number of images."""
    given, source = found.settings, str(found.path)
    if settings.version or not all(
        isinstance(one, int) for one in (given.get("batch_size_per_gpu"), found.tensors.values.get("epoch"))
    ):
        problem = "takes no version=" if settings.version else "is no training checkpoint of DINO or iBOT"
        raise UserError(f"{source} {problem}; its weights alone can be used as init.weights=")
    gpus = _gpus(settings, given.get("world_size"), source)
    typed = load_config(["recipe=dino_vits16", *(word for word in words if word.lstrip("+").startswith("data"))]).data
    try:
        images = len(open_source(typed.path or given.get("data_path"), "data.path", typed))
    except UserError as error:
        raise UserError(
            f"{source} counts in epochs, so give its images as data.path=, to count them ({error})"
        ) from error
    steps_per_epoch = max(-(-images // gpus) // given["batch_size_per_gpu"], 1)  # they drop the last, partial batch
    return first.translate(given, gpus, steps_per_epoch, source), found.tensors.values["epoch"] * steps_per_epoch


def take_sizes(theirs: Translation, teacher: StoredBackbone, typed: Sequence[str], source: str) -> None:
    """The tensors know better than the name of an architecture, which a fork may have redefined."""
    spec, ours = teacher.spec, theirs.ours
    assert teacher.heads
    if spec.has_attention:
        if "heads" in teacher.assumed and "model.heads" not in (*ours, *typed) and spec.dim % 64:
            raise UserError(f"{source} does not say how many attention heads it has; give model.heads=")
        ours["model.heads"] = ours.get("model.heads", spec.heads) if "heads" in teacher.assumed else spec.heads
        ours["model.patch_size"] = spec.patch_size
    ours |= {f"model.{name}": getattr(spec, name) for name in _SIZES if spec.uses(name)}
    heads = teacher.heads.spec
    for name, head in {"cls": heads.cls, **({"patch": heads.patch} if heads.patch_mode == "separate" else {})}.items():
        ours |= {f"heads.{name}.{size}": getattr(head, size) for size in ("hidden", "bottleneck", "prototypes")}
        ours.setdefault(f"heads.{name}.last_layer", head.last_layer)
    if ours.get("heads.patch_mode") == "separate" != heads.patch_mode:  # as in an export of such a run of ours
        ours["heads.patch_mode"] = "shared" if ours["loss.ibot_weight"] else "none"
    if ours.get("heads.patch_mode") == "none" and spec.has_attention:
        ours["model.mask_token"] = spec.mask_token
    if spec.has_table and "crops.global_size" not in ours:
        ours["crops.global_size"] = (spec.table_grid or 0) * spec.patch_size


def take_pixels(theirs: Translation, found: Found, teacher: StoredBackbone) -> None:
    """An export of ours keeps what the official settings have no place for."""
    if PIXELS_KEY in found.tensors.values:
        theirs.ours |= {"data.mean": teacher.mean, "data.std": teacher.std, "data.unit_range": teacher.unit_range}
        theirs.ours |= teacher.reading.settings()


def composed(theirs: Translation, words: Sequence[str], name: str) -> Config:
    """What the user types wins."""
    typed, keys = typed_keys(words), {key for key, _, _ in leaves(Config())}
    for key in filter(_NOT_FOR_IMPORT.fullmatch, typed):
        raise UserError(f"{key} has no place in an import; give it to `train` or `launch` afterwards if you need it")
    replaced = {*typed, *(other for key in typed for other in other_units(key, keys))}
    own = [f"{key}={as_typed(value)}" for key, value in theirs.ours.items() if key not in replaced]
    config = load_config([f"recipe={theirs.base}", *own, *words])
    config.name, config.run.recipe = config.name if "name" in typed else name, None
    config.record = Record(cwd=str(Path.cwd()))
    return config


def _gpus(settings: ImportSettings, recorded: int | None, source: str) -> int:
    if recorded and settings.gpus not in (None, recorded):
        raise UserError(f"{source} says that its run had {recorded} GPUs; leave out gpus={settings.gpus}")
    if not (gpus := settings.gpus or recorded):
        raise UserError(
            f"how many GPUs did that run have? Give gpus=N: {source} holds only one GPU's batch, and the whole batch "
            "and the learning rate follow from their number"
        )
    return gpus

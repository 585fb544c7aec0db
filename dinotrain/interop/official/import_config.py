"""Builds an import's `Config` from the official settings, then the tensors' sizes, then the user's overrides."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dinotrain.config.fields import format_value, leaves
from dinotrain.config.lengths import other_units
from dinotrain.config.network import HeadsSpec
from dinotrain.config.paths import is_gone
from dinotrain.config.schema.record import Record
from dinotrain.config.schema.tools import ImportSettings
from dinotrain.config.schema.training import Config
from dinotrain.data.sources.opening import open_source
from dinotrain.errors import UserError
from dinotrain.interop.layouts.official import HEAD_WIDTH
from dinotrain.interop.model_folder import PIXELS_KEY
from dinotrain.interop.official.checkpoint import OfficialCheckpoint
from dinotrain.interop.official.settings import from_dino_ibot, from_dinov2_v3
from dinotrain.interop.official.settings.translation import Translation
from dinotrain.optim.schedules import peak_lr
from dinotrain.resolve.training import load_config
from dinotrain.weights.stored_backbone import StoredBackbone

_FIELDS_THAT_TENSORS_TELL = (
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


def keys_of_overrides(overrides: Sequence[str]) -> list[str]:
    return [override.lstrip("+").partition("=")[0] for override in overrides]


def translate_checkpoint_settings(
    checkpoint: OfficialCheckpoint, settings: ImportSettings, overrides: Sequence[str]
) -> tuple[Translation, int]:
    """Also returns the number of steps that the run has done."""
    if checkpoint.is_dino_or_ibot:
        return _translate_arguments(checkpoint, settings, overrides)
    steps_done = checkpoint.steps_done()
    translation = translate_yaml_settings(checkpoint.settings, settings, steps_done, str(checkpoint.settings_path))
    return translation, steps_done


def translate_yaml_settings(
    given: Mapping[str, Any], settings: ImportSettings, steps_done: int | None, source: str
) -> Translation:
    """Translates the settings of DINOv2 or DINOv3. `steps_done` is None for a run that has not started."""
    detected = from_dinov2_v3.detect_version(given)
    if detected and settings.version not in (None, detected):
        raise UserError(f"{source} has the settings of DINOv{detected}; leave out version={settings.version}")
    version = detected or settings.version
    if not version:
        raise UserError(f"{source} could be DINOv2's or DINOv3's, whose defaults differ; give version=2 or version=3")
    gpus = _gpu_count(settings, None, source)
    return from_dinov2_v3.translate(given, version, gpus, steps_done, source)


def _translate_arguments(
    checkpoint: OfficialCheckpoint, settings: ImportSettings, overrides: Sequence[str]
) -> tuple[Translation, int]:
    """DINO and iBOT count in epochs, so their steps follow from the number of images."""
    arguments = checkpoint.settings
    source = str(checkpoint.path)
    batch_per_gpu = arguments.get("batch_size_per_gpu")
    epochs_done = checkpoint.tensors.values.get("epoch")
    advice = "its weights alone can be used as init.weights="
    if settings.version:
        raise UserError(f"{source} takes no version=; {advice}")
    if not isinstance(batch_per_gpu, int) or not isinstance(epochs_done, int):
        raise UserError(f"{source} is no training checkpoint of DINO or iBOT; {advice}")

    gpus = _gpu_count(settings, arguments.get("world_size"), source)
    images_per_gpu = math.ceil(_count_images(checkpoint, overrides) / gpus)
    steps_per_epoch = max(images_per_gpu // batch_per_gpu, 1)  # those trainers drop the last, partial batch
    translation = from_dino_ibot.translate(arguments, gpus, steps_per_epoch, source)
    return translation, epochs_done * steps_per_epoch


def _count_images(checkpoint: OfficialCheckpoint, overrides: Sequence[str]) -> int:
    data_overrides = [override for override in overrides if override.lstrip("+").startswith("data")]
    data = load_config(["recipe=dino_vits16", *data_overrides]).data
    try:
        return len(open_source(data.path or checkpoint.settings.get("data_path"), "data.path", data))
    except UserError as error:
        raise UserError(
            f"{checkpoint.path} counts in epochs, so give its images as data.path=, to count them ({error})"
        ) from error


def _gpu_count(settings: ImportSettings, recorded: int | None, source: str) -> int:
    if recorded and settings.gpus not in (None, recorded):
        raise UserError(f"{source} says that its run had {recorded} GPUs; leave out gpus={settings.gpus}")
    gpus = settings.gpus or recorded
    if not gpus:
        raise UserError(
            f"how many GPUs did that run have? Give gpus=N: {source} holds only one GPU's batch, and the whole batch "
            "and the learning rate follow from their number"
        )
    return gpus


def take_sizes_from_tensors(
    translation: Translation, teacher: StoredBackbone, overridden_keys: Sequence[str], source: str
) -> None:
    """The tensors' sizes replace those of the named architecture, because a fork may have redefined that name."""
    assert teacher.heads
    spec = teacher.spec
    ours = translation.ours
    if spec.has_attention:
        _take_attention_heads(ours, teacher, overridden_keys, source)
        ours["model.patch_size"] = spec.patch_size
    for name in _FIELDS_THAT_TENSORS_TELL:
        if spec.uses(name):
            ours[f"model.{name}"] = getattr(spec, name)
    _take_projection_heads(ours, teacher.heads.spec)
    if ours.get("heads.patch_mode") == "none" and spec.has_attention:
        ours["model.mask_token"] = spec.mask_token
    if spec.has_table:
        ours.setdefault("crops.global_size", (spec.table_grid or 0) * spec.patch_size)


def _take_attention_heads(
    ours: dict[str, Any], teacher: StoredBackbone, overridden_keys: Sequence[str], source: str
) -> None:
    if "heads" not in teacher.assumed:
        ours["model.heads"] = teacher.spec.heads
    elif "model.heads" not in ours:
        if "model.heads" not in overridden_keys and teacher.spec.dim % HEAD_WIDTH:
            raise UserError(f"{source} does not say how many attention heads it has; give model.heads=")
        ours["model.heads"] = teacher.spec.heads


def _take_projection_heads(ours: dict[str, Any], stored: HeadsSpec) -> None:
    heads = {"heads.cls": stored.cls}
    if stored.patch_mode == "separate":
        heads["heads.patch"] = stored.patch
    elif ours.get("heads.patch_mode") == "separate":
        # DINOv3's settings always state a patch head, even in our export of a run that had none.
        ours["heads.patch_mode"] = "shared" if ours["loss.ibot_weight"] else "none"
    for section, head in heads.items():
        ours[f"{section}.hidden"] = head.hidden
        ours[f"{section}.bottleneck"] = head.bottleneck
        ours[f"{section}.prototypes"] = head.prototypes
        ours.setdefault(f"{section}.last_layer", head.last_layer)


def take_pixel_settings(translation: Translation, checkpoint: OfficialCheckpoint, teacher: StoredBackbone) -> None:
    """If dinotrain exported the checkpoint, restores the input settings for which the official ones have no place."""
    if PIXELS_KEY in checkpoint.tensors.values:
        translation.ours |= {"data.mean": teacher.mean, "data.std": teacher.std, "data.unit_range": teacher.unit_range}
        translation.ours |= teacher.reading.settings()


def translated_config(translation: Translation, overrides: Sequence[str], default_name: str) -> Config:
    """Applies the translated settings to the base recipe, and the user's overrides on top."""
    overridden_keys = keys_of_overrides(overrides)
    all_keys = {key for key, _, _ in leaves(Config())}
    replaced_keys = set(overridden_keys)
    for key in overridden_keys:
        if _NOT_FOR_IMPORT.fullmatch(key):
            raise UserError(
                f"{key} has no place in an import; give it to `train` or `launch` afterwards if you need it"
            )
        replaced_keys.update(other_units(key, all_keys))
    translated = [f"{key}={format_value(value)}" for key, value in translation.ours.items() if key not in replaced_keys]

    config = load_config([f"recipe={translation.base_recipe}", *translated, *overrides])
    if "name" not in overridden_keys:
        config.name = default_name
    config.run.recipe = None
    config.record = Record(cwd=str(Path.cwd()))
    return config


def summarise_import(translation: Translation, config: Config, overrides: Sequence[str]) -> list[str]:
    lines = translation.report()
    if overrides:
        lines.append(f"yours, on top of those: {' '.join(overrides)}")
    lines.append(
        f"{translation.trainer} with a batch of {config.batch.size:,} "
        f"and a peak learning rate of {peak_lr(config):.3g}."
    )
    return lines


def data_path_reminder(config: Config) -> str:
    """What a suggested `train` command needs at its end if the images are not where the settings say."""
    return " data.path=IMAGES" if is_gone(config.data.path) else ""

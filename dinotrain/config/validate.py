"""Refuses values out of range, and settings that cannot work together."""

import errno
import math
import operator
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from dinotrain.config.fields import MOST_ENTRIES, MOST_REAL, MOST_SIDE, MOST_WHOLE, Rule, as_typed, leaves
from dinotrain.config.products import oversized
from dinotrain.config.schema.operation import WandbConfig
from dinotrain.config.schema.schedule import Schedule
from dinotrain.config.schema.training import Config, GramConfig
from dinotrain.config.schema.views import BLUR_RADIUS
from dinotrain.errors import UserError
from dinotrain.utils.storage import is_url

_MOST_SIZES = 256


def check_values(settings: object) -> None:
    for key, value, rule in (one for one in leaves(settings) if not one[0].startswith("record.")):
        if rule.required and not value:
            raise UserError(f"give {key}=: {rule.help[0].lower()}{rule.help[1:-1]}")
        for path in (value if isinstance(value, list) else [value]) if rule.is_path and value else ():
            check_path(f"{key}=", path, rule.takes_url)
        if isinstance(value, list | dict) and len(value) > MOST_ENTRIES:
            raise UserError(f"{key} must have at most {MOST_ENTRIES:,} entries")
        if key == "crops.sizes":
            if not all(map(_is_row_of_sizes, value)):
                raise UserError(
                    f"each row of crops.sizes must be three whole sides up to {MOST_SIDE:,} and a share, all above 0"
                )
            if len(value) > _MOST_SIZES:
                raise UserError(f"crops.sizes must have at most {_MOST_SIZES} rows")
        elif value is not None and (demand := broken_demand(value, rule)):
            raise UserError(f"{key}={as_typed(value)} must be {demand}")


def check_path(given: str, path: str, takes_url: bool = False) -> None:
    if is_url(path):
        if takes_url:
            return
        raise UserError(
            f"{given}{path} is a URL, and must be a local path; only images, runs and their weights may lie at a URL"
        )
    if os.path.expanduser(path).startswith("~"):  # noqa: PTH111 (Path's own raises)
        raise UserError(f"{given}{path} names the home of an unknown user; write ~/{path[1:]} or ./{path}")
    for file in (parent for parent in Path(path).expanduser().parents if os.path.isfile(parent)):  # noqa: PTH113
        raise UserError(f"{given}{path} lies within {file}, which is a file and no folder")
    try:
        Path(path).expanduser().stat()
    except ValueError as error:
        raise UserError(f"{given}{path!r} cannot be the name of a file here: {error}") from error
    except OSError as error:  # whoever opens the path judges the other errors
        if error.errno == errno.ELOOP:
            raise UserError(f"{given}{path} is or lies within a link that leads back to itself") from error


def check(config: Config) -> None:
    check_values(config)
    # The published mix has local crops of 168 px, whose last 8 px no patch covers.
    mixed = (_view_conflicts(sized, local_may_overhang=True) for sized, _ in config.by_size())
    views = chain(_view_conflicts(config), *mixed)
    for conflict in chain(
        oversized(config), _model_conflicts(config), views, _training_conflicts(config), _stage_conflicts(config)
    ):
        raise UserError(conflict)


def _is_row_of_sizes(row: Any) -> bool:
    kinds = list(map(type, row)) if isinstance(row, list) else []
    return kinds in ([int] * 4, [int, int, int, float]) and all(
        0 < number <= most for number, most in zip(row, [*[MOST_SIDE] * 3, MOST_REAL], strict=True)
    )


def broken_demand(value: Any, rule: Rule) -> str | None:
    if rule.choices and any(one not in rule.choices for one in (value if isinstance(value, list) else [value])):
        return ("a list out of " if isinstance(value, list) else "one of ") + ", ".join(rule.choices)
    if rule.length and len(value) != rule.length:
        return f"a list of {rule.length} numbers"
    limits = (
        (rule.least, operator.ge, "at least"),
        (rule.most, operator.le, "at most"),
        (rule.above, operator.gt, "above"),
        (rule.below, operator.lt, "below"),
    )
    for number in value if isinstance(value, list) else [value]:
        if isinstance(value, list) and not isinstance(number, str if rule.is_text else int | float):
            return "a list of quoted lines" if rule.is_text else "a list of numbers"
        if isinstance(number, float) and not math.isfinite(number):
            return "finite"
        for limit, holds, words in limits:
            if limit is not None and not holds(number, limit):
                return f"{words} {limit:,}"
        if isinstance(number, int | float) and abs(number) > (
            most := MOST_WHOLE if isinstance(number, int) else MOST_REAL
        ):
            return f"at most {most:,} in size"
    return None


def _model_conflicts(config: Config) -> Iterator[str]:
    model = config.model
    if not model.has_attention:
        yield from _convolutional_conflicts(config)
        return
    if model.stages or model.stage_widths:
        yield "model.stages and model.stage_widths need model.kind=convnext or resnet"
    if model.dim % model.heads:
        yield f"model.dim={model.dim} must be a multiple of model.heads={model.heads}"
    if model.position == "rope" and (model.dim // model.heads) % 4:
        yield f"RoPE needs model.dim / model.heads to be a multiple of 4, and it is {model.dim // model.heads}"
    for name, off in (("rope_rescale", 1), ("rope_jitter", 1), ("rope_shift", 0)) if model.position != "rope" else ():
        if getattr(model, name) != off:
            yield f"model.{name} needs model.position=rope; set it to {off}"
    if (config.adapt.last_blocks or 0) > model.depth:
        yield f"adapt.last_blocks={config.adapt.last_blocks} is more than the model's {model.depth} blocks"
    if model.ffn_hidden < 1:
        yield f"model.ffn_ratio={model.ffn_ratio} leaves the feed-forward branch no width"
    if config.heads.patch_mode != "none" and not model.mask_token:
        yield f"heads.patch_mode={config.heads.patch_mode} masks patches, which needs model.mask_token=true"


def _convolutional_conflicts(config: Config) -> Iterator[str]:
    model = config.model
    if (
        not model.stages
        or len(model.widths) != len(model.stages)
        or model.widths[-1] != model.dim
        or not model.widths[0]
    ):
        yield f"model.kind={model.kind} needs model.stages, with a width for each that ends in model.dim={model.dim}"
    if config.adapt.freezes:
        yield "adapt.last_blocks and adapt.lora_rank need a ViT"
    if config.adapt.patch_embed and model.has_batch_norm:
        yield "adapt.patch_embed needs a ViT or a ConvNeXt"
    if model.kind == "resnet" and (len(model.stages), model.dim, model.stage_widths) != (4, 2048, None):
        yield "torchvision's ResNet has four model.stages and model.dim=2048"
    if model.has_batch_norm and (model.drop_path or config.compute.recompute != "none"):
        yield "a ResNet needs model.drop_path=0, and compute.recompute=none since BatchNorm would count twice"
    if config.heads.patch_mode != "none" and not config.distill.teacher and "distill.teacher" not in config.run.needs:
        yield f"a {model.kind} cannot mask patches; give it a distill.teacher, or set heads.patch_mode=none"


def _stage_conflicts(config: Config) -> Iterator[str]:
    gram, batch = config.gram, config.batch
    for key, group in config.loss_group_sizes.items():
        if group and (group % batch.micro or batch.size % group):
            yield f"{key}={group} must be a multiple of batch.micro={batch.micro}, and divide batch.size"
    if gram.start_step and not gram.weights and (gram.anchor_step or 0) > gram.start_step:
        yield f"gram.anchor_step={gram.anchor_step} must not come after gram.start_step={gram.start_step}"
    if gram.crop_size and config.crops.sizes:
        yield "gram.crop_size has no effect beside crops.sizes, whose rows hold the Gram sides"
    if config.students and not config.distill.teacher and "distill.teacher" not in config.run.needs:
        yield "students need a distill.teacher"
    sources = {
        "init.weights": config.init.weights,
        "distill.teacher": config.distill.teacher,
        "gram.weights": gram.weights,
    }
    for key, weights in sources.items():
        if getattr(config, section := key.partition(".")[0]).network != "teacher" and not weights:
            yield f"{section}.network has no effect without {key}"
    if config.init.network != "teacher" and config.init.carry == "everything":
        yield "init.carry=everything takes both networks; leave out init.network, or set init.carry=teacher"
    heads, matches = [config.heads.cls, config.heads.for_patches or config.heads.cls], config.distill.loss == "features"
    if not matches and not all(head.has_prototypes for head in heads):
        yield "heads with last_layer=linear are for distill.loss=features; after such a stage, set init.carry=backbone"
    if matches and not config.distill.teacher and "distill.teacher" not in config.run.needs:
        yield "distill.loss=features needs a distill.teacher"
    if matches and (config.crops.local_count or config.loss.targets != "sinkhorn"):
        yield "distill.loss=features has no local crops and no centres; set crops.local_count=0 loss.targets=sinkhorn"
    if config.adapt.freezes and not config.init.weights and "init.weights" not in config.run.needs:
        yield "adapt.last_blocks and adapt.lora_rank would freeze random weights; give init.weights"
    if config.distill.is_shared:
        yield "distill.is_shared is set by dinotrain, for each of `students`"


def _view_conflicts(config: Config, local_may_overhang: bool = False) -> Iterator[str]:
    crops, patch, channels = config.crops, config.model.patch_size, config.model.channels
    blur = config.colour.blur_radius if config.colour.blur_kernel == "gaussian" else BLUR_RADIUS  # it mirrors borders
    sizes = {
        "crops.global_size": crops.global_size,
        "crops.local_size": crops.local_size if crops.local_count else None,
        "gram.crop_size": config.gram_size,
    }
    for key, size in sizes.items():
        if size and size % patch and not (local_may_overhang and "local" in key and size > patch):
            yield f"{key}={size} must be a multiple of model.patch_size={patch}, such as {-(-size // patch) * patch}"
        if size and config.model.least_side > max(size, patch):
            yield f"{key}={size} must be at least this backbone's stride, {config.model.stride}"
        if size and size <= blur and any(config.colour.blur):
            yield f"{key}={size} is too small to blur; set colour.blur=[0,0,0]"
    if config.gram_size and config.gram_size < crops.global_size:
        yield f"gram.crop_size={config.gram_size} must be at least crops.global_size={crops.global_size}"
    ranges = {"crops.global_area": crops.global_area, "crops.local_area": crops.local_area}
    ranges |= {"crops.aspect": crops.aspect or [1, 1], "colour.blur_sigma": config.colour.blur_sigma}
    if config.colour.stain and not (channels == 3 and config.unit_range):
        yield "colour.stain needs RGB images from 0 to 1; set it to 0"
    for key, (low, high) in {**ranges, "masks.ratio": config.masks.ratio}.items():
        if low > high:
            yield f"{key}=[{low},{high}] must give the smaller value first"
    if not len(config.data.mean) == len(config.data.std) == channels:
        yield (
            f"data.mean and data.std need one value for each of model.channels={channels}; "
            "`dinotrain stats data.path=...` estimates them"
        )


def _training_conflicts(config: Config) -> Iterator[str]:
    batch, schedule = config.batch, config.schedule
    if batch.size % batch.micro:
        fit = max(micro for micro in range(1, batch.micro) if batch.size % micro == 0)
        yield f"batch.size={batch.size} must be a multiple of batch.micro={batch.micro}; try batch.micro={fit}"
    if config.loss.koleo_weight and (config.loss.koleo_group or batch.micro) < 2:
        yield "KoLeo needs neighbours: set batch.size and batch.micro to 2 or more, or loss.koleo_weight=0"
    if (skip := config.run.skip) and skip[0] > skip[1]:
        yield f"run.skip={as_typed(skip)} must give the earlier step first"
    if unknown := config.run.needs and set(config.run.needs) - {key for key, _, _ in leaves(config)}:
        yield f"run.needs names {min(unknown)!r}, which is no setting"
    if config.run.steps is None and config.run.epochs is None:
        yield "give the run a length with run.steps or run.epochs"
    if max(schedule.momentum.start, schedule.momentum.peak, schedule.momentum.end or 0) > 1:
        yield "the values of schedule.momentum must be at most 1"
    temperatures = {"temperature": schedule.temperature}
    if schedule.patch_temperature.peak:
        temperatures["patch_temperature"] = schedule.patch_temperature
    for name, curve in temperatures.items():
        warms_up = curve.warmup.steps or curve.warmup.epochs or curve.warmup.share
        if curve.peak == 0 or curve.end == 0 or (warms_up and curve.start == 0):
            yield f"the start, peak and end of schedule.{name} must be above 0"
    if schedule.patch_temperature != Schedule() and not schedule.patch_temperature.peak:
        yield "schedule.patch_temperature has no effect until its peak is above 0"
    if config.gram != GramConfig() and not config.gram_size:
        yield "the gram.* settings have no effect until schedule.gram_weight.peak is above 0"
    if config.wandb != WandbConfig() and not config.wandb.project:
        yield "the wandb.* settings have no effect until wandb.project is set"
    if config.compute.shard_size and config.compute.sharding != "hybrid":
        yield "compute.shard_size needs compute.sharding=hybrid"
    if config.compute.float8_all_gather and config.compute.float8 != "tensorwise":
        yield "compute.float8_all_gather needs compute.float8=tensorwise"

"""Refuses training settings that are each within their range, but cannot work together."""

import math

from dinotrain.config.block_cost import block_weights
from dinotrain.config.fields import format_value, values_by_key
from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.schedule import Schedule
from dinotrain.config.schema.training import Config
from dinotrain.config.schema.views import BLUR_RADIUS
from dinotrain.errors import UserError

MAX_PARAMETERS = 10**12
MAX_PATCHES = 2**18  # of one crop
MAX_PIXEL_VALUES = 10**11  # in all crops of a micro-batch
MAX_STAGES = 8


def check_conflicts(config: Config) -> None:
    fixed_size_configs = [fixed_size for fixed_size, _ in config.by_size()]
    _check_model_size(config.model)
    for fixed_size in fixed_size_configs:
        _check_input_size(fixed_size)

    if config.model.has_attention:
        _check_vit(config)
    else:
        _check_convnet_shape(config.model)
        _check_convnet_training(config)

    _check_crop_sizes(config)
    for fixed_size in fixed_size_configs:
        # The published mix of sizes has local crops of 168 px, whose last 8 px no patch covers.
        _check_crop_sizes(fixed_size, local_may_overhang=True)
    _check_heads(config)
    _check_augmentation(config)
    _check_batch(config)
    _check_run(config)
    _check_schedules(config)
    _check_starting_weights(config)
    _check_neighbour_loss(config)
    _check_distillation(config)


def _check_model_size(model: BackboneSpec) -> None:
    if len(model.stages) > MAX_STAGES:
        raise UserError(f"model.stages must have at most {MAX_STAGES} entries")
    parameters = _estimate_parameters(model)
    if parameters > MAX_PARAMETERS:
        raise UserError(f"the model.* settings give about {parameters:,} parameters; the limit is {MAX_PARAMETERS:,}")


def _estimate_parameters(model: BackboneSpec) -> int:
    """Counts the large matrices only."""
    if not model.has_attention:
        return sum(8 * blocks * width**2 for blocks, width in zip(model.stages, model.widths, strict=False))
    patch_embedding = model.channels * model.patch_size**2 * model.dim
    position_table = (model.table_grid or 0) ** 2 * model.dim
    return model.depth * block_weights(model) + patch_embedding + position_table


def _check_input_size(config: Config) -> None:
    crops = config.crops
    local_size = crops.local_size if crops.local_count else 0
    largest = max(crops.global_size, config.gram_size or 0, local_size)
    patches = (largest // config.model.patch_size) ** 2
    if patches > MAX_PATCHES:
        raise UserError(
            f"a crop of {largest} px has {patches:,} patches at model.patch_size={config.model.patch_size}; "
            f"the limit is {MAX_PATCHES:,}"
        )
    pixel_values = config.batch.micro * config.model.channels * config.pixels_per_image
    if pixel_values > MAX_PIXEL_VALUES:
        raise UserError(
            f"the crops of batch.micro={config.batch.micro} images hold {pixel_values:,} pixel values; "
            f"the limit is {MAX_PIXEL_VALUES:,}"
        )


def _check_vit(config: Config) -> None:
    model = config.model
    if model.stages or model.stage_widths:
        raise UserError("model.stages and model.stage_widths need model.kind=convnext or resnet")
    if model.dim % model.heads:
        raise UserError(f"model.dim={model.dim} must be a multiple of model.heads={model.heads}")
    _check_rope(model)
    if (config.adapt.last_blocks or 0) > model.depth:
        raise UserError(f"adapt.last_blocks={config.adapt.last_blocks} is more than the model's {model.depth} blocks")
    if model.ffn_hidden < 1:
        raise UserError(f"model.ffn_ratio={model.ffn_ratio} leaves the feed-forward branch no width")
    if config.heads.patch_mode != "none" and not model.mask_token:
        raise UserError(f"heads.patch_mode={config.heads.patch_mode} masks patches, which needs model.mask_token=true")


def _check_rope(model: BackboneSpec) -> None:
    if model.position == "rope":
        head_dim = model.dim // model.heads
        if head_dim % 4:
            raise UserError(f"RoPE needs model.dim / model.heads to be a multiple of 4, and it is {head_dim}")
        return
    for name, neutral in (("rope_rescale", 1), ("rope_jitter", 1), ("rope_shift", 0)):
        if getattr(model, name) != neutral:
            raise UserError(f"model.{name} needs model.position=rope; set it to {neutral}")


def _check_convnet_shape(model: BackboneSpec) -> None:
    widths = model.widths
    if not model.stages or len(widths) != len(model.stages) or widths[-1] != model.dim or not widths[0]:
        raise UserError(
            f"model.kind={model.kind} needs model.stages, with a width for each that ends in model.dim={model.dim}"
        )
    if model.kind == "resnet" and (len(model.stages) != 4 or model.dim != 2048 or model.stage_widths is not None):
        raise UserError("torchvision's ResNet has four model.stages and model.dim=2048")


def _check_convnet_training(config: Config) -> None:
    model = config.model
    if config.adapt.freezes:
        raise UserError("adapt.last_blocks and adapt.lora_rank need a ViT")
    if config.adapt.patch_embed and model.has_batch_norm:
        raise UserError("adapt.patch_embed needs a ViT or a ConvNeXt")
    if model.has_batch_norm and (model.drop_path or config.compute.recompute not in ("auto", "none")):
        raise UserError(
            "a ResNet needs model.drop_path=0, and compute.recompute=none or auto since BatchNorm would count twice"
        )
    if config.heads.patch_mode != "none" and not _expects_teacher(config):
        raise UserError(f"a {model.kind} cannot mask patches; give it a distill.teacher, or set heads.patch_mode=none")


def _check_crop_sizes(config: Config, local_may_overhang: bool = False) -> None:
    crops = config.crops
    _check_crop_size(config, "crops.global_size", crops.global_size)
    if crops.local_count:
        _check_crop_size(config, "crops.local_size", crops.local_size, local_may_overhang)
    if config.gram_size:
        _check_crop_size(config, "gram.crop_size", config.gram_size)
        if config.gram_size < crops.global_size:
            raise UserError(f"gram.crop_size={config.gram_size} must be at least crops.global_size={crops.global_size}")


def _check_crop_size(config: Config, key: str, size: int, may_overhang: bool = False) -> None:
    patch = config.model.patch_size
    if size % patch and not (may_overhang and size > patch):
        multiple = math.ceil(size / patch) * patch
        raise UserError(f"{key}={size} must be a multiple of model.patch_size={patch}, such as {multiple}")
    if config.model.least_side > max(size, patch):
        raise UserError(f"{key}={size} must be at least this backbone's stride, {config.model.stride}")
    # The blur mirrors the borders, which needs a crop that is larger than the kernel's radius.
    radius = config.colour.blur_radius if config.colour.blur_kernel == "gaussian" else BLUR_RADIUS
    if size <= radius and any(config.colour.blur):
        raise UserError(f"{key}={size} is too small to blur; set colour.blur=[0,0,0]")


def _check_augmentation(config: Config) -> None:
    channels = config.model.channels
    if config.colour.stain and not (channels == 3 and config.unit_range):
        raise UserError("colour.stain needs RGB images from 0 to 1; set it to 0")
    ranges = {
        "crops.global_area": config.crops.global_area,
        "crops.local_area": config.crops.local_area,
        "crops.aspect": config.crops.aspect or [1, 1],
        "colour.blur_sigma": config.colour.blur_sigma,
        "masks.ratio": config.masks.ratio,
    }
    for key, (low, high) in ranges.items():
        if low > high:
            raise UserError(f"{key}=[{low},{high}] must give the smaller value first")
    if len(config.data.mean) != channels or len(config.data.std) != channels:
        raise UserError(
            f"data.mean and data.std need one value for each of model.channels={channels}; "
            "`dinotrain stats data.path=...` estimates them"
        )


def _check_heads(config: Config) -> None:
    for name, head in {"cls": config.heads.cls, "patch": config.heads.patch}.items():
        if head.prototypes == 1:
            raise UserError(f"heads.{name}.prototypes must be 2 or more, or 0 to follow the number of images")


def _check_batch(config: Config) -> None:
    batch = config.batch
    if batch.size % batch.micro:
        fitting = max(micro for micro in range(1, batch.micro) if batch.size % micro == 0)
        raise UserError(
            f"batch.size={batch.size} must be a multiple of batch.micro={batch.micro}; try batch.micro={fitting}"
        )
    if config.loss.koleo_weight and (config.loss.koleo_group or batch.micro) < 2:
        raise UserError("KoLeo needs neighbours: set batch.size and batch.micro to 2 or more, or loss.koleo_weight=0")
    for key, group in config.loss_group_sizes.items():
        if group and (group % batch.micro or batch.size % group):
            raise UserError(f"{key}={group} must be a multiple of batch.micro={batch.micro}, and divide batch.size")


def _check_run(config: Config) -> None:
    run = config.run
    if run.skip and run.skip[0] > run.skip[1]:
        raise UserError(f"run.skip={format_value(run.skip)} must give the earlier step first")
    if run.needs:
        unknown = set(run.needs) - values_by_key(config).keys()
        if unknown:
            raise UserError(f"run.needs names {min(unknown)!r}, which is no setting")
    if run.steps is None and run.epochs is None and run.auto.epochs is None:
        raise UserError("give the run a length with run.steps or run.epochs")
    if run.auto.least_steps > run.auto.most_steps:
        raise UserError(f"run.auto.least_steps must be at most run.auto.most_steps={run.auto.most_steps}")


def _check_schedules(config: Config) -> None:
    schedule = config.schedule
    if max(schedule.momentum.start, schedule.momentum.peak, schedule.momentum.end or 0) > 1:
        raise UserError("the values of schedule.momentum must be at most 1")
    _check_temperature("schedule.temperature", schedule.temperature)
    if schedule.patch_temperature.peak:
        _check_temperature("schedule.patch_temperature", schedule.patch_temperature)


def _check_temperature(key: str, temperature: Schedule) -> None:
    starts_at_zero = temperature.warmup.is_positive and temperature.start == 0
    if starts_at_zero or temperature.peak == 0 or temperature.end == 0:
        raise UserError(f"the start, peak and end of {key} must be above 0")


def _check_starting_weights(config: Config) -> None:
    gram = config.gram
    if gram.start_step and not gram.weights and (gram.anchor_step or 0) > gram.start_step:
        raise UserError(f"gram.anchor_step={gram.anchor_step} must not come after gram.start_step={gram.start_step}")
    if config.init.network != "teacher" and config.init.carry == "everything":
        raise UserError("init.carry=everything takes both networks; leave out init.network, or set init.carry=teacher")
    if config.adapt.freezes and not config.init.weights and "init.weights" not in config.run.needs:
        raise UserError("adapt.last_blocks and adapt.lora_rank would freeze random weights; give init.weights")


def _check_neighbour_loss(config: Config) -> None:
    if not config.heads.cls.exists:
        _check_without_heads(config)
    if not config.neighbours.weight:
        return
    if config.students:
        raise UserError("the neighbour loss cannot be used with several students; set neighbours.weight=0")
    if config.batch.micro < 2:
        raise UserError("the neighbour loss centres each micro-batch: set batch.size and batch.micro to 2 or more")
    if config.neighbours.memory_size < config.batch.size:
        raise UserError(f"neighbours.memory_size must be at least batch.size={config.batch.size}")


def _check_without_heads(config: Config) -> None:
    if not config.neighbours.weight:
        raise UserError(
            "heads.cls.last_layer=none needs a neighbours.weight above 0; after such a stage, set init.carry=backbone"
        )
    if config.heads.patch_mode != "none" or config.schedule.backbone_freeze.is_positive:
        raise UserError("heads.cls.last_layer=none needs heads.patch_mode=none, and no schedule.backbone_freeze")
    if _expects_teacher(config):
        raise UserError("heads.cls.last_layer=none runs no teacher; leave out distill.teacher")


def _check_distillation(config: Config) -> None:
    if config.students and not _expects_teacher(config):
        raise UserError("students need a distill.teacher")
    if config.distill.is_shared:
        raise UserError("distill.is_shared is set by dinotrain, for each of `students`")
    if config.distill.loss == "features":
        _check_feature_matching(config)
        return
    patch_head = config.heads.for_patches or config.heads.cls
    if config.heads.cls.exists and not patch_head.exists:
        raise UserError("for a run without a patch head, set heads.patch_mode=none in place of heads.patch.last_layer")
    if "linear" in (config.heads.cls.last_layer, patch_head.last_layer):
        raise UserError(
            "heads with last_layer=linear are for distill.loss=features; after such a stage, set init.carry=backbone"
        )


def _check_feature_matching(config: Config) -> None:
    if not _expects_teacher(config):
        raise UserError("distill.loss=features needs a distill.teacher")
    if config.crops.local_count or config.loss.targets != "sinkhorn":
        raise UserError(
            "distill.loss=features has no local crops and no centres; set crops.local_count=0 loss.targets=sinkhorn"
        )


def _expects_teacher(config: Config) -> bool:
    """A recipe that needs a teacher can be listed and planned without one. Starting the run then asks for it."""
    return bool(config.distill.teacher) or "distill.teacher" in config.run.needs

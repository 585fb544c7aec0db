"""Other libraries' descriptions of a model's input: reading theirs, and telling whether ours can be put that way."""

from typing import Any

from dinotrain.errors import UserError
from dinotrain.weights.stored_backbone import StoredBackbone

Statistics = dict[str, list[float]]  # `mean` and `std`, for pixels from 0 to 1

_UNSUPPORTED_STEPS = ("do_flip_channel_order", "rescale_offset", "include_top")
_CROPS_FIRST = "PerceiverImageProcessor"  # so that its `size` is the result's, and not its `crop_size`


def processor_obstacle(stored: StoredBackbone) -> str | None:
    """Why no other library's preprocessing gives this model its pixels, if so."""
    if stored.standardises:
        return "it wants each channel of each image normalised by its own mean and deviation"
    if any(stored.reading.windows):
        return f"it wants scans through {stored.reading.words()[0]}"
    if stored.spec.channels != 3:
        return "its images are not RGB"
    if not stored.has_unit_range:
        return "its values do not lie from 0 to 1"
    return None


def timm_view(settings: dict[str, Any], channels: int) -> tuple[Statistics, int | None]:
    """The statistics and the side in a config.json, as far as it gives them."""
    view = settings.get("pretrained_cfg") or settings
    mean, std = _by_channel(view.get("mean"), channels), _by_channel(view.get("std"), channels)
    statistics = {"mean": mean, "std": std} if mean and std else {}
    return statistics, _side(view.get("input_size"))


def processor_view(processor: dict[str, Any], channels: int, file: str) -> tuple[Statistics, int | None]:
    """The same from a preprocessor_config.json. A step that it leaves out or sets to null is on, as in transformers."""
    for step in _UNSUPPORTED_STEPS:
        if processor.get(step):
            raise UserError(f"{file} has {step}=true, which dinotrain's views do not have")
    scale = _scale(processor, file)
    statistics = {"mean": [0.0] * channels, "std": [1.0] * channels}
    if processor.get("do_normalize") is not False:
        for key in statistics:
            values = _by_channel(processor.get(f"image_{key}"), channels)
            if not values or (key == "std" and min(values) <= 0):
                raise UserError(f"{file} needs an image_{key} with a valid number for each of {channels} channels")
            statistics[key] = values
    statistics = {key: [value / scale for value in values] for key, values in statistics.items()}
    crops_first = str(processor.get("image_processor_type")).startswith(_CROPS_FIRST)
    crops_last = processor.get("do_center_crop") is not False and processor.get("crop_size") and not crops_first
    return statistics, _side(processor.get("crop_size" if crops_last else "size"))


def _scale(processor: dict[str, Any], file: str) -> float:
    """What the processor makes of 8-bit white, before it normalises."""
    if processor.get("do_rescale") is False:
        return 255.0
    factor = processor.get("rescale_factor")
    scale = 1.0 if factor is None else 255 * factor
    if abs(scale - 1) < 1e-4:
        return 1.0
    if scale < 0.99:
        raise UserError(
            f"{file} has rescale_factor={factor:g}, which is for images of more than 8 bits. dinotrain scales 8 and "
            "16 bits alike to 0 to 1, so give image_mean and image_std for that range there, and remove the factor"
        )
    return scale


def _by_channel(given: Any, channels: int) -> list[float] | None:
    if given is None:
        return None
    values = given if isinstance(given, list) else [given]
    if len(values) == 1:
        return values * channels
    return values if len(values) == channels else None


def _side(size: Any) -> int | None:
    if isinstance(size, dict):
        return size.get("height") or size.get("shortest_edge")
    return size[-1] if isinstance(size, list) else size

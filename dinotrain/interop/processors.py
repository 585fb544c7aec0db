"""Reads a model's normalisation and image size from the preprocessing settings of transformers and timm."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinotrain.errors import UserError
from dinotrain.interop.model_folder import PROCESSOR_FILE, read_json

_JOINT_PROCESSOR_FILE = "processor_config.json"  # transformers prefers the image processor in this file
_UNSUPPORTED_STEPS = ("do_flip_channel_order", "rescale_offset", "include_top")
_CROP_FIRST_PROCESSOR = "PerceiverImageProcessor"  # its output has the side `size`, and not `crop_size`


@dataclass(frozen=True)
class Normalisation:
    """One value for each channel, for pixels from 0 to 1."""

    mean: list[float]
    std: list[float]


@dataclass(frozen=True)
class StatedInput:
    """What a model's files state about its input. None means that they do not state it."""

    normalisation: Normalisation | None
    image_size: int | None


def read_stated_input(config: dict[str, Any], folder: Path | None, channels: int) -> StatedInput:
    """Reads timm's entries of the config.json. If those have no normalisation, reads the processor in `folder`."""
    stated = _from_timm_config(config, channels)
    if stated.normalisation or not folder:
        return stated
    joint_file = folder / _JOINT_PROCESSOR_FILE
    if joint_file.exists():
        processor = read_json(joint_file).get("image_processor")
        if processor:
            return _from_processor(processor, channels, joint_file)
    file = folder / PROCESSOR_FILE
    if file.exists():
        return _from_processor(read_json(file), channels, file)
    return stated


def _from_timm_config(config: dict[str, Any], channels: int) -> StatedInput:
    entries = config.get("pretrained_cfg") or config
    mean = _per_channel(entries.get("mean"), channels)
    std = _per_channel(entries.get("std"), channels)
    normalisation = Normalisation(mean, std) if mean and std else None
    return StatedInput(normalisation, _side_length(entries.get("input_size")))


def _from_processor(processor: dict[str, Any], channels: int, file: Path) -> StatedInput:
    """A step such as `do_normalize` is on if the file leaves it out or sets it to null, as in transformers."""
    for step in _UNSUPPORTED_STEPS:
        if processor.get(step):
            raise UserError(f"{file} has {step}=true, which dinotrain's views do not have")
    normalisation = _processor_normalisation(processor, channels, file)
    crops = processor.get("do_center_crop") is not False and processor.get("crop_size")
    crops_first = str(processor.get("image_processor_type")).startswith(_CROP_FIRST_PROCESSOR)
    size_key = "crop_size" if crops and not crops_first else "size"
    return StatedInput(normalisation, _side_length(processor.get(size_key)))


def _processor_normalisation(processor: dict[str, Any], channels: int, file: Path) -> Normalisation:
    white = _rescaled_white(processor, file)
    if processor.get("do_normalize") is False:
        return Normalisation([0.0] * channels, [1 / white] * channels)
    mean = _per_channel(processor.get("image_mean"), channels)
    std = _per_channel(processor.get("image_std"), channels)
    if not mean:
        raise UserError(f"{file} needs an image_mean with a valid number for each of {channels} channels")
    if not std or min(std) <= 0:
        raise UserError(f"{file} needs an image_std with a valid number for each of {channels} channels")
    return Normalisation([value / white for value in mean], [value / white for value in std])


def _rescaled_white(processor: dict[str, Any], file: Path) -> float:
    """The value that the processor gives to the 8-bit pixel 255, before it normalises."""
    if processor.get("do_rescale") is False:
        return 255.0
    factor = processor.get("rescale_factor")
    white = 1.0 if factor is None else 255 * factor
    if abs(white - 1) < 1e-4:
        return 1.0
    if white < 0.99:
        raise UserError(
            f"{file} has rescale_factor={factor:g}, which is for images of more than 8 bits. dinotrain scales 8 and "
            "16 bits alike to 0 to 1, so give image_mean and image_std for that range there, and remove the factor"
        )
    return white


def _per_channel(given: Any, channels: int) -> list[float] | None:
    """A single number applies to all channels."""
    if given is None:
        return None
    values = given if isinstance(given, list) else [given]
    if len(values) == 1:
        return values * channels
    return values if len(values) == channels else None


def _side_length(size: Any) -> int | None:
    if isinstance(size, dict):
        return size.get("height") or size.get("shortest_edge")
    return size[-1] if isinstance(size, list) else size

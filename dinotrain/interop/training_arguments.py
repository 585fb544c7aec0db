"""Reads facts about a backbone from the arguments that another trainer stored with it.

Only the exact keys below are read. An entry under any other key is never used.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dinotrain.errors import UserError
from dinotrain.interop.backbone_search import has_word
from dinotrain.interop.processors import Normalisation

T = TypeVar("T")

# Where arguments are kept: at the top of a checkpoint or in safetensors metadata, by argparse, by Lightning,
# by Hydra or the like, or in a config.json that neither transformers nor timm wrote.
_CONTAINERS = ("", "args.", "hyper_parameters.", "cfg.", "config.", "config.json.")
_SECTIONS = ("", "model.", "data.", "dataset.")


def _in_any_container(*names: str) -> list[str]:
    return ["".join(parts) for parts in itertools.product(_CONTAINERS, _SECTIONS, names)]


# The keys that start with `student.` or `crops.` are those of DINOv2's and DINOv3's config.yaml.
_HEADS_KEYS = _in_any_container("num_heads", "num_attention_heads")
_ARCH_KEYS = [*_in_any_container("arch", "architecture", "model"), "student.arch"]
_MEAN_KEYS = [
    *_in_any_container("mean", "image_mean", "img_mean", "rgb_mean", "norm_mean", "data_mean"),
    "crops.rgb_mean",
]
_STD_KEYS = [*_in_any_container("std", "image_std", "img_std", "rgb_std", "norm_std", "data_std"), "crops.rgb_std"]
_IMAGE_SIZE_KEYS = [
    *_in_any_container("img_size", "image_size", "input_size", "global_crop_size", "global_crops_size"),
    "crops.global_crops_size",
]

# The width is part of the key, because a fork may have redefined a name.
_HEADS_BY_ARCH_AND_WIDTH = {
    ("vit_tiny", 192): 3,
    ("vit_small", 384): 6,
    ("vit_base", 768): 12,
    ("vit_large", 1024): 16,
    ("vit_huge", 1280): 16,
    ("vit_huge_plus", 1280): 20,
    ("vit_huge2", 1280): 20,
    ("vit_giant", 1408): 16,
    ("vit_giant", 1536): 24,
    ("vit_giant2", 1536): 24,
    ("vit_7b", 4096): 32,
}
_MOCO_V3_SMALL_HEADS = 12  # its vit_small has heads of half the usual width
_MAX_IMAGE_SIZE = 8192


@dataclass
class TrainingArguments:
    values: Mapping[str, Any]  # by dotted key
    prefix: str  # of the chosen backbone's tensors
    used: list[str] = field(default_factory=list)  # `key=value` for each entry that was used, to show the user

    def attention_heads(self, dim: int) -> int | None:
        """The stated number of heads, or else that of the named architecture."""
        stated = self._read(_HEADS_KEYS, lambda value: value if _is_head_count(value, dim) else None)
        return stated or self._read(_ARCH_KEYS, lambda value: self._heads_of_architecture(value, dim))

    def check_assumed_heads(self, assumed: int, dim: int, source: str) -> None:
        """Asks the user if an entry that was not read casts doubt on the assumed number of heads."""
        for key, value in self.values.items():
            if key.endswith(("heads", "nhead")) and _is_head_count(value, dim) and value != assumed:
                raise UserError(
                    f"{source} has {key}={value}, which may or may not be its backbone's number of attention heads; "
                    "give heads="
                )

    def normalisation(self, channels: int) -> Normalisation | None:
        used_before = len(self.used)
        mean = self._read(_MEAN_KEYS, lambda value: _channel_values(value, channels))
        std = self._read(_STD_KEYS, lambda value: _channel_values(value, channels))
        if mean and std and all(std):
            return Normalisation(mean, std)
        del self.used[used_before:]
        return None

    def image_size(self, patch_size: int) -> int | None:
        def parse(value: Any) -> int | None:
            is_valid = type(value) is int and 0 < value <= _MAX_IMAGE_SIZE and value % patch_size == 0
            return value if is_valid else None

        return self._read(_IMAGE_SIZE_KEYS, parse)

    def _heads_of_architecture(self, name: Any, dim: int) -> int | None:
        if not isinstance(name, str):
            return None
        is_moco = has_word(self.prefix, "base_encoder") or has_word(self.prefix, "momentum_encoder")
        if is_moco and name == "vit_small" and dim == 384:
            return _MOCO_V3_SMALL_HEADS
        size = name.partition("_patch")[0]  # as in timm's vit_base_patch16_224
        return _HEADS_BY_ARCH_AND_WIDTH.get((size, dim))

    def _read(self, keys: Sequence[str], parse: Callable[[Any], T | None]) -> T | None:
        """Returns the value on which all valid entries under `keys` agree. `parse` gives None for an invalid one."""
        valid: dict[str, T] = {}
        for key in keys:
            parsed = parse(self.values.get(key))
            if parsed is not None:
                valid[key] = parsed
        if not valid:
            return None
        key = min(valid)
        if any(value != valid[key] for value in valid.values()):
            return None
        self.used.append(f"{key}={self.values[key]}")
        return valid[key]


def _is_head_count(value: Any, dim: int) -> bool:
    return type(value) is int and value > 0 and dim % value == 0


def _channel_values(value: Any, channels: int) -> list[float] | None:
    """Accepts one number from 0 to 1 for each channel. Statistics for pixels from 0 to 255 are not used."""
    if not isinstance(value, list | tuple) or len(value) != channels:
        return None
    if not all(type(number) in (int, float) and 0 <= number <= 1 for number in value):
        return None
    return [float(number) for number in value]

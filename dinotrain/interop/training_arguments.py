"""What a training checkpoint's own arguments, or the metadata of a safetensors file, say about its backbone."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dinotrain.interop.backbone_search import has_word
from dinotrain.interop.layouts import timm

_OTHER_PARTS = re.compile(r"decoder|predictor|projector|text|optimizer|callbacks|loops")
_ROLES = ("teacher", "student")


@dataclass
class Recorded:
    values: Mapping[str, Any]  # by dotted name
    prefix: str  # of the chosen network
    used: list[str] = field(default_factory=list)

    def heads(self, dim: int) -> int | None:
        def count(value: Any) -> int | None:
            return value if type(value) is int and value > 0 and dim % value == 0 else None

        def by_name(value: Any) -> int | None:
            is_moco = has_word(self.prefix, "base_encoder") or has_word(self.prefix, "momentum_encoder")
            if is_moco and (value, dim) == ("vit_small", 384):  # MoCo v3's has heads of half the usual width
                return 12
            return timm.heads_by_name(value, dim) if isinstance(value, str) else None

        stated = self._one(r"(encoder_|vit_)?((num|n)_(attention_)?)?heads|nhead", count)
        return stated or self._one(r"arch|architecture|(model|backbone|encoder)(_name)?|name", by_name)

    def normalisation(self, channels: int) -> dict[str, list[float]]:
        def numbers(value: Any) -> list[float] | None:
            fits = isinstance(value, list | tuple) and len(value) == channels
            fits = fits and all(type(one) in (int, float) and 0 <= one <= 1 for one in value)  # not of 0 to 255
            return [float(one) for one in value] if fits else None

        before = len(self.used)
        mean, std = (self._one(rf"((rgb|image|img|norm|data)_)?{name}", numbers) for name in ("mean", "std"))
        if mean and std and all(std):
            return {"mean": mean, "std": std}
        del self.used[before:]
        return {}

    def image_size(self, patch: int) -> int | None:
        def side(value: Any) -> int | None:
            return value if type(value) is int and 0 < value <= 8192 and value % patch == 0 else None

        return self._one(r"(img|image|input|global_crops?)_size", side)

    def _one(self, pattern: str, parse: Callable[[Any], Any]) -> Any:
        """Nothing if the entries disagree. Those of the chosen network go before the others."""
        found = {
            key: parsed
            for key, value in self.values.items()
            if re.fullmatch(pattern, key.rpartition(".")[2]) and not _OTHER_PARTS.search(key)
            if (parsed := parse(value)) is not None
        }
        roles = [role for role in _ROLES if has_word(self.prefix, role)]
        found = {key: value for key, value in found.items() if any(has_word(key, role) for role in roles)} or found
        if len(set(map(repr, found.values()))) != 1:
            return None
        self.used.append(f"{(key := min(found))}={self.values[key]}")
        return found[key]

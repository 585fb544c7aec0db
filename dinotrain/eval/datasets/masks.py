"""Which values of segmentation masks are classes, and which mark pixels that do not count."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dinotrain.errors import UserError

_VOID = 255
_MOST_VOID_SHARE = 0.2  # of all pixels
_MOST_CLASSES = 4096


class DoubtfulValue(UserError):
    pass


@dataclass
class MaskValues:
    pixels: Counter[float] = field(default_factory=Counter)  # by value
    beside_void: set[float] = field(default_factory=set)  # the values that share a mask with 255

    @classmethod
    def of(cls, mask: np.ndarray) -> "MaskValues":
        values, counts = np.unique(mask, return_counts=True)
        pixels = Counter(dict(zip(values.astype(float).tolist(), counts.tolist(), strict=True)))
        return cls(pixels, set(pixels) if _VOID in pixels else set())

    @classmethod
    def total(cls, parts: Iterable["MaskValues"]) -> "MaskValues":
        total = cls()
        for part in parts:
            total.pixels.update(part.pixels)
            total.beside_void |= part.beside_void
        return total

    def classes(self, ignore: list[int] | None, example: Path, key: str) -> list[float]:
        """`ignore` is the value of the setting `key`, and `example` one of the masks."""
        if ignore is None:
            ignore = self._usually_ignored(example, key)
        classes = sorted(self.pixels.keys() - set(ignore))
        if not 2 <= len(classes) <= _MOST_CLASSES:
            raise UserError(
                f"the masks hold {len(classes)} classes with {key}={ignore}; there must be 2 to {_MOST_CLASSES}"
            )
        return classes

    def _usually_ignored(self, example: Path, key: str) -> list[int]:
        if self.pixels.keys() == {0, _VOID}:  # black and white
            return []
        is_named_ade = any(part.lower().startswith(("ade20k", "adechallenge")) for part in example.parts)
        has_ade_layout = example.parts[-3:-1] in (("annotations", "training"), ("annotations", "validation"))
        if has_ade_layout and (is_named_ade or (example.parents[2] / "objectInfo150.txt").exists()):
            return [0, _VOID]
        if 0 in self.pixels and (has_ade_layout or is_named_ade):
            raise self._doubt(0, f"give {key}=[0,255] if it marks unlabelled pixels, as in ADE20k, or else {key}=[255]")
        if _VOID in self.pixels and not self._has_usual_void():
            raise self._doubt(_VOID, f"give {key}=[] if it is a class, or {key}=[255] if it marks unlabelled pixels")
        return [_VOID]

    def _has_usual_void(self) -> bool:
        """As in Pascal VOC and Cityscapes: the classes are numbered, and 255 lies apart from them and covers little."""
        others = self.pixels.keys() - {_VOID}
        # A few images may lack most classes, but grey levels such as 0, 128 and 255 lie further apart than that.
        is_numbered = len(others) >= 2 and max(others) < min(max(3 * len(others), 32), _VOID - 1)
        is_object_of_some = self.beside_void <= {0, _VOID}  # binary masks, saved now with 1 and now with 255
        return is_numbered and not is_object_of_some and self._share(_VOID) <= _MOST_VOID_SHARE

    def _share(self, value: float) -> float:
        return self.pixels[value] / self.pixels.total()

    def _doubt(self, value: int, remedy: str) -> DoubtfulValue:
        return DoubtfulValue(
            f"the value {value} covers {self._share(value):.1%} of the masks, and may be a class; {remedy}"
        )

"""Decides which values in segmentation masks are classes, and which mark unlabelled (void) pixels."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dinotrain.errors import UserError
from dinotrain.eval.datasets.pairs import IGNORED_PIXEL

_VOID = 255
_MAX_VOID_SHARE = 0.2  # of all pixels
_MAX_CLASSES = 4096


class AmbiguousMaskValue(UserError):
    """A value may be a class or may mark unlabelled pixels, and the user must say which."""


def number_mask_classes(mask: np.ndarray, class_values: list[float]) -> Tensor:
    """Replaces each value by its position in the sorted `class_values`, and any other value by IGNORED_PIXEL."""
    values = np.array(class_values)
    return torch.from_numpy(np.where(np.isin(mask, values), values.searchsorted(mask), IGNORED_PIXEL))


@dataclass
class MaskValues:
    """A histogram of the values in some masks."""

    pixels: Counter[float] = field(default_factory=Counter)  # by value
    beside_void: set[float] = field(default_factory=set)  # the values that share a mask with 255

    @classmethod
    def of(cls, mask: np.ndarray) -> "MaskValues":
        values, counts = np.unique(mask, return_counts=True)
        pixels = Counter(dict(zip(values.astype(float).tolist(), counts.tolist(), strict=True)))
        beside_void = set(pixels) if _VOID in pixels else set()
        return cls(pixels, beside_void)

    @classmethod
    def total(cls, parts: Iterable["MaskValues"]) -> "MaskValues":
        total = cls()
        for part in parts:
            total.pixels.update(part.pixels)
            total.beside_void |= part.beside_void
        return total

    def classes(self, ignore: list[int] | None, example: Path, key: str) -> list[float]:
        """Returns the sorted values that are classes. `ignore` is the setting `key`, and `example` a mask's path."""
        if ignore is None:
            ignore = self._default_ignore(example, key)
        classes = sorted(self.pixels.keys() - set(ignore))
        if not 2 <= len(classes) <= _MAX_CLASSES:
            raise UserError(
                f"the masks hold {len(classes)} classes with {key}={ignore}; there must be 2 to {_MAX_CLASSES}"
            )
        return classes

    def _default_ignore(self, example: Path, key: str) -> list[int]:
        if self.pixels.keys() == {0, _VOID}:  # Black and white masks have two classes.
            return []

        # ADE20k marks unlabelled pixels with 0.
        has_ade_name = any(part.lower().startswith(("ade20k", "adechallenge")) for part in example.parts)
        has_ade_layout = example.parts[-3:-1] in (("annotations", "training"), ("annotations", "validation"))
        if has_ade_layout and (has_ade_name or (example.parents[2] / "objectInfo150.txt").exists()):
            return [0, _VOID]
        if 0 in self.pixels and (has_ade_layout or has_ade_name):
            remedy = f"give {key}=[0,255] if it marks unlabelled pixels, as in ADE20k, or else {key}=[255]"
            raise self._ambiguous(0, remedy)

        if _VOID in self.pixels and not self._has_conventional_void():
            remedy = f"give {key}=[] if it is a class, or {key}=[255] if it marks unlabelled pixels"
            raise self._ambiguous(_VOID, remedy)
        return [_VOID]

    def _has_conventional_void(self) -> bool:
        """Whether 255 is used as in Pascal VOC and Cityscapes: far above the class numbers, and on few pixels."""
        others = self.pixels.keys() - {_VOID}
        # A small set may lack most classes, but grey levels such as 0, 128 and 255 lie further apart than this allows.
        number_limit = min(max(3 * len(others), 32), _VOID - 1)
        are_class_numbers = len(others) >= 2 and max(others) < number_limit
        # Some sets of binary masks mark the object with 1 in some files, and with 255 in others.
        may_mark_objects = self.beside_void <= {0, _VOID}
        return are_class_numbers and not may_mark_objects and self._share(_VOID) <= _MAX_VOID_SHARE

    def _share(self, value: float) -> float:
        return self.pixels[value] / self.pixels.total()

    def _ambiguous(self, value: int, remedy: str) -> AmbiguousMaskValue:
        return AmbiguousMaskValue(
            f"the value {value} covers {self._share(value):.1%} of the masks, and may be a class; {remedy}"
        )

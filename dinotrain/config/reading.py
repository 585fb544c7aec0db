"""The intensity windows and scales at which scans, slides and scenes were turned into images.

A backbone stores those of its training, so that later commands can read their files in the same way.
"""

import copy
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from dinotrain.config.fields import assign, leaves
from dinotrain.config.schema.data import SourceConfig

Settings = TypeVar("Settings", bound=SourceConfig)

WINDOW = "data.scans.window"
MICRONS = "data.tiles.microns"
MAGNIFICATION = "data.tiles.magnification"
TILE_SIZE = "data.tiles.size"
READING_KEYS = (WINDOW, MICRONS, MAGNIFICATION, TILE_SIZE)

_MICRONS_AT_1X = 10  # 20× is 0.5 µm
_SCALE_TOLERANCE = 0.025  # scanners differ that much, and their slides are read without resampling


@dataclass(frozen=True)
class Reading:
    """How a set of files was read.

    A list is empty if no such files were read, and has several entries if they were not all read alike. An entry of
    None means each file's own window or range, a scale that the file does not state, or the default tile size.
    """

    windows: list[list[float] | None] = field(default_factory=list)
    microns: list[float | None] = field(default_factory=list)
    magnifications: list[float] = field(default_factory=list)
    tile_sizes: list[int | None] = field(default_factory=list)

    @classmethod
    def of_settings(cls, data: SourceConfig) -> "Reading":
        """The reading that these settings would give on files of every kind."""
        reading = cls(windows=[data.scans.window], tile_sizes=[data.tiles.size])
        if data.tiles.magnification:
            return replace(reading, magnifications=[data.tiles.magnification])
        return replace(reading, microns=[data.tiles.microns])

    @classmethod
    def joined(cls, parts: Iterable["Reading"]) -> "Reading":
        """The union of several readings."""
        union = cls()
        for part in parts:
            _add_missing(union.windows, part.windows)
            _add_missing(union.magnifications, part.magnifications)
            _add_missing(union.tile_sizes, part.tile_sizes)
            for microns in part.microns:
                if not _has_scale(union.microns, microns):
                    union.microns.append(microns)
        return union

    def or_else(self, other: "Reading") -> "Reading":
        """This reading, with the entries of `other` for the kinds of file that it does not cover."""
        of_tiles = self if self.tile_sizes else other
        return replace(of_tiles, windows=self.windows or other.windows)

    def settings(self) -> dict[str, Any]:
        """The settings that read other files in the same way. One is left out if the files were not all read alike."""
        settings: dict[str, Any] = {}
        if len(self.windows) == 1 and self.windows[0]:
            settings[WINDOW] = self.windows[0]
        if len(self.scales()) == 1:
            if self.magnifications:
                settings[MAGNIFICATION] = self.magnifications[0]
            elif self.microns[0]:
                settings[MICRONS] = self.microns[0]
        if len(self.tile_sizes) == 1 and self.tile_sizes[0]:
            settings[TILE_SIZE] = self.tile_sizes[0]
        return settings

    def applied_to(self, data: Settings, but: Collection[str] = ()) -> Settings:
        """A copy of `data` whose null settings, except those in `but`, have this reading's values."""
        given = {f"data.{key}" for key, value, _ in leaves(data) if value is not None}
        if given & {MICRONS, MAGNIFICATION}:  # both give the scale
            given |= {MICRONS, MAGNIFICATION}
        data = copy.deepcopy(data)
        for key, value in self.settings().items():
            if key not in given and key not in but:
                assign(data, key.removeprefix("data."), value)
        return data

    def conflict(self, other: "Reading") -> str | None:
        """How `other` departs from this reading of a model's training, as the end of a sentence about the model.

        A model that saw each file's own window accepts any window, and one that saw an unknown scale any scale.
        """
        if self.windows and None not in self.windows:
            for window in other.windows:
                if window not in self.windows:
                    return f"was trained with {self._window_text()}, and these scans have {_window_override(window)}"
        scales = self.scales()
        if scales and None not in scales:
            for scale in other.scales():
                if not _has_scale(scales, scale):
                    found = f"are read at {scale:g} µm" if scale else "do not state their scale"
                    return f"was trained with {self._scale_text()}, and these slides {found}"
        return None

    def as_overrides(self) -> list[str]:
        """The windows and the scales that a model is bound to, written as overrides."""
        return [text for text in (self._window_text(), self._scale_text()) if text]

    def scales(self) -> list[float | None]:
        """All scales, in microns per pixel."""
        return [*self.microns, *(_MICRONS_AT_1X / magnification for magnification in self.magnifications)]

    def _window_text(self) -> str:
        return " or ".join(_window_override(window) for window in self.windows if window)

    def _scale_text(self) -> str:
        microns = [f"{MICRONS}={value:g}" for value in self.microns if value]
        magnifications = [f"{MAGNIFICATION}={value:g}" for value in self.magnifications]
        return " or ".join(microns + magnifications)


def _add_missing(known: list[Any], values: Iterable[Any]) -> None:
    for value in values:
        if value not in known:
            known.append(value)


def _window_override(window: list[float] | None) -> str:
    if window is None:
        return f"{WINDOW}=null"
    return f"{WINDOW}=[{window[0]:g},{window[1]:g}]"


def _has_scale(scales: list[float | None], scale: float | None) -> bool:
    if scale is None:
        return None in scales
    return any(math.isclose(scale, other, rel_tol=_SCALE_TOLERANCE) for other in scales if other)

"""The windows and scales at which scans, slides and scenes became images. A backbone keeps those of its training."""

import copy
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from dinotrain.config.fields import as_typed, assign, leaves
from dinotrain.config.schema.data import SourceConfig

Settings = TypeVar("Settings", bound=SourceConfig)

WINDOW = "data.scans.window"
MICRONS = "data.tiles.microns"
MAGNIFICATION = "data.tiles.magnification"
TILE_SIZE = "data.tiles.size"
KEYS = (WINDOW, MICRONS, MAGNIFICATION, TILE_SIZE)

_MICRONS_AT_1X = 10  # 20× is 0.5 µm
_SCALE_TOLERANCE = 0.025  # scanners differ that much, and their slides are read without resampling


@dataclass(frozen=True)
class Reading:
    """A list is empty if no such files were read, and has several entries if they were not all read alike.

    None stands for each file's own: its window or range, a scale that it does not state, or the usual tile size.
    """

    windows: list[list[float] | None] = field(default_factory=list)
    microns: list[float | None] = field(default_factory=list)
    magnifications: list[float] = field(default_factory=list)
    tile_sizes: list[int | None] = field(default_factory=list)

    @classmethod
    def of_settings(cls, data: SourceConfig) -> "Reading":
        """As if they were used on files of every kind."""
        reading = cls(windows=[data.scans.window], tile_sizes=[data.tiles.size])
        if data.tiles.magnification:
            return replace(reading, magnifications=[data.tiles.magnification])
        return replace(reading, microns=[data.tiles.microns])

    @classmethod
    def joined(cls, parts: Iterable["Reading"]) -> "Reading":
        whole = cls()
        for part in parts:
            for name in (one.name for one in fields(cls)):
                known = getattr(whole, name)
                for value in getattr(part, name):
                    is_known = _is_among(value, known) if name == "microns" else value in known
                    if not is_known:
                        known.append(value)
        return whole

    def or_else(self, other: "Reading") -> "Reading":
        """With `other`'s entries for the kinds of file of which it says nothing."""
        tiled = self if self.tile_sizes else other
        return replace(tiled, windows=self.windows or other.windows)

    def settings(self) -> dict[str, Any]:
        """Those that read other files in the same way, where there is one such way."""
        found: dict[str, Any] = {}
        if len(self.windows) == 1 and self.windows[0]:
            found[WINDOW] = self.windows[0]
        if len(self.scales()) == 1 and self.magnifications:
            found[MAGNIFICATION] = self.magnifications[0]
        elif len(self.scales()) == 1 and self.microns[0]:
            found[MICRONS] = self.microns[0]
        if len(self.tile_sizes) == 1 and self.tile_sizes[0]:
            found[TILE_SIZE] = self.tile_sizes[0]
        return found

    def applied_to(self, data: Settings, but: Collection[str] = ()) -> Settings:
        """A copy in which the settings that are null, and not among `but`, have this reading's values."""
        given = {f"data.{key}" for key, value, _ in leaves(data) if value is not None}
        if given & {MICRONS, MAGNIFICATION}:
            given |= {MICRONS, MAGNIFICATION}
        data = copy.deepcopy(data)
        for key, value in self.settings().items():
            if key not in given and key not in but:
                assign(data, key.removeprefix("data."), value)
        return data

    def conflict(self, other: "Reading") -> str | None:
        """For a model's reading: how `other` departs from it, as the end of a sentence about the model.

        A model that saw each file's own window, or slides of an unknown scale, is bound to none.
        """
        if self.windows and None not in self.windows:
            for window in other.windows:
                if window not in self.windows:
                    return f"was trained with {self._window_words()}, and these scans have {_shown_window(window)}"
        scales = self.scales()
        if scales and None not in scales:
            for scale in other.scales():
                if not _is_among(scale, scales):
                    found = f"are read at {scale:g} µm" if scale else "do not state their scale"
                    return f"was trained with {self._scale_words()}, and these slides {found}"
        return None

    def words(self) -> list[str]:
        """The windows and scales that bind a model, as settings."""
        return [words for words in (self._window_words(), self._scale_words()) if words]

    def _window_words(self) -> str:
        return " or ".join(_shown_window(window) for window in self.windows if window)

    def _scale_words(self) -> str:
        microns = [f"{MICRONS}={value:g}" for value in self.microns if value]
        powers = [f"{MAGNIFICATION}={value:g}" for value in self.magnifications]
        return " or ".join(microns + powers)

    def scales(self) -> list[float | None]:
        return [*self.microns, *(_MICRONS_AT_1X / power for power in self.magnifications)]


def _shown_window(window: list[float] | None) -> str:
    if window is None:
        return f"{WINDOW}={as_typed(None)}"
    return f"{WINDOW}=[{window[0]:g},{window[1]:g}]"


def _is_among(scale: float | None, scales: list[float | None]) -> bool:
    if scale is None:
        return None in scales
    return any(math.isclose(scale, other, rel_tol=_SCALE_TOLERANCE) for other in scales if other)

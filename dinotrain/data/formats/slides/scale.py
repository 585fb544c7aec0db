"""Checks the scale that a slide states, and computes the zoom from that to the scale that the user asks for."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dinotrain.config.schema.data import TilesConfig
from dinotrain.data.errors import UnclearData
from dinotrain.errors import UserError

_MICRONS_AT_1X = 10  # so 20× is 0.5 µm
_MICRONS_PER_INCH = 25_400
_PRINTERS_DPI = (72, 96, 100, 150, 200, 240, 300, 360, 400, 600, 720, 1200, 1440, 2400, 3200, 4800, 6400, 9600)
_USUAL_MICRONS = 0.05, 10  # the range of a light microscope's pixel sizes
_NEAR_ZOOMS = 0.5, 8  # an unusual pixel size is accepted if the zoom lies in this range, since the user expects it
_MIN_ZOOM = 0.2
# The factors by which a slide's stated magnification and pixel size may disagree, when going by each of them.
_MAX_FACTOR_BY_MAGNIFICATION = 1.5  # scanners at 20× give from 0.39 to 0.65 µm
_MAX_FACTOR_BY_MICRONS = 1.8  # beyond this, either number may be the wrong one
_NEARLY_SQUARE = 1.05
_REMEDY = "leave the slide out, or set data.tiles.microns and .magnification to null, which reads slides as scanned"


class SlideScale(NamedTuple):
    """The scale that a slide states. A number that it does not state is 0."""

    microns: float  # a pixel's width
    microns_down: float  # a pixel's height
    magnification: float

    @classmethod
    def of(cls, *stated: Any) -> "SlideScale":
        numbers = [float(value or 0) for value in stated]
        return cls(*(number if 0 < number < math.inf else 0 for number in numbers))


def zoom_to(settings: TilesConfig, scale: SlideScale, path: Path) -> float:
    """Return how many of the slide's pixels span one pixel of a tile."""
    if settings.microns and settings.magnification:
        raise UserError("give data.tiles.microns or data.tiles.magnification, and set the other to null")
    if settings.trust_microns and scale.microns and not _printers_dpi(scale):
        scale = scale._replace(magnification=0)
    if settings.microns:
        _refuse_contradiction(settings, scale, path, _MAX_FACTOR_BY_MICRONS)
        zoom = _zoom_by_microns(settings.microns, scale, path)
    elif settings.magnification and scale.magnification:
        _refuse_contradiction(settings, scale, path, _MAX_FACTOR_BY_MAGNIFICATION)
        zoom = scale.magnification / settings.magnification
    elif settings.magnification:
        zoom = _zoom_by_microns(_MICRONS_AT_1X / settings.magnification, scale, path)
    else:
        return 1
    if zoom < _MIN_ZOOM:
        stated = f"{scale.microns:g} µm a pixel" if scale.microns else f"{scale.magnification:g}×"
        raise UserError(
            f"{path} states {stated}, so its tiles would be enlarged {1 / zoom:.0f} times. Ask for a coarser "
            f"data.tiles.microns or .magnification; if that scale is wrong, {_REMEDY}"
        )
    return zoom


def _refuse_contradiction(settings: TilesConfig, scale: SlideScale, path: Path, max_factor: float) -> None:
    if not scale.microns or not scale.magnification or _printers_dpi(scale):
        return
    implied = _MICRONS_AT_1X / scale.microns
    if _ratio(implied, scale.magnification) > max_factor:
        raise UnclearData(
            f"{path} states both {scale.magnification:g}× and {scale.microns:g} µm a pixel, which is {implied:.3g}×. "
            "If its microns are right, as where a scanner names its objective, set data.tiles.trust_microns=true; "
            f"otherwise {_REMEDY}",
            "tiles",
            [replace(settings, trust_microns=True)],
        )


def credible_microns(settings: TilesConfig, scale: SlideScale, path: Path) -> float | None:
    """Return the slide's microns per pixel, or None if it states none or `zoom_to` would refuse them."""
    if not scale.microns:
        return None
    try:
        zoom_to(replace(settings, microns=scale.microns, magnification=None), scale, path)
    except UserError:
        return None
    return scale.microns


def _zoom_by_microns(wanted: float, scale: SlideScale, path: Path) -> float:
    dpi = _printers_dpi(scale)
    if scale.magnification and (dpi or not scale.microns):
        raise UserError(
            f"{path} states {scale.magnification:g}×, but not the size of its pixels. To go by that, set "
            f"data.tiles.magnification={_MICRONS_AT_1X / wanted:g} data.tiles.microns=null"
        )
    if dpi:
        raise UserError(f"{path} does not state its scale, only a printer's {dpi} dpi; {_REMEDY}")
    if not scale.microns:
        raise UserError(f"{path} does not state its scale; {_REMEDY}")
    if scale.microns_down and _ratio(scale.microns, scale.microns_down) > _NEARLY_SQUARE:
        raise UserError(f"{path} states pixels of {scale.microns:g} by {scale.microns_down:g} µm; {_REMEDY}")
    zoom = wanted / scale.microns
    is_usual = _USUAL_MICRONS[0] <= scale.microns <= _USUAL_MICRONS[1]
    if not is_usual and not _NEAR_ZOOMS[0] <= zoom <= _NEAR_ZOOMS[1]:
        raise UserError(f"{path} states {scale.microns:g} µm a pixel, which is no slide's scale; {_REMEDY}")
    is_nearly_whole = abs(zoom - round(zoom)) < 0.03 * zoom  # so 0.2527 µm counts as 0.25
    return round(zoom) if is_nearly_whole else zoom


def _printers_dpi(scale: SlideScale) -> int | None:
    """Return the print resolution that the stated scale equals, if any. Programs write such a default into any TIFF."""
    for dpi in _PRINTERS_DPI:
        if math.isclose(scale.microns * dpi, _MICRONS_PER_INCH, rel_tol=1e-3):
            return dpi
    return None


def _ratio(first: float, second: float) -> float:
    return max(first / second, second / first)

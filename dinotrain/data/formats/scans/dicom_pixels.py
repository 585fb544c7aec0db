"""Turns a DICOM frame's stored values into what a viewer shows. Section numbers refer to part 3 of the standard."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dinotrain.data.decode.pixels import LUMA
from dinotrain.data.formats.scans.dicom_files import Header
from dinotrain.data.formats.scans.display import apply_window, square_shape

_ANGIOGRAPHY_CLASSES = ("1.2.840.10008.5.1.4.1.1.12.1", "1.2.840.10008.5.1.4.1.1.12.2", "1.2.840.10008.5.1.4.1.1.12.3")
_SPACINGS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
_PADDINGS = {  # the element with the padding value, and the element with the other end of its range
    "PixelPaddingValue": "PixelPaddingRangeLimit",
    "FloatPixelPaddingValue": "FloatPixelPaddingRangeLimit",
    "DoubleFloatPixelPaddingValue": "DoubleFloatPixelPaddingRangeLimit",
}


class FrameDisplay:
    """The display pipeline of one frame: rescale, window or lookup table, and inversion.

    If `window` is given, it replaces the file's window.
    """

    def __init__(self, header: Header, number: int, window: Sequence[float] | None) -> None:
        self._header = header
        self._frame = number
        self._window = window
        self._photometric = header.get("PhotometricInterpretation")
        self._modality = header.of_frame(number, "PixelValueTransformationSequence")
        self._voi = header.of_frame(number, "FrameVOILUTSequence")

    def stored_shape(self) -> tuple[int, int]:
        return self._header.get("Rows"), self._header.get("Columns")

    def display_shape(self) -> tuple[int, int]:
        measures = self._header.of_frame(self._frame, "PixelMeasuresSequence")
        for keyword in _SPACINGS:
            spacing = _numbers(measures, keyword)
            if len(spacing) == 2:
                return square_shape(self.stored_shape(), spacing)
        return self.stored_shape()

    def is_deep_ybr(self) -> bool:
        """Return whether the frame is YBR of over 8 bits, which pydicom does not convert to RGB."""
        return self._photometric in ("YBR_FULL", "YBR_FULL_422") and self._header.get("BitsAllocated") > 8

    def render(self, stored: np.ndarray) -> np.ndarray:
        """Return grey as float32 from 0 to 1. Colour is the same, or integers that use their type's whole range."""
        if self._photometric == "PALETTE COLOR":
            first = self._header.get("RedPaletteColorLookupTableDescriptor")[1]
            return _look_up(stored, self._palette(), first)
        if stored.ndim == 3:
            return self._colour(stored)
        padding = self._padding()
        if padding is None:
            return self._grey(stored).astype(np.float32)
        is_padding = (stored >= padding[0]) & (stored <= padding[1])
        if self._uses_value_range():  # padding must not widen that range, so it gets a value from the image
            stored = np.where(is_padding, stored.flat[is_padding.argmin()], stored)
        grey = self._grey(stored).astype(np.float32)
        grey[is_padding] = 0
        return grey

    def corrections(self) -> Iterator[str]:
        """Say how earlier releases showed such a frame wrongly."""
        if self.display_shape() != self.stored_shape():
            yield "its DICOM pixels were taken for square"
        if self._photometric == "PALETTE COLOR":
            if not self._has_plain_palette():
                yield "its DICOM palettes gave wrong colours"
        elif self._photometric in ("MONOCHROME1", "MONOCHROME2"):
            yield from self._grey_corrections()
        else:
            bits = self._header.get("BitsStored"), self._header.get("BitsAllocated")
            if self.is_deep_ybr() or bits not in ((8, 8), (16, 16)):
                yield "the bit depth of its DICOM colour was ignored"

    def _grey_corrections(self) -> Iterator[str]:
        window = self._chosen_window()
        padding = self._padding()
        if padding and (self._uses_value_range() or self._grey(np.array(padding)).any()):
            yield "its DICOM padding was taken for image"
        has_both = self._modality.has("RescaleSlope") and self._modality.has("RescaleIntercept")
        if not has_both and self._rescale() != (1, 0):
            yield "its DICOM rescale was ignored for lack of a slope or an intercept"
        if window and self._window_function(window[1]) != self._stated_function():
            yield "its DICOM windows no wider than 1 became thresholds"
        if self._is_table_for_measuring():
            yield "its angiograms were shown through their modality lookup table"
        if not window and self._has_unusual_voi_table():
            yield "its DICOM lookup tables were misapplied"
        if self._photometric == "MONOCHROME2" and self._is_inverse():
            yield "its DICOM presentation shape INVERSE was ignored"

    def _has_unusual_voi_table(self) -> bool:
        tables = self._voi.get("VOILUTSequence")
        if not tables:
            return False
        return self._voi is not self._header or not self._is_plain_table(tables[0])

    def _grey(self, stored: np.ndarray) -> np.ndarray:
        values = self._in_modality_units(stored)
        if window := self._chosen_window():
            grey = apply_window(values, window, self._window_function(window[1]))
        elif tables := self._voi.get("VOILUTSequence"):
            entries = self._entries(tables[0].LUTData, tables[0].LUTDescriptor)
            white = max(2 ** tables[0].LUTDescriptor[2] - 1, int(entries.max()))
            grey = _look_up(values.round(), entries, self._first_mapped(tables[0])) / white
        else:
            grey = apply_window(values, None)
        return 1 - grey if self._is_inverse() else grey

    def _uses_value_range(self) -> bool:
        """Without a window or a lookup table, the frame's lowest and highest values become black and white."""
        return not self._chosen_window() and not self._voi.get("VOILUTSequence")

    def _is_inverse(self) -> bool:
        return self._photometric == "MONOCHROME1" or self._header.get("PresentationLUTShape") == "INVERSE"

    def _in_modality_units(self, stored: np.ndarray) -> np.ndarray:
        if self._is_table_for_measuring():
            return stored
        if tables := self._modality.get("ModalityLUTSequence"):
            descriptor = tables[0].LUTDescriptor
            return _look_up(stored, self._entries(tables[0].LUTData, descriptor), descriptor[1])
        slope, intercept = self._rescale()
        if (slope, intercept) == (1, 0):
            return stored
        return stored.astype(np.float64) * slope + intercept

    def _rescale(self) -> tuple[float, float]:
        """Return the slope and the intercept."""
        return float(self._modality.get("RescaleSlope") or 1), float(self._modality.get("RescaleIntercept") or 0)

    def _is_table_for_measuring(self) -> bool:
        """In angiography and fluoroscopy, the modality table gives X-ray intensities and is not for display."""
        if not self._modality.get("ModalityLUTSequence"):
            return False
        return self._header.get("SOPClassUID") in _ANGIOGRAPHY_CLASSES

    def _chosen_window(self) -> Sequence[float] | None:
        if self._window:
            return self._window
        centres = _numbers(self._voi, "WindowCenter")
        widths = _numbers(self._voi, "WindowWidth")
        if centres and widths and widths[0] > 0:
            return centres[0], widths[0]
        return None

    def _stated_function(self) -> str:
        if self._window:
            return "LINEAR"
        return self._voi.text("VOILUTFunction") or "LINEAR"

    def _window_function(self, width: float) -> str:
        """Return the stated function, or LINEAR_EXACT where LINEAR would fail.

        LINEAR is meant for whole numbers and takes 1 off the width.
        It is therefore undefined for a width below 1, and a threshold for a width of 1.
        """
        stated = self._stated_function()
        if stated == "SIGMOID" or width > 1:
            return stated
        is_float = self._header.get("BitsStored") is None
        has_fractions = is_float or not self._rescale()[0].is_integer()
        return "LINEAR_EXACT" if width < 1 or has_fractions else stated

    def _padding(self) -> tuple[float, float] | None:
        """Return the lowest and highest stored value that marks padding, if the file states any (C.7.5.1.1.2)."""
        for keyword, limit in _PADDINGS.items():
            ends = _numbers(self._header, keyword)
            if not ends:
                continue
            ends += _numbers(self._header, limit)
            if keyword == "PixelPaddingValue" and self._header.get("PixelRepresentation") == 1:
                ends = [_as_signed(int(end)) for end in ends]
            elif keyword == "PixelPaddingValue":
                ends = [int(end) % 2**16 for end in ends]  # some writers mistake its VR
            return min(ends), max(ends)
        return None

    def _colour(self, stored: np.ndarray) -> np.ndarray:
        bits = min(self._header.get("BitsStored"), 8 * stored.itemsize)
        if self.is_deep_ybr():
            return _ybr_to_rgb(stored, bits)
        if bits in (8, 16) and bits == 8 * stored.itemsize:
            return stored
        return (stored / (2**bits - 1)).astype(np.float32)

    def _palette(self) -> np.ndarray:
        """Return the palette as [entries, 3]. Some files keep 8-bit entries in 16-bit words (C.7.6.3.1.5)."""
        colours = self._stored_palette()
        return colours.astype(np.uint8) if colours.max() <= 255 else colours

    def _stored_palette(self) -> np.ndarray:
        from pydicom.pixels import apply_color_lut

        descriptor = self._header.get("RedPaletteColorLookupTableDescriptor")
        tables = [self._header.get(f"{colour}PaletteColorLookupTableData") for colour in ("Red", "Green", "Blue")]
        if all(tables):
            return np.stack([self._entries(table, descriptor) for table in tables], axis=1)
        inputs = descriptor[1] + np.arange(descriptor[0] or 2**16)
        return apply_color_lut(inputs, self._header.dataset)[:, :3]  # it is stored in segments

    def _has_plain_palette(self) -> bool:
        """Return whether earlier releases read this palette correctly."""
        colours = self._stored_palette()
        if self._header.get("AlphaPaletteColorLookupTableData"):
            return False
        if colours.dtype == np.uint8:
            return len(colours) <= 256
        return colours.max() > 255 and self._header.dataset.original_encoding[1]

    def _is_plain_table(self, table: Any) -> bool:
        """Return whether earlier releases applied this VOI table correctly."""
        count, first, bits = table.LUTDescriptor
        entries = self._entries(table.LUTData, table.LUTDescriptor)
        is_long_for_8_bits = bits == 8 and (not 0 < count <= 256 or entries.itemsize == 1)
        return first == self._first_mapped(table) and entries.max() < 2**bits and not is_long_for_8_bits

    def _first_mapped(self, table: Any) -> int:
        """Return the first input value that a VOI table maps.

        The value is signed if the input can be negative, which implicit VR does not record (C.11.2.1.1).
        """
        first = table.LUTDescriptor[1]
        return _as_signed(first) if self._rescale()[1] < 0 else first

    def _entries(self, data: Any, descriptor: Sequence[int]) -> np.ndarray:
        """Return a lookup table's entries. pydicom's lookups wrap around in an 8-bit table with over 256 entries."""
        count = descriptor[0] or 2**16
        if not isinstance(data, bytes):
            return np.array(data, np.uint16, ndmin=1)
        if len(data) < 2 * count:
            return np.frombuffer(data, np.uint8, count)
        is_little_endian = self._header.dataset.original_encoding[1]
        return np.frombuffer(data, "<u2" if is_little_endian else ">u2", count).astype(np.uint16)


def _numbers(header: Header, keyword: str) -> list[float]:
    """Return an element's values as numbers, without the empty ones."""
    value = header.get(keyword)
    if value is None:
        return []
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return [float(item) for item in values if item not in (None, "")]


def _as_signed(word: int) -> int:
    return word - 2**16 if word >= 2**15 else word


def _look_up(values: np.ndarray, entries: np.ndarray, first: int) -> np.ndarray:
    """Apply a table whose first entry is for the value `first`. Values outside the table get its nearer end."""
    return entries.take(values.astype(np.int64) - first, axis=0, mode="clip")


def _ybr_to_rgb(stored: np.ndarray, bits: int) -> np.ndarray:
    """Convert by the formula of C.7.6.3.1.2, for any bit depth."""
    luma, blue_difference, red_difference = np.moveaxis(stored.astype(np.float64), 2, 0)
    of_red, of_green, of_blue = LUMA
    red = luma + 2 * (1 - of_red) * (red_difference - 2 ** (bits - 1))
    blue = luma + 2 * (1 - of_blue) * (blue_difference - 2 ** (bits - 1))
    green = (luma - of_red * red - of_blue * blue) / of_green
    rgb = np.stack([red, green, blue], axis=2) / (2**bits - 1)
    return rgb.clip(0, 1).astype(np.float32)

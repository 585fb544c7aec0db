"""The parts of a self-contained HTML page. Whatever is passed as text stays text."""

import base64
import io
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image

from dinotrain.report.curves import Thinned
from dinotrain.utils.files import naming

COLOURS = ("#1f6fb2", "#d9730d", "#2a9d5c", "#c0392b", "#8050b0", "#8a6d3b", "#d05fa0", "#607080")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 340, 190, 52, 22
_LARGEST_SIDE = 2240  # twice the page's width
_HEAD = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff }
body { max-width: 1120px; margin: 2em auto; padding: 0 1em }
h2 { border-bottom: 1px solid #d8dde3; margin-top: 1.6em }
figure { display: inline-block; margin: 0 14px 14px 0; max-width: 100%; vertical-align: top }
figcaption, td, th { overflow-wrap: anywhere }
figcaption { font-weight: 600 }
figure small { display: block; max-width: 340px; overflow-wrap: anywhere }
img { max-width: 100% }
svg text { font-size: 11px; fill: #55606e }
table { border-collapse: collapse }
td, th { padding: 3px 16px 3px 0; text-align: left; vertical-align: top; border-bottom: 1px solid #eceff2 }
"""


Points = Sequence[tuple[float, float]] | np.ndarray


class Html(str):
    """Markup that needs no more escaping."""


def text(content: object) -> Html:
    if isinstance(content, Html):
        return content
    return Html(escape(os.fsencode(str(content)).decode(errors="backslashreplace")))  # a file's name need not be text


def tag(name: str, *children: object) -> Html:
    return Html(f"<{name}>{''.join(map(text, children))}</{name}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", cell) for cell in header)), *body)


def _ink(number: int) -> str:
    return COLOURS[number] if number < len(COLOURS) else f"hsl({number * 137.5 % 360:g},60%,40%)"


def swatch(number: int, name: str) -> Html:
    return Html(f'<span style="color:{_ink(number)}">■</span> {text(name)}')


def picture(caption: object, image: Image.Image) -> Html:
    (shown := image.convert("RGB")).thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    shown.save(file := io.BytesIO(), "WEBP", quality=85)
    source = f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
    return tag("figure", tag("figcaption", caption), Html(f'<img alt="" src="{source}">'))


def chart(
    title: str, lines: Mapping[int, Points], marks: Iterable[tuple[int, float]] = (), names: Sequence[str] = ()
) -> Html:
    """`lines` are (x, y) points by colour, and `marks` (colour, x) are dashed verticals. `names` make a legend."""
    drawn = {colour: kept for colour, points in lines.items() if len(kept := _thinned(points))}
    if not drawn:
        return Html("")
    every = np.concatenate(list(drawn.values()))
    low, high = np.array([min(0, every[:, 0].min()), every[:, 1].min()]), every.max(0)
    pad = np.where(high > low, 0, np.where(high == 0, 1, np.abs(high) * 0.05))
    low, high = low - pad, high + pad

    def place(points: np.ndarray) -> np.ndarray:
        return [_LEFT, _HEIGHT - _BOTTOM] + (points - low) / (high - low) * [_WIDTH - _LEFT - 20, _BOTTOM + 8 - _HEIGHT]

    parts = []
    for value in _ticks(low[1], high[1]):
        y = place(np.array([0, value]))[1]
        parts.append(f'<path d="M{_LEFT} {y:.1f}H{_WIDTH - 20}" stroke="#e6e9ed"/>')
        parts.append(f'<text x="{_LEFT - 5}" y="{y + 4:.1f}" text-anchor="end">{value:.4g}</text>')
    for value in _ticks(low[0], high[0]):
        x = place(np.array([value, 0]))[0]
        parts.append(f'<text x="{x:.1f}" y="{_HEIGHT - 5}" text-anchor="middle">{value:,.10g}</text>')
    for colour, value in marks:
        x, ink = place(np.array([value, 0]))[0], _ink(colour)
        parts.append(f'<path d="M{x:.1f} 8V{_HEIGHT - _BOTTOM}" stroke="{ink}" stroke-dasharray="2 4"/>')
    for colour, points in drawn.items():
        ink, placed = _ink(colour), place(points)
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{ink}" stroke-width="1.6"/>')
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{ink}"/>' for x, y in placed if len(placed) <= 12]
    legend = [Html(f"{swatch(colour, names[colour])} ") for colour in drawn if names]
    drawing = Html(f'<svg width="{_WIDTH}" height="{_HEIGHT}">{"".join(parts)}</svg>')
    return tag("figure", tag("figcaption", title), drawing, *[tag("small", *legend)] * bool(legend))


def _thinned(points: Points) -> np.ndarray:
    curve = Thinned()
    curve.extend(*np.array(points, dtype=float).reshape(-1, 2).T)
    return curve.points()


def _ticks(low: float, high: float) -> np.ndarray:
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 5)
    return np.arange(math.ceil(low / gap), math.floor(high / gap) + 1) * gap


def write_page(path: Path, title: str, *body: object) -> None:
    head = tag("head", Html(_HEAD), tag("title", title), tag("style", Html(_STYLE)))
    page = tag("html", head, tag("body", tag("h1", title), *body))
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming(path):  # in place, because the file may be a link or be mounted into a container
        path.write_text(f"<!doctype html>\n{page}\n", "utf-8")


def is_own_page(start: bytes) -> bool:
    return start.startswith(f"<!doctype html>\n<html><head>{_HEAD}".encode())

"""The parts of a self-contained HTML page. Any content that is not `Html` is escaped, so users' text stays text."""

import base64
import colorsys
import io
import os
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from PIL import Image

from dinotrain.utils.files import naming

_COLOURS = ("#1f6fb2", "#d9730d", "#2a9d5c", "#c0392b", "#8050b0", "#8a6d3b", "#d05fa0", "#607080")
_GOLDEN_ANGLE = 137.5  # Hues that are this many degrees apart stay distinct for many series.
_MAX_PICTURE_SIDE = 2240  # twice the page's width
_HEAD = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff }
body { max-width: 1120px; margin: 2em auto; padding: 0 1em }
h2 { border-bottom: 1px solid #d8dde3; margin-top: 1.6em }
figure { display: inline-block; margin: 0 14px 14px 0; max-width: 100%; vertical-align: top }
figcaption, td { overflow-wrap: anywhere }
figcaption { font-weight: 600 }
figure small { display: block; max-width: 340px; overflow-wrap: anywhere }
aside { display: inline-block; margin: 0 14px 14px 0; vertical-align: top }
aside figure { margin: 0 4px 0 0 }
aside p { width: 0; min-width: 100%; margin: 0; overflow-wrap: anywhere }
img { max-width: 100% }
table { border-collapse: collapse }
td, th { padding: 3px 16px 3px 0; text-align: left; vertical-align: top; border-bottom: 1px solid #eceff2 }
"""


class Html(str):
    """Markup that needs no more escaping."""


def to_html(content: object) -> Html:
    if isinstance(content, Html):
        return content
    text = os.fsencode(str(content)).decode(errors="backslashreplace")  # A file's name need not be valid text.
    return Html(escape(text))


def tag(name: str, *children: object) -> Html:
    content = "".join(to_html(child) for child in children)
    return Html(f"<{name}>{content}</{name}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    body = [_table_row("td", row) for row in rows]
    if not header:
        return tag("table", *body)
    return tag("table", _table_row("th", header), *body)


def _table_row(cell_tag: str, cells: Sequence[object]) -> Html:
    return tag("tr", *(tag(cell_tag, cell) for cell in cells))


def series_colour(number: int) -> str:
    """Returns the colour of a run or a line, as `#rrggbb`."""
    if number < len(_COLOURS):
        return _COLOURS[number]
    hue = number * _GOLDEN_ANGLE % 360 / 360
    rgb = colorsys.hls_to_rgb(hue, 0.4, 0.6)
    return "#" + bytes(round(255 * channel) for channel in rgb).hex()


def swatch(number: int, name: str) -> Html:
    """Returns `name` after a square in the colour of the series `number`."""
    return Html(f'<span style="color:{series_colour(number)}">■</span> {to_html(name)}')


def picture(caption: object, image: Image.Image) -> Html:
    image = image.convert("RGB")  # This makes a copy, which `thumbnail` may change.
    image.thumbnail((_MAX_PICTURE_SIDE, _MAX_PICTURE_SIDE))
    file = io.BytesIO()
    image.save(file, "WEBP", quality=85)
    encoded = base64.b64encode(file.getvalue()).decode()
    return tag("figure", tag("figcaption", caption), Html(f'<img alt="" src="data:image/webp;base64,{encoded}">'))


def write_page(path: Path, title: str, *body: object) -> None:
    head = tag("head", Html(_HEAD), tag("title", title), tag("style", Html(_STYLE)))
    page = tag("html", head, tag("body", tag("h1", title), *body))
    path.parent.mkdir(parents=True, exist_ok=True)
    # The file is written in place, because it may be a link or be mounted into a container.
    with naming(path):
        path.write_text(f"<!doctype html>\n{page}\n", "utf-8")


def is_dinotrain_page(start: bytes) -> bool:
    """Whether a file that begins with these bytes came from `write_page`."""
    return start.startswith(f"<!doctype html>\n<html><head>{_HEAD}".encode())

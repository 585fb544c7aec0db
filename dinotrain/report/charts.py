"""Line charts for a page, which matplotlib draws as inline SVG.

Titles and legends are HTML beside the drawing. Users' text never reaches matplotlib, which would read `$` as maths.
"""

import io
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from dinotrain.errors import UserError
from dinotrain.report.curves import ThinnedCurve
from dinotrain.report.page import Html, series_colour, swatch, tag

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Points = Sequence[tuple[float, float]] | np.ndarray

_SIZE_INCHES = (340 / 96, 190 / 96)  # A browser shows 96 px to the inch.
_AXES_BOX = (0.17, 0.12, 0.76, 0.84)  # left, bottom, width and height, as shares of the figure
_MAX_MARKED_POINTS = 12  # A line with no more points than this shows each as a dot.
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def chart(
    title: str,
    lines: Mapping[int, Points],
    marks: Iterable[tuple[int, float]] = (),
    names: Sequence[str] = (),
    metric: str = "",
) -> Html:
    """Returns a figure, or empty markup if no line has a finite point.

    `lines` holds the (x, y) points of each series by its number, which also selects its colour and its entry in
    `names`, the legend. Each of `marks` is a series' number and the x of a dashed vertical line. `metric` is the
    name that the logs use, which is shown in small type below the title.
    """
    curves = {}
    for number, points in lines.items():
        curve = ThinnedCurve()
        x, y = np.array(points, dtype=float).reshape(-1, 2).T
        curve.extend(x, y)
        if len(curve.points()):
            curves[number] = curve.points()
    if not curves:
        return Html("")

    parts = [tag("figcaption", title)]
    if metric:
        parts.append(tag("small", tag("code", metric)))
    parts.append(_draw_svg(curves, marks))
    if names:
        legend = [Html(f"{swatch(number, names[number])} ") for number in curves]
        parts.append(tag("small", *legend))
    return tag("figure", *parts)


def _draw_svg(curves: Mapping[int, np.ndarray], marks: Iterable[tuple[int, float]]) -> Html:
    matplotlib = _import_matplotlib()
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # A user's matplotlibrc must not change the page, or ask for LaTeX.
        matplotlib.rcParams["svg.fonttype"] = "none"  # Labels stay text, instead of becoming outlines.
        matplotlib.rcParams["svg.hashsalt"] = "dinotrain"  # The same curves give the same bytes.
        matplotlib.rcParams["path.simplify"] = False  # The curves are thinned already.
        axes = _empty_axes()
        for number, points in curves.items():
            marker = "o" if len(points) <= _MAX_MARKED_POINTS else ""
            axes.plot(*points.T, color=series_colour(number), linewidth=1.2, marker=marker, markersize=3)
        axes.update_datalim([(0, 0)], updatey=False)  # The x axis includes 0.
        for number, x in marks:
            axes.axvline(x, color=series_colour(number), linewidth=0.75, dashes=(2, 4))
        file = io.StringIO()
        axes.figure.canvas.print_svg(file, metadata=_NO_METADATA)  # type: ignore[attr-defined]
    document = file.getvalue()
    return Html(document[document.index("<svg") :].rstrip())  # Inline SVG has no XML declaration.


def _import_matplotlib() -> ModuleType:
    """The import takes half a second, so only a page with a chart pays for it.

    Jupyter sets MPLBACKEND for its child processes, and the import fails if that backend is not installed here. The
    charts need no backend. A valid one is applied afterwards, because the caller's process may use pyplot later.
    """
    backend = None if "matplotlib" in sys.modules else os.environ.pop("MPLBACKEND", None)
    try:
        import matplotlib
    except ImportError as error:
        raise UserError(f"charts need matplotlib ({error}); run `pip install matplotlib`") from error
    finally:
        if backend is not None:
            os.environ["MPLBACKEND"] = backend
    if backend:
        with suppress(ValueError):
            matplotlib.rcParams["backend"] = backend
    return matplotlib


def _empty_axes() -> "Axes":
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    figure = Figure(figsize=_SIZE_INCHES, frameon=False)
    FigureCanvasSVG(figure)
    axes = figure.add_axes(_AXES_BOX, frameon=False)
    axes.locator_params(nbins=4, steps=[1, 2, 5, 10])
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)  # x counts steps, seeds or clusters
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_major_formatter("{x:.4g}")
    axes.tick_params(bottom=False, left=False, pad=0, labelsize=8, labelcolor="#55606e")
    axes.grid(axis="y", color="#e6e9ed")
    return axes

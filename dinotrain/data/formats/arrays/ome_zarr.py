"""Finds the images of an OME-Zarr store, by version 0.1 to 0.5 of its specification."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from dinotrain.errors import UnreadableImage

# Bio-Formats' names for the photographs that come with a slide. The label may show a patient's name.
_NO_SPECIMEN = re.compile(r"\b(label|macro|mask|overview|thumbnail)( image)?$", re.IGNORECASE)
_NAMES_BY_TYPE = {"channel": "c", "time": "t"}


class Pyramid(NamedTuple):
    levels: list[str]  # the paths of its arrays, from the finest
    axes: list[str]
    well: str = ""


def pyramids(root: Any, path: Path) -> list[Pyramid]:
    """Of an image, a well, a plate or what bioformats2raw wrote, without their `labels`. Any other store has none."""
    about = _about(root)
    if "plate" in about:
        return [one for well in about["plate"]["wells"] for one in _fields(root, well["path"])]
    if "well" in about:
        return list(_fields(root, ""))
    if "bioformats2raw.layout" in about:
        return list(_series(root, path))
    return [pyramid_of(root, "")] if about.get("multiscales") else []


def pyramid_of(root: Any, group: str, well: str = "") -> Pyramid:
    """It has no levels if that group is no image."""
    for about in _about(_member(root, group)).get("multiscales", [])[:1]:
        levels = [_joined(group, level["path"]) for level in about["datasets"]]
        return Pyramid(levels, [_axis_name(axis) for axis in about.get("axes", "tczyx")], well)
    return Pyramid([], [], well)


def is_label_image(root: Any) -> bool:
    return "image-label" in _about(root)


def _fields(root: Any, well: str) -> Iterator[Pyramid]:
    for field in _about(_member(root, well))["well"]["images"]:
        yield _image(root, _joined(well, field["path"]), well.replace("/", ""))


def _series(root: Any, path: Path) -> Iterator[Pyramid]:
    listed = _about(root["OME"]).get("series") if "OME" in root else None
    numbered = itertools.takewhile(root.__contains__, map(str, itertools.count()))
    description = path / "OME" / "METADATA.ome.xml"
    names = []
    if description.exists():
        names = [image.get("Name", "") for image in ElementTree.parse(description).iterfind("{*}Image")]
    for number, group in enumerate(listed or numbered):
        pyramid = _image(root, group)
        name = names[number] if number < len(names) else _about(root[group])["multiscales"][0].get("name")
        if number == 0 or not _NO_SPECIMEN.search(name or ""):
            yield pyramid


def _image(root: Any, group: str, well: str = "") -> Pyramid:
    pyramid = pyramid_of(root, group, well)
    if not pyramid.levels:
        raise UnreadableImage(f"its image {group} has no `multiscales`; was it copied in part?")
    return pyramid


def _member(root: Any, name: str) -> Any:
    try:
        return root[name] if name else root
    except KeyError as error:
        raise UnreadableImage(f"it lists {name}, which is missing; was it copied in part?") from error


def _about(node: Any) -> Any:
    return node.attrs.get("ome", node.attrs)


def _axis_name(axis: str | dict[str, str]) -> str:
    if isinstance(axis, str):
        return axis.lower()
    return _NAMES_BY_TYPE.get(axis.get("type", ""), axis["name"].lower())


def _joined(group: str, name: str) -> str:
    return f"{group}/{name}" if group else name

"""Finds the images of an OME-Zarr store, by version 0.1 to 0.5 of its specification."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from dinotrain.errors import UnreadableImage

# Bio-Formats' names for the photographs that come with a slide. The label may show a patient's name.
_NOT_THE_SPECIMEN = re.compile(r"\b(label|macro|mask|overview|thumbnail)( image)?$", re.IGNORECASE)
_NAMES_BY_TYPE = {"channel": "c", "time": "t"}


class Pyramid(NamedTuple):
    """One image of a store, at several resolutions."""

    levels: list[str]  # the paths of its arrays, from the finest
    axes: list[str]
    well: str = ""


def pyramids(root: Any, path: Path) -> list[Pyramid]:
    """Return the images of a single-image store, a well, a plate or bioformats2raw's output, without label images.

    A store that is not OME-Zarr has none.
    """
    attributes = _ome_attributes(root)
    if "plate" in attributes:
        fields: list[Pyramid] = []
        for well in attributes["plate"]["wells"]:
            fields += _fields(root, well["path"])
        return fields
    if "well" in attributes:
        return list(_fields(root, ""))
    if "bioformats2raw.layout" in attributes:
        return list(_series(root, path))
    return [pyramid_of(root, "")] if attributes.get("multiscales") else []


def pyramid_of(root: Any, group: str, well: str = "") -> Pyramid:
    """Return a group's image. The result has no levels if the group is not an image."""
    multiscales = _ome_attributes(_member(root, group)).get("multiscales")
    if not multiscales:
        return Pyramid([], [], well)
    levels = [_join_path(group, level["path"]) for level in multiscales[0]["datasets"]]
    axes = [_axis_name(axis) for axis in multiscales[0].get("axes", "tczyx")]
    return Pyramid(levels, axes, well)


def is_label_image(root: Any) -> bool:
    return "image-label" in _ome_attributes(root)


def _fields(root: Any, well: str) -> Iterator[Pyramid]:
    """Yield the fields of view of a well."""
    for field in _ome_attributes(_member(root, well))["well"]["images"]:
        yield _required_pyramid(root, _join_path(well, field["path"]), well.replace("/", ""))


def _series(root: Any, path: Path) -> Iterator[Pyramid]:
    """Yield the images that bioformats2raw wrote, without the photographs of a slide's label and overview."""
    groups = _ome_attributes(root["OME"]).get("series") if "OME" in root else None
    if not groups:  # then they are named 0, 1, 2 and so on
        groups = []
        while str(len(groups)) in root:
            groups.append(str(len(groups)))
    description = path / "OME" / "METADATA.ome.xml"
    names = []
    if description.exists():
        names = [image.get("Name", "") for image in ElementTree.parse(description).iterfind("{*}Image")]
    for number, group in enumerate(groups):
        pyramid = _required_pyramid(root, group)
        name = names[number] if number < len(names) else _ome_attributes(root[group])["multiscales"][0].get("name")
        if number == 0 or not _NOT_THE_SPECIMEN.search(name or ""):
            yield pyramid


def _required_pyramid(root: Any, group: str, well: str = "") -> Pyramid:
    pyramid = pyramid_of(root, group, well)
    if not pyramid.levels:
        raise UnreadableImage(f"its image {group} has no `multiscales`; was it copied in part?")
    return pyramid


def _member(root: Any, name: str) -> Any:
    try:
        return root[name] if name else root
    except KeyError as error:
        raise UnreadableImage(f"it lists {name}, which is missing; was it copied in part?") from error


def _ome_attributes(node: Any) -> Any:
    return node.attrs.get("ome", node.attrs)


def _axis_name(axis: str | dict[str, str]) -> str:
    if isinstance(axis, str):
        return axis.lower()
    return _NAMES_BY_TYPE.get(axis.get("type", ""), axis["name"].lower())


def _join_path(group: str, name: str) -> str:
    return f"{group}/{name}" if group else name

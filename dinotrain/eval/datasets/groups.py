"""What ties images together, even across sources: being copies, or being of one file, pack's group or patient.

A tie is a code for each image. Images with the same code belong together, and UNLABELLED ties nothing.
"""

import os
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.formats.containers import Containers
from dinotrain.data.sources.base import UNLABELLED, Source, file_of
from dinotrain.data.sources.copies import copy_codes, equal_codes, file_codes
from dinotrain.data.sources.mixture import parts_of
from dinotrain.data.sources.origins import Origin, origins_of
from dinotrain.data.sources.pack_groups import is_named_by_file
from dinotrain.data.sources.shards import ShardSource
from dinotrain.data.sources.stated_patients import stated_patients


def find_ties(sets: Sequence[tuple[Source, np.ndarray]], settings: SourceConfig) -> dict[str, np.ndarray]:
    """Of the sets' images one after another, by what tied images have in common. A set is a source and its indices."""
    origins: list[Origin] = []
    count = 0
    for source, indices in sets:
        origins += origins_of(source, indices, count)
        count += len(indices)
    ties = {"image": copy_codes(origins, settings.max_pixels)}
    of_files = [origin for origin in origins if _is_grouped_by_file(origin.source, settings)]
    if of_files:
        ties["file"] = file_codes(of_files, count)
    marks: list[Hashable | None] = [None] * count
    for origin in origins:
        for place, mark in _packed_groups(origin, settings):
            marks[place] = mark
    ties["group"] = equal_codes(marks)
    if not settings.group and (patients := stated_patients(origins, count)):
        ties["patient"] = patients.codes
    return ties


def named_groups(source: Source, indices: np.ndarray) -> list[str | None]:
    """Each image's group, by a name that means the same in any source. `find_ties` compares the groups of packs."""
    names: list[str | None] = [None] * len(indices)
    start = 0
    for part in parts_of(source):
        places = np.flatnonzero((indices >= start) & (indices < start + len(part.source)))
        own = indices[places] - start
        start += len(part.source)
        is_packed = part.source.group_column == "group" and any(map(_is_grouped_pack, origins_of(part.source, own)))
        groups = None if is_packed and not part.source.selected_groups else part.source.groups()
        if not groups:
            continue
        by_code: dict[int, str | None] = {UNLABELLED: None}
        for place, index, code in zip(places.tolist(), own.tolist(), groups.codes[own].tolist(), strict=True):
            if code not in by_code:
                by_code[code] = _full_name(groups.values[code], part.source, index)
            names[place] = by_code[code]
    return names


def _full_name(group: str, source: Source, index: int) -> str:
    """Files in two folders may share a name by chance, and patients do not."""
    if not is_named_by_file(group, source.key(index)):
        return group
    _, mark, part_of_file = group.strip("()").partition("#")
    return os.path.realpath(file_of(source.locate(index))) + mark + part_of_file


def join(ties: Sequence[np.ndarray], count: int) -> np.ndarray:
    """One tie from several: each image gets the position of the first that any chain of ties leads to."""
    joined = np.arange(count)
    while True:
        before = joined
        for codes in ties:
            least = np.full(codes.max(initial=0) + 2, count)
            np.minimum.at(least, codes, joined)
            joined = np.where(codes == UNLABELLED, joined, least[codes])
        if (joined == before).all():
            return joined


def _is_grouped_by_file(source: Source, settings: SourceConfig) -> bool:
    return isinstance(source, Containers) and (settings.group or source.group_column) == "file"


def _is_grouped_pack(origin: Origin) -> bool:
    return isinstance(origin.source, ShardSource) and origin.source.group_column is not None


def _packed_groups(origin: Origin, settings: SourceConfig) -> Iterator[tuple[int, str]]:
    """Places, with the groups that a pack states."""
    source, indices, places = origin
    if isinstance(source, ShardSource) and source.group_column and settings.group in (None, "group"):
        column = source.scoped_groups
        for place, code in zip(places.tolist(), column.codes[indices].tolist(), strict=True):
            if code != UNLABELLED:
                yield place, column.values[code]

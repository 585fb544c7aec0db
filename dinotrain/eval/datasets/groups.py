"""Finds the images that must stay on one side of a split: copies, and images of one file, patient or video.

A grouping is an array with a code for each image. Images with the same code belong together, and an image with the
code UNLABELLED belongs with no other.
"""

import os
import re
from collections.abc import Hashable, Sequence

import numpy as np

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.formats.containers import Containers
from dinotrain.data.identity.copies import copy_codes, equal_codes, file_codes
from dinotrain.data.metadata.columns import UNLABELLED, Column
from dinotrain.data.metadata.sample_patients import stated_patients
from dinotrain.data.shards.packs import is_named_by_file
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.data.sources.keys import file_of
from dinotrain.data.sources.mixture import parts_of
from dinotrain.data.sources.shards import ShardSource
from dinotrain.data.sources.unwrapping import SourcePart, origins_of

_NUMBERED_SUBJECT = re.compile(r"(?<![a-z])(?:patient|subject|sub|case|video)[-_ ]?\d+")  # case7/12.png
_NAME_BEFORE_SLICE = re.compile(r"(.*?[^\W_])[-_. ]*(?<![a-z])(?:slice|frame|plane)[-_ ]?\d")  # heart_slice12.png
_KEYS_SAMPLED = 64


def find_groupings(sets: Sequence[tuple[Source, np.ndarray]], settings: SourceConfig) -> dict[str, np.ndarray]:
    """Returns groupings of the sets' images, one set after another. A set is a source and indices in it.

    Each key says what the images of a group share: "image" (they are copies), "file", "group" or "patient".
    """
    origins: list[SourcePart] = []
    count = 0
    for source, indices in sets:
        origins += origins_of(source, indices, count)
        count += len(indices)

    groupings = {"image": copy_codes(origins, settings.max_pixels)}
    grouped_by_file = [origin for origin in origins if _is_grouped_by_file(origin.source, settings)]
    if grouped_by_file:
        groupings["file"] = file_codes(grouped_by_file, count)
    groupings["group"] = _grouping_from_packs(origins, count, settings)
    if not settings.group and (patients := stated_patients(origins, count)):
        groupings["patient"] = patients.codes
    return groupings


def merge_groupings(groupings: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Returns the connected components: each image gets the position of the first image that it is linked to."""
    merged = np.arange(count)
    while True:
        previous = merged
        for codes in groupings:
            first_of_group = np.full(codes.max(initial=0) + 2, count)  # The last entry is for UNLABELLED, which is -1.
            np.minimum.at(first_of_group, codes, merged)
            merged = np.where(codes == UNLABELLED, merged, first_of_group[codes])
        if (merged == previous).all():
            return merged


def group_names(source: Source, indices: np.ndarray) -> list[str | None]:
    """Returns each image's group, by a name that means the same in any source.

    The groups that packs store are left out, because `find_groupings` compares those.
    """
    names: list[str | None] = [None] * len(indices)
    start = 0
    for part in parts_of(source):
        positions = np.flatnonzero((indices >= start) & (indices < start + len(part.source)))
        part_indices = indices[positions] - start
        start += len(part.source)
        if _has_groups_from_packs(part.source, part_indices):
            continue
        groups = part.source.groups()
        if not groups:
            continue
        name_of_code: dict[int, str | None] = {UNLABELLED: None}
        codes = groups.codes[part_indices].tolist()
        for position, index, code in zip(positions.tolist(), part_indices.tolist(), codes, strict=True):
            if code not in name_of_code:
                name_of_code[code] = _unique_group_name(groups.values[code], part.source, index)
            names[position] = name_of_code[code]
    return names


def subject_in_path(key: str) -> str:
    """Returns the patient, volume or video that an image's path names, or an empty string."""
    if subject := _NUMBERED_SUBJECT.search(key.lower()):
        return subject[0]
    folder, _, name = key.rpartition("/")
    if volume := _NAME_BEFORE_SLICE.match(name.lower()):
        return f"{folder}/{volume[1]}"
    return ""


def grouping_from_paths(source: Source, indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Groups plain image files by the patient, volume or video that their paths name."""
    subjects = [""] * len(indices)
    for origin in origins_of(source, indices):
        if _paths_name_subjects(origin):
            for index, position in zip(origin.indices.tolist(), origin.places.tolist(), strict=True):
                subjects[position] = subject_in_path(origin.source.key(index))
    codes = Column.of(subjects).codes.copy()
    if labels.ndim > 1 or not any(subjects):
        return codes

    # A name that a whole class shares, as in `pizza_slice_3.jpg`, may be the name of the class. It makes no group.
    for label in np.unique(labels):
        in_class = labels == label
        if len(np.unique(codes[in_class])) == 1:
            codes[in_class] = UNLABELLED
    return codes


def _paths_name_subjects(origin: SourcePart) -> bool:
    """Checks a sample of the paths, which spares large sets of ordinary photographs a search of them all."""
    if not isinstance(origin.source, FileSource | ShardSource):
        return False
    sample = origin.indices[evenly_spaced(len(origin.indices), _KEYS_SAMPLED)].tolist()
    return any(subject_in_path(origin.source.key(index)) for index in sample)


def _unique_group_name(group: str, source: Source, index: int) -> str:
    """Replaces a file's name by its full path, because files in two folders may share a name by chance."""
    if not is_named_by_file(group, source.key(index)):
        return group
    _, separator, part_of_file = group.strip("()").partition("#")
    return os.path.realpath(file_of(source.locate(index))) + separator + part_of_file


def _is_grouped_by_file(source: Source, settings: SourceConfig) -> bool:
    return isinstance(source, Containers) and (settings.group or source.group_column) == "file"


def _has_groups_from_packs(source: Source, indices: np.ndarray) -> bool:
    if source.group_column != "group":
        return False
    holders = [origin.source for origin in origins_of(source, indices)]
    is_packed = any(isinstance(holder, ShardSource) and holder.group_column is not None for holder in holders)
    return is_packed and not source.selected_groups


def _grouping_from_packs(origins: Sequence[SourcePart], count: int, settings: SourceConfig) -> np.ndarray:
    """Groups images by the groups that their packs store."""
    names: list[Hashable | None] = [None] * count
    for source, indices, positions in origins:
        if isinstance(source, ShardSource) and source.group_column and settings.group in (None, "group"):
            column = source.scoped_groups
            for position, code in zip(positions.tolist(), column.codes[indices].tolist(), strict=True):
                if code != UNLABELLED:
                    names[position] = column.values[code]
    return equal_codes(names)

"""Writes a pack's `groups.json`, by which a holdout keeps each slide or patient on one side."""

from pathlib import Path

import numpy as np

from dinotrain.data.metadata.columns import UNLABELLED, Column
from dinotrain.data.metadata.patients import merge_groups
from dinotrain.data.metadata.sample_patients import stated_patients
from dinotrain.data.packing.pseudonyms import Pseudonyms
from dinotrain.data.shards.packs import GROUPS, GROUPS_FORMAT, is_named_by_file
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.keys import file_of
from dinotrain.data.sources.unwrapping import origins_of
from dinotrain.utils.files import write_manifest


def write_groups(source: Source, out: Path, pseudonyms: Pseudonyms) -> None:
    """Stores one entry for each file, and one for each key whose group differs from its file's."""
    column = groups_to_store(source)
    if not column:
        (out / GROUPS).unlink(missing_ok=True)
        return
    groups: dict[str, str] = {}
    for key, code in zip(map(pseudonyms.in_path, source.keys()), column.codes.tolist(), strict=True):
        group = "" if code == UNLABELLED else column.values[code]
        group_of_file = groups.setdefault(file_of(key), group)
        if group != group_of_file:
            groups[key] = group
    replacements = {name: pseudonyms.of(name) for name in patient_ids_among(groups)}
    groups = {key: replacements.get(group, group) for key, group in groups.items()}
    write_manifest(out / GROUPS, GROUPS_FORMAT, {"pseudonyms": True, "groups": groups}, indent=None)


def groups_to_store(source: Source) -> Column | None:
    """A pack gives no metadata, so the patients that a dataset or a shard's JSON names become groups too."""
    if source.group_column == "image":
        return None
    patients = stated_patients(origins_of(source, np.arange(len(source))), len(source))
    columns = [column for column in (source.groups(), patients) if column]
    return merge_groups(columns) if columns else None


def patient_ids_among(groups: dict[str, str]) -> set[str]:
    """The groups that need a pseudonym. A group that is named after its file reveals no more than the keys do."""
    return {group for key, group in groups.items() if group and not is_named_by_file(group, key)}

"""The groups that a table gave to a selection's pool. The selection keeps them as numbers, since it keeps no table."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.data.file_types import MissingData
from dinotrain.data.sources.base import Column, Source
from dinotrain.utils.files import replacing

GROUPS_FILE = "selected-groups.bin"
_CODE = np.dtype("<i4")


def write_selected_groups(folder: Path, pool: Source, chosen: np.ndarray) -> dict[str, Any] | None:
    """Returns what the manifest says of them."""
    groups = pool.groups()
    if not groups:
        return None
    codes = groups.codes.astype(_CODE)
    with replacing(folder / GROUPS_FILE) as file:
        file.write(codes[chosen].data)
    grouping = hashlib.sha256(pool.fingerprint.encode() + codes.tobytes()).hexdigest()[:12]
    return {"count": len(groups.values), "grouping": grouping}


def read_selected_groups(folder: Path, about: dict[str, Any], images: int) -> Column:
    """Two selections from one pool give a group the same name."""
    path = folder / GROUPS_FILE
    if not path.exists() or path.stat().st_size != images * _CODE.itemsize:
        raise MissingData(f"{path} is missing or cut short")
    return Column([f"{about['grouping']}-{code}" for code in range(about["count"])], np.fromfile(path, _CODE))

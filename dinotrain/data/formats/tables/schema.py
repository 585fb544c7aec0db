"""What the schema of a Parquet or Arrow file says: which columns hold images, and what its class numbers mean."""

import json
from typing import Any

from dinotrain.data.folders.companion_names import images_among
from dinotrain.data.metadata.columns import no_column
from dinotrain.errors import UserError

_OTHER_MEDIA = ("Audio", "Video", "Pdf", "Nifti")  # the datasets library stores them as it does images


def is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def file_columns(schema: Any) -> list[str]:
    """Those with a file in each cell, or a list of files."""
    return [field.name for field in schema if _holds_files(field.type)]


def image_column(schema: Any, name: str | None, where: str) -> str:
    """`name` is the user's choice."""
    files = file_columns(schema)
    if name:
        if name not in files:
            raise no_column(name, f"data.arrays.name: {where}", files, " of images")
        return name
    kinds = {column: feature.get("_type") for column, feature in _features(schema).items()}
    images = images_among([column for column in files if kinds.get(column) not in _OTHER_MEDIA])
    images = [column for column in images if kinds.get(column) == "Image"] or images
    images = [column for column in images if not is_list(schema.field(column).type)] or images
    if "image" in images:
        return "image"
    if len(images) == 1:
        return images[0]
    if images:
        remedy = f"choose one of {', '.join(images)} with data.arrays.name="
    elif files:
        remedy = f"to take {' or '.join(files)} for images all the same, give data.arrays.name="
    else:
        remedy = "give it as data.table="
    raise UserError(f"{where} has {len(images)} columns of images; {remedy}")


def class_names(schema: Any) -> dict[str, list[str]]:
    """Of each `ClassLabel` column."""
    features = _features(schema).items()
    return {column: feature["names"] for column, feature in features if isinstance(feature.get("names"), list)}


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    """The datasets library's description of each column's values, or of the items of its lists."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    features = {}
    for column, feature in about.items():
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(item, dict):
            features[column] = item
    return features


def _holds_files(kind: Any) -> bool:
    from pyarrow import types

    if is_list(kind) or types.is_dictionary(kind):
        kind = kind.value_type
    if types.is_struct(kind):  # pandas gives `bytes` the type null where all cells have only a path
        return {field.name for field in kind} == {"bytes", "path"} or any(
            field.name == "bytes" and _holds_files(field.type) for field in kind
        )
    return "binary" in str(kind)

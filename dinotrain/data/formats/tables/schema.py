"""Reads from the schema of a Parquet or Arrow file which columns hold images, and what its class numbers mean."""

import json
from typing import Any

from dinotrain.data.folders.companion_names import images_among
from dinotrain.data.metadata.columns import no_column
from dinotrain.errors import UserError

_OTHER_MEDIA = ("Audio", "Video", "Pdf", "Nifti")  # the datasets library stores them as it does images


def open_arrow(file: Any) -> Any:
    """Return a reader, which has a `schema`, for an Arrow file in either the random-access or the stream format."""
    import pyarrow as pa

    if file.read_at(6, 0) == b"ARROW1":
        return pa.ipc.open_file(file)
    return pa.ipc.open_stream(file)


def is_list(arrow_type: Any) -> bool:
    from pyarrow import types

    return types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type)


def file_columns(schema: Any) -> list[str]:
    """Return the columns whose cells hold a file or a list of files."""
    return [field.name for field in schema if _holds_files(field.type)]


def image_column(schema: Any, name: str | None, where: str) -> str:
    """Return the column to read images from. `name` is the user's choice, and `where` names the file in messages."""
    files = file_columns(schema)
    if name:
        if name not in files:
            raise no_column(name, f"data.arrays.name: {where}", files, " of images")
        return name
    images = _likeliest_image_columns(schema, files)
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


def _likeliest_image_columns(schema: Any, files: list[str]) -> list[str]:
    """Leave out other media and masks. Prefer columns that are declared as images, and then those without lists."""
    declared_types = {column: feature.get("_type") for column, feature in _features(schema).items()}
    columns = images_among([column for column in files if declared_types.get(column) not in _OTHER_MEDIA])
    declared = [column for column in columns if declared_types.get(column) == "Image"]
    columns = declared or columns
    without_lists = [column for column in columns if not is_list(schema.field(column).type)]
    return without_lists or columns


def class_names(schema: Any) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column."""
    features = _features(schema).items()
    return {column: feature["names"] for column, feature in features if isinstance(feature.get("names"), list)}


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    """Return the datasets library's description of each column's values, or of the items of its lists."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features_by_column = metadata.get("info", {}).get("features", {})
    features = {}
    for column, feature in features_by_column.items():
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(item, dict):
            features[column] = item
    return features


def _holds_files(arrow_type: Any) -> bool:
    from pyarrow import types

    if is_list(arrow_type) or types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    if not types.is_struct(arrow_type):
        return "binary" in str(arrow_type)
    fields = {field.name: field.type for field in arrow_type}
    if fields.keys() == {"bytes", "path"}:  # pandas gives `bytes` the type null if all cells have only a path
        return True
    return "bytes" in fields and _holds_files(fields["bytes"])

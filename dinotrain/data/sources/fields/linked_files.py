"""The files that a container's images lie in: itself, its chunks, and those that it only points to."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_GDAL_SIDECARS = (".msk", ".aux.xml")  # a mask; no-data values, scales and offsets


def files_behind(path: Path, root: Path) -> Iterator[str]:
    """In an order that a copy shares. `root` is the folder of the whole source."""
    if path.is_dir():
        yield from files_in(path)
        return
    yield str(path)
    suffix = path.suffix.lower()
    if suffix == ".mrxs":
        yield from files_in(path.with_suffix(""))
    elif suffix in (".vms", ".vmu"):
        yield from _named_in_index(path)
    elif suffix in (".parquet", ".arrow", ".feather"):
        yield from _named_in_rows(path, root)
    elif suffix in (".h5", ".hdf5", ".hdf"):
        yield from _linked_from_hdf5(path)
    elif suffix in (".tif", ".tiff", ".btf", ".tf8"):
        yield from filter(os.path.exists, (f"{path}{ending}" for ending in _GDAL_SIDECARS))


def files_in(folder: Path) -> Iterator[str]:
    """With the hidden files that Zarr describes its arrays in, and no other hidden ones."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") or name.startswith(".z"):
                yield f"{parent}/{name}"


def _named_in_index(path: Path) -> Iterator[str]:
    """A Hamamatsu slide is an INI file, with lines such as `ImageFile(1,0)=slide_1_0.jpg`."""
    for line in path.read_bytes().splitlines():
        key, _, name = line.partition(b"=")
        if b"File" in key:
            yield str(path.parent / os.fsdecode(name.strip()))


def _named_in_rows(path: Path, root: Path) -> Iterator[str]:
    """An image's cell may hold a path and no bytes. A relative one starts at the table's folder or at one above it."""
    folders = [path.parent, *(folder for folder in path.parent.parents if folder.is_relative_to(root.parent))]
    for column in _columns_with_empty_cells(path):
        for name in _paths_without_bytes(column):
            places = [str(folder / name) for folder in folders]
            yield next(filter(os.path.exists, places), places[0])


def _columns_with_empty_cells(path: Path) -> Iterator[Any]:
    """Batch by batch. Parquet counts the empty cells, so the images themselves are seldom read."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if path.suffix.lower() != ".parquet":
        with pa.memory_map(str(path)) as file:
            if file.read_at(6, 0) == b"ARROW1":
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            for batch in batches:
                yield from batch.columns
        return
    with pq.ParquetFile(path) as table:
        leaves = [leaf for leaf in range(table.metadata.num_columns) if table.schema.column(leaf).name == "bytes"]
        for group in range(table.num_row_groups):
            for leaf in leaves:
                chunk = table.metadata.row_group(group).column(leaf)
                counts = chunk.statistics
                if counts is None or not counts.has_null_count or counts.null_count:
                    for batch in table.iter_batches(256, [group], [chunk.path_in_schema.partition(".")[0]]):
                        yield batch.column(0)


def _paths_without_bytes(cells: Any) -> list[str]:
    import pyarrow as pa

    while hasattr(cells.type, "value_field"):  # a list of images
        cells = cells.flatten()
    if not pa.types.is_struct(cells.type) or not {"bytes", "path"} <= {field.name for field in cells.type}:
        return []
    names = cells.field("path").filter(cells.field("bytes").is_null())
    return [name for name in names.to_pylist() if name]


def _linked_from_hdf5(path: Path) -> Iterator[str]:
    """External links, virtual and external data sets, and the labels that PatchCamelyon keeps in NAME_y.h5."""
    import h5py

    names = set[str]()
    with h5py.File(path) as file:

        def note(name: str, link: Any) -> None:
            if isinstance(link, h5py.ExternalLink):
                names.add(link.filename)
            elif isinstance(node := file.get(name), h5py.Dataset):
                names.update(entry[0] for entry in node.external or ())
                if node.is_virtual:
                    names.update(source.file_name for source in node.virtual_sources())

        file.visititems_links(note)
    if path.name.endswith("_x.h5"):
        names.add(path.name.removesuffix("_x.h5") + "_y.h5")
    for name in sorted(names - {"."}):
        yield str(path.parent / name)

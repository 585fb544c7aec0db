"""Writes a data set of any size that takes no space. Its shards all link to one, whose index repeats a few images."""

import tarfile
from pathlib import Path

from dinotrain.data.shards.index import INDEX_FOLDER, Shard, ShardIndex, table_block
from dinotrain.data.shards.scan import scan
from dinotrain.data.sources.base import Source
from dinotrain.utils.storage import Store

SHARDS = 170_000
IMAGES_PER_SHARD = 10_000


def write_synthetic_shards(folder: Path, images: Source, shards: int = SHARDS) -> Path:
    (folder / INDEX_FOLDER).mkdir(parents=True)
    real = folder / ".real"
    with tarfile.open(real, "w", dereference=True) as tar:
        for index in range(min(len(images), 64)):
            tar.add(images.locate(index), f"{index}.jpg")
    size = real.stat().st_size
    members = scan(Store(str(folder)), real.name, size)
    block = table_block([members[place % len(members)] for place in range(IMAGES_PER_SHARD)], {})
    (folder / INDEX_FOLDER / "table.bin").write_bytes(block)
    names = [f"{number:06d}.tar" for number in range(shards)]
    for name in names:
        (folder / name).symlink_to(real.name)
    listed = {name: Shard(name, size, IMAGES_PER_SHARD, name[:6] * 4, "table.bin", 0) for name in names}
    ShardIndex(Store(str(folder / INDEX_FOLDER)), listed).write()
    return folder

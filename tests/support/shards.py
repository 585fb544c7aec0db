"""Writing, packing and opening tar shards."""

import io
import tarfile

from dinotrain.cli.entry import main
from dinotrain.data.sources.opening import open_source
from tests.support.source_contents import contents


def opened(path):
    return open_source(str(path), "data.path")


def by_key(source, channels=3):
    return {key: (label, pixels.tolist()) for key, label, pixels in contents(source, channels)}


def pack(data, out, *overrides, status=0):
    assert main(["pack", f"data.path={data}", f"out={out}", "images_per_shard=7", *overrides]) == status
    return out


def write(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return path


def ours(path):
    source = open_source(str(path), "data.path")
    return [(source.fetch(n), [*source.classes, None][source.label(n)]) for n in range(len(source))], source.notices

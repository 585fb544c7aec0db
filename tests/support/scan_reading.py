"""Opening a field's files without composing a recipe, and looking at what they give."""

from dinotrain.config.schema.data import FolderConfig, ScansConfig, SourceConfig, TilesConfig
from dinotrain.data.decode.images import read_stored
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.sources.opening import open_source


def opened(path, scans=None, masks=None, **tiles):
    folder = FolderConfig(masks=masks)
    settings = SourceConfig(scans=ScansConfig(**scans or {}), tiles=TilesConfig(**tiles), folder=folder)
    return open_source(str(path), "data.path", settings)


def image(source, index=0):
    return read_stored(source.fetch(index), Decoding()).values


def keys(source):
    return list(source.keys())


def groups(source):
    return source.groups().codes.tolist()

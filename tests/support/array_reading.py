"""Opening array files without composing a recipe, and looking at what they give."""

from dinotrain import UnreadableImage
from dinotrain.config.schema.data import ArraysConfig, SourceConfig
from dinotrain.data.sources.opening import open_source


def opened(path, cache_gib=1, **arrays):
    return open_source(str(path), "data.path", SourceConfig(cache_gib=cache_gib, arrays=ArraysConfig(**arrays)))


def groups(source):
    """Numbered in the order in which they come."""
    codes = source.groups().codes.tolist()
    return [list(dict.fromkeys(codes)).index(code) for code in codes]


def unreadable(source):
    def fails(index):
        try:
            source.fetch(index)
        except UnreadableImage as error:
            assert "data.arrays.sparse=true" in str(error)
            return True
        return False

    return list(filter(fails, range(len(source))))

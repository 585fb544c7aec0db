"""An index is not made again unasked, since that reads every shard. But one that lists masks as images is refused."""

from collections.abc import Sequence

from dinotrain.data.shards.index import Shard
from dinotrain.data.shards.samples import is_surely_mask
from dinotrain.data.sources.base import Source, spread
from dinotrain.data.errors import UnclearData

_KEYS_READ = 4


def refuse_indexed_masks(source: Source, shards: Sequence[Shard], given: str) -> None:
    """Shards with such fields have a notice, so the others cost no read."""
    if not any(shard.notice for shard in shards):
        return
    for key in map(source.key, spread(len(source), _KEYS_READ)):
        if is_surely_mask(key):
            raise UnclearData(f"an older index of {given} takes masks such as {key} for images; run `dinotrain index`")

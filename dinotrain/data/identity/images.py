"""Finds which images have changed, so that `pack` and `embed` redo only the shards that hold them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from dinotrain.data.identity.files import NO_STAMP, file_digest
from dinotrain.data.read_ahead import naming_image
from dinotrain.data.sources.base import Source
from dinotrain.errors import UnreadableImage
from dinotrain.utils.parallel import in_threads


class Seen(NamedTuple):
    """The digest and the stamp that an image had when it was read. Older results have no stamp."""

    digest: int
    stamp: int | None = None


class ChangedImages(NamedTuple):
    replaced: list[int]  # readable earlier, but changed or unreadable today
    returned: list[int]  # unreadable earlier, but readable today


def stamps(source: Source, indices: Sequence[int]) -> list[int]:
    return in_threads(source.stamp, indices) if source.has_files else list(map(source.stamp, indices))


def changed_images(
    source: Source, indices: Sequence[int], seen: Mapping[int, Seen], decode: Callable[[bytes], object]
) -> ChangedImages:
    """`seen` has those of `indices` that were readable earlier. An image with an unchanged stamp is not read."""

    def is_replaced(index: int) -> bool:
        with suppress(UnreadableImage):
            return file_digest(source.fetch(index)) != seen[index].digest
        return True

    def is_readable(index: int) -> bool:
        with suppress(UnreadableImage), naming_image(source, index):
            decode(source.fetch(index))
            return True
        return False

    known = [index for index in indices if index in seen]
    touched = [
        index
        for index, stamp in zip(known, stamps(source, known), strict=True)
        if stamp == NO_STAMP or stamp != seen[index].stamp
    ]
    verdicts = map(is_replaced, touched) if source.is_serial else in_threads(is_replaced, touched)
    replaced = list(itertools.compress(touched, verdicts))
    returned = [index for index in indices if index not in seen and is_readable(index)]
    return ChangedImages(replaced, returned)

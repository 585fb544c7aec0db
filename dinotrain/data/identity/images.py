"""Which images have changed, for results that are made image by image, so that only those are made again."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from dinotrain.data.identity.files import file_digest
from dinotrain.data.sources.base import NO_STAMP, Source, naming_image
from dinotrain.errors import UnreadableImage
from dinotrain.utils.parallel import in_threads


class Seen(NamedTuple):
    """An image as it was when it was read. Older results know less."""

    digest: int
    stamp: int | None = None


class ChangedImages(NamedTuple):
    replaced: list[int]  # readable then, and with other bytes or none now
    returned: list[int]  # unreadable then, and readable now


def stamps(source: Source, indices: Sequence[int]) -> list[int]:
    return in_threads(source.stamp, indices) if source.has_files else list(map(source.stamp, indices))


def changed_images(
    source: Source, indices: Sequence[int], seen: Mapping[int, Seen], decode: Callable[[bytes], object]
) -> ChangedImages:
    """`seen` has those of `indices` that were readable. Only images with another stamp, or none, are read."""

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
    return ChangedImages(replaced, [index for index in indices if index not in seen and is_readable(index)])

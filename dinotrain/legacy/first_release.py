"""Finds the images that release 0.1 found, so that the runs, packs and features that it began can go on.

That release knew fewer suffixes, and no files that hold many images. `shard_indexes.py` has its rules for shards.
"""

from collections.abc import Callable

from dinotrain.data.file_types import FIRST_SUFFIXES, is_image
from dinotrain.data.formats.discovery import Chosen
from dinotrain.data.formats.kinds import IMAGES, SHARDS
from dinotrain.data.shards.finding import is_shard
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError


def choose_folder_files(names: list[str]) -> Chosen:
    """The release took a folder's images or its shards, whichever were more."""
    images = [name for name in names if is_image(name, FIRST_SUFFIXES)]
    shards = list(filter(is_shard, names))
    if len(images) > len(shards):
        return Chosen(IMAGES, images, [])
    return Chosen(SHARDS if shards else None, shards, [])


def as_known(source: Source, is_known: Callable[[Source], bool]) -> Source:
    """Reopens `source` by the release's rules if only those give the images that `is_known` recognises."""
    if not source.open_by_first_rules or is_known(source):
        return source
    try:
        reopened = source.open_by_first_rules()
    except UserError:  # for example, the folder has only formats that came later
        return source
    if not is_known(reopened):
        return source
    counts = f"its {len(reopened):,} images are kept; a new run or out= would take {len(source):,}"
    notice = f"an older dinotrain began this, and found other images in the data: {counts}"
    reopened.notices = [*reopened.notices, notice]
    return reopened

"""The commands that prepare images: `pack`, `index`, `stats` and `curate`."""

import sys

from dinotrain.cli.invocation import Invocation
from dinotrain.config.schema.curation import CurateSettings
from dinotrain.config.schema.tools import IndexSettings, PackSettings, StatsSettings


def run_pack(settings: PackSettings, invocation: Invocation) -> None:
    from dinotrain.data.packing.command import pack

    print(pack(settings))


def run_index(settings: IndexSettings, invocation: Invocation) -> None:
    from dinotrain.data.shards.indexing import Indexing
    from dinotrain.data.sources.opening import open_data

    source = open_data(settings, Indexing(anew=True, workers=settings.workers))
    for notice in source.notices:
        print(notice)
    print(f"{len(source):,} images in {len(source.classes):,} classes")


def run_stats(settings: StatsSettings, invocation: Invocation) -> None:
    from dinotrain.data.statistics import estimate_settings

    overrides, notices = estimate_settings(settings)
    print(*notices, sep="\n", file=sys.stderr)
    print(*overrides)


def run_curate(settings: CurateSettings, invocation: Invocation) -> None:
    from dinotrain.curate.command import curate

    curate(settings)

"""Makes batches ahead of time in worker processes. They hold no state, so their number never alters a result."""

import itertools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from torch.utils.data import DataLoader, Dataset

from dinotrain.config.schema import Config
from dinotrain.data.batches import RawBatch, draw_batch
from dinotrain.data.sources import Source
from dinotrain.distributed import World
from dinotrain.errors import UserError
from dinotrain.stopping import deaf_children

Item = TypeVar("Item")


@dataclass(frozen=True)
class Workers:
    count: int = 0
    pin_memory: bool = False


def step_batches(
    config: Config, source: Source, steps: range, world: World, workers: Workers
) -> Iterator[list[RawBatch]]:
    """This rank's micro-batches for each of `steps`."""
    each = config.micro_batches // world.size
    draw = partial(_draw_numbered, config, source, each * world.rank, each)
    batches = prefetch(draw, range(steps.start * each, steps.stop * each), workers, ahead=each)
    while step := list(itertools.islice(batches, each)):
        yield step


def prefetch(make: Callable[[int], Item], numbers: Sequence[int], workers: Workers, ahead: int = 1) -> Iterator[Item]:
    """`map(make, numbers)`, with at least `ahead` items under way."""
    loader = DataLoader(
        _Items(make),
        sampler=numbers,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers.count,
        pin_memory=workers.pin_memory,
        prefetch_factor=max(2, -(-ahead // workers.count)) if workers.count else None,
    )
    others = set(multiprocessing.active_children())
    with deaf_children():
        items = iter(loader)
    started = set(multiprocessing.active_children()) - others
    try:
        for item in items:
            if isinstance(item, UserError):
                raise item
            yield item
    finally:
        if workers.count:
            items._shutdown_workers()  # type: ignore[attr-defined]
        for worker in started:  # one that is still busy ignores SIGTERM, and would hold up the exit
            worker.kill()


def _draw_numbered(config: Config, source: Source, first_micro: int, each: int, number: int) -> RawBatch:
    step, place = divmod(number, each)
    return draw_batch(config, source, step, first_micro + place)


class _Items(Dataset, Generic[Item]):
    def __init__(self, make: Callable[[int], Item]) -> None:
        self.make = make

    def __getitem__(self, number: int) -> Item | UserError:
        try:
            return self.make(number)
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in that worker's traceback


def _unchanged(item: Item) -> Item:
    return item

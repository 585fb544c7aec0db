"""A run's way through its data. Each source carries on where it was, whatever becomes of mixture and batch size.

Positions follow from the step by arithmetic. A change only shifts them, by what the old settings had dealt out.
"""

from collections.abc import Sequence

from dinotrain.config.schema.training import Config
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture import Cursor, Mixture, Part, part_seed, parts_of
from dinotrain.legacy import fingerprints as legacy
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.history import Position


class DataProgress:
    def __init__(
        self,
        config: Config,
        source: Source,
        steps_done: int = 0,
        earlier: Sequence[Position] = (),
        skip: Sequence[int] | None = None,
    ) -> None:
        """`earlier` are the positions after `steps_done`. The batches of steps `skip[0]` to `skip[1]` are left out."""
        self.config, self.source = config, source
        parts = parts_of(source)
        self._plain = Mixture(parts)
        found, self._idle = _match(parts, earlier)
        self.added = [part.name for part, position in zip(parts, found, strict=True) if earlier and not position]
        self._begun, self._offsets = list[Position](), list[int]()
        for number, (part, position, dealt) in enumerate(zip(parts, found, self._dealt(steps_done), strict=True)):
            is_lone = not earlier and not isinstance(source, Mixture)
            seed = config.seed if is_lone else part_seed(config.seed, len(earlier) + number)
            position = position or Position(part.name, part.source.fingerprint, seed, 0 if earlier else dealt)
            offset, gaps = position.taken - dealt, list(position.gaps)
            if skip:
                first, end = (self._dealt(step)[number] for step in (skip[0] - 1, skip[1]))
                gaps.append([offset + first, end - first])
            self._begun.append(position._replace(name=part.name, gaps=gaps))
            self._offsets.append(offset)
        cursors = [Cursor(one.seed, offset, one.gaps) for one, offset in zip(self._begun, self._offsets, strict=True)]
        self.feed: Source = Mixture(parts, cursors)  # what the loader draws from

    def positions(self, steps_done: int) -> list[Position]:
        """Those of sources that were dropped come last; they are kept in case these return."""
        moved = zip(self._begun, self._offsets, self._dealt(steps_done), strict=True)
        return [*(position._replace(taken=offset + dealt) for position, offset, dealt in moved), *self._idle]

    def logged(self, steps_done: int) -> dict[str, float]:
        figures: dict[str, float] = {}
        for part, position in zip(self._plain.parts, self.positions(steps_done), strict=False):
            figures[f"images/{part.name}"] = position.taken
            figures[f"passes/{part.name}"] = position.taken / len(part.source)
        return figures

    def _dealt(self, steps_done: int) -> list[int]:
        config = self.config
        return self._plain.dealt(config.seed, config.init.first_step + steps_done, config.batch.size)


def positions_in(saved: Checkpoint, source: Source) -> list[Position]:
    """A checkpoint that lists none never changed its data or batch size, so they follow from its settings."""
    if not saved.positions:
        return DataProgress(saved.config, source).positions(saved.step)
    positions = legacy.renamed_positions(saved.positions, source, saved.config.data.balance)
    return positions if saved.data_identity else legacy.corrected_positions(positions, source)


def _match(parts: Sequence[Part], earlier: Sequence[Position]) -> tuple[list[Position | None], list[Position]]:
    """Each part's position, and those left over. A source is known by its images, and among twins by its name."""
    found: list[Position | None] = [None] * len(parts)
    left = list(earlier)
    for by_name in (True, False):
        for number, part in enumerate(parts):
            twins = (one for one in left if one.fingerprint == part.source.fingerprint)
            if not found[number] and (
                one := next((one for one in twins if one.name == part.name or not by_name), None)
            ):
                found[number] = one
                left.remove(one)
    return found, left

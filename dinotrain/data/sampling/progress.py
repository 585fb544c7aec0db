"""Tracks how far a run has come in each source, so that each goes on from there if the mixture or batch size changes.

Positions follow from the step by arithmetic. A change of settings only adds a constant offset to them.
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
        self.config = config
        self.source = source
        self._parts = parts_of(source)
        self._mixture = Mixture(self._parts)
        matched, self._dropped = _match_positions(self._parts, earlier)
        self.added: list[str] = []  # the sources that have joined since `earlier`
        self._starts: list[Position] = []
        self._offsets: list[int] = []  # a source's position, less the slots that today's settings give it
        cursors = []
        for number, (part, slots) in enumerate(zip(self._parts, self._slots_per_part(steps_done), strict=True)):
            position = matched[number]
            if position is None and earlier:
                self.added.append(part.name)
                position = Position(part.name, part.source.fingerprint, part_seed(config.seed, len(earlier) + number))
            elif position is None:
                seed = part_seed(config.seed, number) if isinstance(source, Mixture) else config.seed
                position = Position(part.name, part.source.fingerprint, seed, taken=slots)
            offset = position.taken - slots
            gaps = list(position.gaps)
            if skip:
                skip_start = self._slots_per_part(skip[0] - 1)[number]
                skip_end = self._slots_per_part(skip[1])[number]
                gaps.append([offset + skip_start, skip_end - skip_start])
            self._starts.append(position._replace(name=part.name, gaps=gaps))
            self._offsets.append(offset)
            cursors.append(Cursor(position.seed, offset, gaps))
        self.feed: Source = Mixture(self._parts, cursors)  # the source that the loader draws from

    def positions(self, steps_done: int) -> list[Position]:
        """Each source's position. Those of dropped sources come last, and are kept in case these return."""
        positions = []
        for start, offset, slots in zip(self._starts, self._offsets, self._slots_per_part(steps_done), strict=True):
            positions.append(start._replace(taken=offset + slots))
        return positions + self._dropped

    def logged(self, steps_done: int) -> dict[str, float]:
        """The metrics that say how many images and passes each source has given."""
        metrics: dict[str, float] = {}
        for part, position in zip(self._parts, self.positions(steps_done), strict=False):
            metrics[f"images/{part.name}"] = position.taken
            metrics[f"passes/{part.name}"] = position.taken / len(part.source)
        return metrics

    def _slots_per_part(self, steps_done: int) -> list[int]:
        config = self.config
        return self._mixture.slots_per_part(config.seed, config.init.first_step + steps_done, config.batch.size)


def positions_in(saved: Checkpoint, source: Source) -> list[Position]:
    """The positions that a checkpoint has reached in `source`."""
    if not saved.positions:  # such a run never changed its data or batch size, so they follow from its settings
        return DataProgress(saved.config, source).positions(saved.step)
    positions = legacy.renamed_positions(saved.positions, source, saved.config.data.balance)
    return positions if saved.data_identity else legacy.corrected_positions(positions, source)


def _match_positions(
    parts: Sequence[Part], earlier: Sequence[Position]
) -> tuple[list[Position | None], list[Position]]:
    """Each part's earlier position, and the positions that are left over.

    A source is recognised by its fingerprint. If several have the same one, their names decide.
    """
    unmatched = list(earlier)

    def take(part: Part, needs_same_name: bool) -> Position | None:
        for position in unmatched:
            if position.fingerprint == part.source.fingerprint and (position.name == part.name or not needs_same_name):
                unmatched.remove(position)
                return position
        return None

    by_name = [take(part, needs_same_name=True) for part in parts]
    matched = [position or take(part, needs_same_name=False) for part, position in zip(parts, by_name, strict=True)]
    return matched, unmatched

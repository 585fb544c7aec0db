"""Several sources in fixed shares: within each batch, and as whole batches of one source.

Slots are assigned by arithmetic, not by chance. So shares are exact, and each source's position follows from the step.
"""

import hashlib
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinotrain.data.identity.files import Digest
from dinotrain.data.metadata.columns import UNLABELLED, Column, match_classes
from dinotrain.data.sampling.randomness import Purpose, generator
from dinotrain.data.sources.base import Slots, Source
from dinotrain.data.sources.indices import part_of

# Steps are shuffled in blocks. Otherwise a source's own steps would come at a fixed beat, like the logged steps.
_STEPS_PER_BLOCK = 100
_WEIGHT_SCALE = 10**12  # weights are integers, so that no rounding error adds up


class Part(NamedTuple):
    name: str
    source: Source
    weight: float  # in mixed batches
    own_steps: float  # the share of steps whose whole batch is from this source


class Cursor(NamedTuple):
    """Maps the n-th slot that a part fills to a position in that part's stream of shuffled passes."""

    seed: int
    offset: int = 0
    gaps: Sequence[Sequence[int]] = ()  # skipped stretches of the stream, as in `Position`

    def read(self, source: Source, first_slot: int, count: int) -> np.ndarray:
        positions = self.offset + np.arange(first_slot, first_slot + count)
        for gap_start, gap_length in reversed(self.gaps):
            positions[positions >= gap_start] += gap_length
        stretches = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
        return np.concatenate([source.stream(self.seed, int(stretch[0]), len(stretch)) for stretch in stretches])


class Mixture(Source):
    """A mixture's indices run through its parts one after another."""

    def __init__(self, parts: Sequence[Part], cursors: Sequence[Cursor] = ()) -> None:
        self.parts = parts
        self._cursors = cursors
        sources = [part.source for part in parts]
        self._starts = np.cumsum([0, *map(len, sources)])
        self._slot_weights = _integer_weights([part.weight for part in parts])
        self._step_weights = _step_weights(parts, any(self._slot_weights))
        self.fingerprint = self.fingerprint_of([source.fingerprint for source in sources])

        self.notices = []
        self.gaps = []
        self.plugin_names = []
        classes = set()
        for source in sources:
            self.notices += source.notices
            self.gaps += source.gaps
            self.plugin_names += source.plugin_names
            self.group_column = self.group_column or source.group_column
            classes.update(source.classes)
        self.classes = sorted(classes)
        self._class_numbers = [_renumbering(source.classes, self.classes) for source in sources]
        self.has_files = any(source.has_files for source in sources)
        self.is_serial = all(source.is_serial for source in sources)
        self.by_first_rules = any(source.by_first_rules for source in sources)

    def fingerprint_of(self, part_fingerprints: list[str]) -> str:
        return hashlib.sha256(repr((part_fingerprints, self._slot_weights, self._step_weights)).encode()).hexdigest()

    @cached_property
    def corrections(self) -> Sequence[str]:  # type: ignore[override]
        return [correction for part in self.parts for correction in part.source.corrections]

    def __len__(self) -> int:
        return int(self._starts[-1])

    # Sampling

    def draw(self, seed: int, slots: Slots) -> list[int]:
        kind, steps_before = self._step_kind(seed, slots.step)
        *own_steps_before, mixed_steps_before = steps_before
        first_mixed_slot = mixed_steps_before * slots.batch_size
        if kind < len(self.parts):  # the whole batch is from one part
            owners = np.full(slots.length, kind)
            slots_before = _apportion(self._slot_weights, first_mixed_slot)
            slots_before[kind] += slots.first
        else:
            first_mixed_slot += slots.first
            owners = np.array([_owner(self._slot_weights, first_mixed_slot + slot) for slot in range(slots.length)])
            slots_before = _apportion(self._slot_weights, first_mixed_slot)

        indices = np.empty(slots.length, dtype=np.int64)
        for part in np.unique(owners).tolist():
            is_of_part = owners == part
            first_slot = own_steps_before[part] * slots.batch_size + slots_before[part]
            cursor = self._cursors[part] if self._cursors else Cursor(part_seed(seed, part))
            in_part = cursor.read(self.parts[part].source, first_slot, int(is_of_part.sum()))
            indices[is_of_part] = self._starts[part] + in_part
        return indices.tolist()

    def slots_per_part(self, seed: int, steps: int, batch_size: int) -> list[int]:
        """How many slots each part fills in the first `steps` steps."""
        _, steps_before = self._step_kind(seed, steps)
        *own_steps, mixed_steps = steps_before
        mixed_slots = _apportion(self._slot_weights, mixed_steps * batch_size)
        return [count * batch_size + slots for count, slots in zip(own_steps, mixed_slots, strict=True)]

    def _step_kind(self, seed: int, step: int) -> tuple[int, list[int]]:
        """The step's kind, and how many steps of each kind came before it.

        The kind is the number of the part that fills the whole batch, or `len(self.parts)` for a mixed batch.
        """
        block, position = divmod(step, _STEPS_PER_BLOCK)
        before_block = np.array(_apportion(self._step_weights, block * _STEPS_PER_BLOCK))
        after_block = np.array(_apportion(self._step_weights, (block + 1) * _STEPS_PER_BLOCK))
        kinds = np.repeat(range(len(before_block)), after_block - before_block)
        kinds = generator(seed, Purpose.MIXTURE, 1, block).permutation(kinds)
        before_step = before_block + np.bincount(kinds[:position], minlength=len(before_block))
        return int(kinds[position]), before_step.tolist()

    def draw_replacement(self, index: int, rng: np.random.Generator) -> int:
        """Draws from the same part, which keeps the shares."""
        part, index_in_part = part_of(self._starts, index)
        return int(self._starts[part]) + self.parts[part].source.draw_replacement(index_in_part, rng)

    # Labels and other metadata

    def label(self, index: int) -> int:
        return int(self.labels([index])[0])

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        wanted = np.fromiter(indices, np.int64)
        owners = self._starts.searchsorted(wanted, "right") - 1
        labels = np.empty_like(wanted)
        for part in np.unique(owners):
            is_of_part = owners == part
            part_labels = self.parts[part].source.labels(wanted[is_of_part] - self._starts[part])
            labels[is_of_part] = self._class_numbers[part][part_labels]
        return labels

    def metadata(self, index: int) -> dict[str, Any]:
        part, index_in_part = part_of(self._starts, index)
        metadata = {"source": part} | self.parts[part].source.metadata(index_in_part)
        if len(self.parts) > 1:
            metadata["label"] = self.label(index)
        return metadata

    def column(self, name: str) -> Column:
        if name in ("label", "image"):
            return super().column(name)
        return _concatenate([_qualify_files(part, name, part.source.column(name)) for part in self.parts])

    def groups(self) -> Column | None:
        if not self.group_column:
            return None
        columns = []
        for part in self.parts:
            groups = part.source.groups() or Column.none(len(part.source))
            columns.append(_qualify_files(part, part.source.group_column, groups))
        return _concatenate(columns)

    def undescribed(self) -> np.ndarray:
        return np.concatenate([part.source.undescribed() for part in self.parts])

    # The rest forwards to the parts.

    def _find(self, index: int) -> tuple[Source, int]:
        part, index_in_part = part_of(self._starts, index)
        return self.parts[part].source, index_in_part

    def fetch(self, index: int) -> bytes:
        source, index_in_part = self._find(index)
        return source.fetch(index_in_part)

    def key(self, index: int) -> str:
        part, index_in_part = part_of(self._starts, index)
        return f"{self.parts[part].name}/{self.parts[part].source.key(index_in_part)}"

    def locate(self, index: int) -> str:
        source, index_in_part = self._find(index)
        return source.locate(index_in_part)

    def file(self, index: int) -> str | None:
        source, index_in_part = self._find(index)
        return source.file(index_in_part)

    def stamp(self, index: int) -> int:
        source, index_in_part = self._find(index)
        return source.stamp(index_in_part)

    def folders(self) -> list[Path]:
        return [folder for part in self.parts for folder in part.source.folders()]

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        digests = []
        for part, start in zip(self.parts, self._starts.tolist(), strict=False):
            in_part = None
            if indices is not None:
                in_part = indices[(indices >= start) & (indices < start + len(part.source))] - start
            digests += part.source.digests(in_part)
        return digests

    def labelling(self) -> str:
        return hashlib.sha256("".join(part.source.labelling() for part in self.parts).encode()).hexdigest()


def parts_of(source: Source) -> Sequence[Part]:
    """A mixture's parts. Any other source is a single part."""
    if isinstance(source, Mixture):
        return source.parts
    return [Part("data", source, weight=1, own_steps=0)]


def part_seed(seed: int, number: int) -> int:
    return int(generator(seed, Purpose.MIXTURE, 0, number).integers(2**63))


def _integer_weights(weights: Sequence[float]) -> list[int]:
    total = sum(map(Fraction, weights))
    return [round(Fraction(weight) / total * _WEIGHT_SCALE) if weight else 0 for weight in weights]


def _step_weights(parts: Sequence[Part], has_mixed_steps: bool) -> list[int]:
    """A weight for each kind of step: each part's own steps, then the mixed steps."""
    own_steps = [round(part.own_steps * _WEIGHT_SCALE) for part in parts]
    mixed_steps = max(_WEIGHT_SCALE - sum(own_steps), 0) if has_mixed_steps else 0
    return [*own_steps, mixed_steps]


def _apportion(weights: Sequence[int], turns: int) -> list[int]:
    """Divides the first `turns` turns by weight. Each weight takes its rounded share of what the earlier ones leave."""
    shares = []
    weight_left = sum(weights)
    for weight in weights:
        share = (2 * turns * weight + weight_left) // (2 * weight_left) if weight else 0
        shares.append(share)
        turns -= share
        weight_left -= weight
    return shares


def _owner(weights: Sequence[int], turn: int) -> int:
    """Which weight gets this turn."""
    before = _apportion(weights, turn)
    after = _apportion(weights, turn + 1)
    return [new - old for old, new in zip(before, after, strict=True)].index(1)


def _renumbering(part_values: Sequence[str], all_values: Sequence[str]) -> np.ndarray:
    """Maps a part's codes to the mixture's. The extra last entry maps UNLABELLED, which is -1, to itself."""
    return match_classes([*part_values, ""], all_values, UNLABELLED)


def _qualify_files(part: Part, name: str | None, column: Column) -> Column:
    """Puts the part's name before file names, because files of two parts may have the same name."""
    if name != "file":
        return column
    return Column([f"{part.name}/{file}" for file in column.values], column.codes)


def _concatenate(columns: Sequence[Column]) -> Column:
    values = sorted({value for column in columns for value in column.values})
    codes = [_renumbering(column.values, values)[column.codes] for column in columns]
    return Column(values, np.concatenate(codes))

"""Several sources in set shares: within each batch, and as whole batches of one source.

Slots are dealt out by arithmetic, not by chance. So shares are exact, and each source's position follows from the step.
"""

import hashlib
import io
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from dinotrain.config.schema.data import NAMED_SOURCES
from dinotrain.config.yaml_limits import MOST_IN_MIXTURE, check_yaml
from dinotrain.data.identity.files import Digest
from dinotrain.data.sampling.randomness import Purpose, generator
from dinotrain.data.sources.base import UNLABELLED, Column, Slots, Source, match_classes, part_of
from dinotrain.errors import UserError
from dinotrain.utils.storage import is_url
from dinotrain.utils.url_secrets import take_secret

MIXTURE_SUFFIXES = (".yaml", ".yml")
FORMAT = 1
_STEPS_SHUFFLED = 100  # or a source's own steps would come at a fixed beat, and every logged step might be one
_GRAIN = 10**12
_EXAMPLE = "sources: {web: {path: shards, weight: 1}, clean: {path: imagenet, own_steps: 0.1}}"


class Part(NamedTuple):
    name: str
    source: Source
    weight: float  # in mixed batches
    own_steps: float  # the share of steps whose whole batch is from this source


class Cursor(NamedTuple):
    """Where in its own stream a part's turns fall."""

    seed: int
    offset: int = 0
    gaps: Sequence[Sequence[int]] = ()  # as in `Position`

    def read(self, source: Source, turn: int, count: int) -> np.ndarray:
        places = self.offset + np.arange(turn, turn + count)
        for first, length in reversed(self.gaps):
            places[places >= first] += length
        runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        return np.concatenate([source.stream(self.seed, int(run[0]), len(run)) for run in runs])


class Mixture(Source):
    """Its indices run through its parts one after another."""

    def __init__(self, parts: Sequence[Part], cursors: Sequence[Cursor] = ()) -> None:
        self.parts, self._cursors = parts, cursors
        self._starts = np.cumsum([0, *(len(part.source) for part in parts)])
        self._slot_weights = _whole_numbers([part.weight for part in parts])
        own = [round(part.own_steps * _GRAIN) for part in parts]
        self._step_weights = [*own, max(_GRAIN - sum(own), 0) * any(self._slot_weights)]  # the last is for mixed steps
        self.classes = sorted({name for part in parts for name in part.source.classes})
        self._numbers = [match_classes([*part.source.classes, ""], self.classes, UNLABELLED) for part in parts]
        self.notices = [notice for part in parts for notice in part.source.notices]
        self.gaps = [gap for part in parts for gap in part.source.gaps]
        self.plugin_names = [name for part in parts for name in part.source.plugin_names]
        self.group_column = next(filter(None, (part.source.group_column for part in parts)), None)
        self.has_files = any(part.source.has_files for part in parts)
        self.is_serial = all(part.source.is_serial for part in parts)
        self.by_first_rules = any(part.source.by_first_rules for part in parts)
        self.fingerprint = self.fingerprint_of([part.source.fingerprint for part in parts])

    def fingerprint_of(self, parts: list[str]) -> str:
        """From those of its parts."""
        return hashlib.sha256(repr((parts, self._slot_weights, self._step_weights)).encode()).hexdigest()

    @cached_property
    def corrections(self) -> Sequence[str]:  # type: ignore[override]
        return [correction for part in self.parts for correction in part.source.corrections]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def key(self, index: int) -> str:
        part, place = part_of(self._starts, index)
        return f"{self.parts[part].name}/{self.parts[part].source.key(place)}"

    def label(self, index: int) -> int:
        return int(self.labels([index])[0])

    def labels(self, indices: Iterable[int]) -> np.ndarray:
        found = np.fromiter(indices, np.int64)
        owners = self._starts.searchsorted(found, "right") - 1
        for part in np.unique(owners):
            own = self.parts[part].source.labels(found[owners == part] - self._starts[part])
            found[owners == part] = self._numbers[part][own]
        return found

    def metadata(self, index: int) -> dict[str, Any]:
        part, place = part_of(self._starts, index)
        own = {"source": part} | self.parts[part].source.metadata(place)
        return own | {"label": self.label(index)} if len(self.parts) > 1 else own

    def column(self, name: str) -> Column:
        if name in ("label", "image"):
            return super().column(name)
        return self._joined([part.source.column(name) for part in self.parts], [name] * len(self.parts))

    def groups(self) -> Column | None:
        if not self.group_column:
            return None
        columns = [part.source.groups() or Column.none(len(part.source)) for part in self.parts]
        return self._joined(columns, [part.source.group_column for part in self.parts])

    def undescribed(self) -> np.ndarray:
        return np.concatenate([part.source.undescribed() for part in self.parts])

    def _joined(self, columns: Sequence[Column], names: Sequence[str | None]) -> Column:
        """Files of two parts may have the same name."""
        named = [
            [f"{part.name}/{one}" for one in own.values] if name == "file" else own.values
            for part, own, name in zip(self.parts, columns, names, strict=True)
        ]
        values = sorted({value for own in named for value in own})
        codes = [
            match_classes([*own, ""], values, UNLABELLED)[one.codes] for own, one in zip(named, columns, strict=True)
        ]
        return Column(values, np.concatenate(codes))

    def locate(self, index: int) -> str:
        part, place = part_of(self._starts, index)
        return self.parts[part].source.locate(place)

    def folders(self) -> list[Path]:
        return [folder for part in self.parts for folder in part.source.folders()]

    def file(self, index: int) -> str | None:
        part, place = part_of(self._starts, index)
        return self.parts[part].source.file(place)

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        found = []
        for part, first in zip(self.parts, self._starts.tolist(), strict=False):
            own = (
                None if indices is None else indices[(indices >= first) & (indices < first + len(part.source))] - first
            )
            found += part.source.digests(own)
        return found

    def stamp(self, index: int) -> int:
        part, place = part_of(self._starts, index)
        return self.parts[part].source.stamp(place)

    def labelling(self) -> str:
        return hashlib.sha256("".join(part.source.labelling() for part in self.parts).encode()).hexdigest()

    def fetch(self, index: int) -> bytes:
        part, place = part_of(self._starts, index)
        return self.parts[part].source.fetch(place)

    def stand_in(self, index: int, rng: np.random.Generator) -> int:
        part, place = part_of(self._starts, index)
        return int(self._starts[part]) + self.parts[part].source.stand_in(place, rng)

    def draw(self, seed: int, slots: Slots) -> list[int]:
        kind, (*own_steps, mixed_steps) = self._step_kind(seed, slots.step)
        first_mixed = mixed_steps * slots.batch_size
        if kind < len(self.parts):
            owners, taken = np.full(slots.length, kind), _dealt(self._slot_weights, first_mixed)
            taken[kind] += slots.first
        else:
            first_mixed += slots.first
            owners = np.array([_owner(self._slot_weights, first_mixed + slot) for slot in range(slots.length)])
            taken = _dealt(self._slot_weights, first_mixed)
        indices = np.empty(slots.length, dtype=np.int64)
        for part in np.unique(owners).tolist():
            position, own = own_steps[part] * slots.batch_size + taken[part], owners == part
            cursor = self._cursors[part] if self._cursors else Cursor(part_seed(seed, part))
            indices[own] = self._starts[part] + cursor.read(self.parts[part].source, position, int(own.sum()))
        return indices.tolist()

    def dealt(self, seed: int, steps: int, batch_size: int) -> list[int]:
        """How many slots each part gets in so many steps."""
        *own_steps, mixed_steps = self._step_kind(seed, steps)[1]
        mixed = _dealt(self._slot_weights, mixed_steps * batch_size)
        return [own * batch_size + slots for own, slots in zip(own_steps, mixed, strict=True)]

    def _step_kind(self, seed: int, step: int) -> tuple[int, list[int]]:
        """Whose step it is, and how many steps of each kind came before it."""
        block, place = divmod(step, _STEPS_SHUFFLED)
        before, after = (np.array(_dealt(self._step_weights, edge * _STEPS_SHUFFLED)) for edge in (block, block + 1))
        kinds = generator(seed, Purpose.MIXTURE, 1, block).permutation(np.repeat(range(len(before)), after - before))
        return int(kinds[place]), (before + np.bincount(kinds[:place], minlength=len(before))).tolist()


def parts_of(source: Source) -> Sequence[Part]:
    return source.parts if isinstance(source, Mixture) else [Part("data", source, 1, 0)]


def part_seed(seed: int, number: int) -> int:
    return int(generator(seed, Purpose.MIXTURE, 0, number).integers(2**63))


def _dealt(weights: Sequence[int], count: int) -> list[int]:
    """How many of the first `count` turns each gets. Each takes its rounded share of what those before it leave."""
    counts, total = [], sum(weights)
    for weight in weights:
        counts.append((2 * count * weight + total) // (2 * total) if weight else 0)
        count, total = count - counts[-1], total - weight
    return counts


def _owner(weights: Sequence[int], turn: int) -> int:
    return [after - before for before, after in zip(*(_dealt(weights, turn + n) for n in (0, 1)), strict=True)].index(1)


def _whole_numbers(weights: Sequence[float]) -> list[int]:
    total = sum(map(Fraction, weights))
    return [round(Fraction(weight) / total * _GRAIN) if weight else 0 for weight in weights]


def read_mixture(file: Path, open_part: Callable[[str, str], Source]) -> Mixture:
    """`open_part` takes a path and the name to call it by in a message."""
    check_yaml(text := file.read_bytes(), str(file), MOST_IN_MIXTURE)
    try:
        content = yaml.load(io.BytesIO(text), _NoRepeats)  # so that an error quotes no line, nor a token in it
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not YAML: {' '.join(str(error).split())}") from error
    entries = content.get("sources") if isinstance(content, dict) else None
    if not entries or not isinstance(entries, dict) or set(content) - {"sources", "format"}:
        raise UserError(f"{file} must describe a mixture, and only that, like: {_EXAMPLE}")
    if content.get("format", "1") != str(FORMAT):
        raise UserError(f"{file} has format {content['format']}; this dinotrain reads up to {FORMAT}: upgrade it")
    shares = {name: _shares(f"{file}: sources.{name}", entry) for name, entry in entries.items()}
    own_steps, weighted = sum(own for _, own in shares.values()), any(weight for weight, _ in shares.values())
    if own_steps > 1 + 1e-9 or (not weighted and own_steps < 1 - 1e-9):
        problem = "which is over 1" if own_steps > 1 else "and no source has a weight for the other steps"
        raise UserError(f"{file}: own_steps add up to {own_steps:g}, {problem}")
    parts = []
    for name, entry in entries.items():
        path = take_secret(entry["path"])
        if not is_url(path) and not path.startswith(NAMED_SOURCES):
            path = str(file.parent / Path(path).expanduser())
        if path.lower().endswith(MIXTURE_SUFFIXES):
            raise UserError(f"{file}: sources.{name} is a mixture itself; list its sources here")
        parts.append(Part(name, open_part(path, f"{file}: sources.{name}.path"), *shares[name]))
    return Mixture(parts)


def _shares(where: str, entry: Any) -> tuple[float, float]:
    if not isinstance(entry, dict) or not entry.get("path") or not isinstance(entry["path"], str):
        raise UserError(f"{where} needs a path, like: {_EXAMPLE}")
    if unknown := set(entry) - {"path", "weight", "own_steps"}:
        raise UserError(f"{where} has the unknown key {min(unknown)!r}; there are path, weight and own_steps")
    numbers = []
    for key, default in (("weight", "0" if "own_steps" in entry else "1"), ("own_steps", "0")):
        text = str(entry.get(key, default))
        try:
            numbers.append(float(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
        except ValueError:
            numbers.append(math.nan)
        if not 0 <= numbers[-1] < math.inf:
            raise UserError(f"{where}.{key} is {text!r}, and must be a number from 0 up, like 0.1")
    return numbers[0], numbers[1]


class _NoRepeats(yaml.BaseLoader):
    """Every value stays text, so that a folder may be called 2024 or no. A repeated name would hide a source."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a name is repeated", problem_mark=node.start_mark)
        return mapping

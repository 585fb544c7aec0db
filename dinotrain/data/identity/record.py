"""The identity of data: what every result stores of its input, and how two of them differ."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from dinotrain.config.fields import format_value
from dinotrain.data.identity.files import Digest
from dinotrain.data.sources.base import Source

OTHER_IMAGES = "the images or their mixture have changed"
REPLACED = "the images have changed: files were replaced under the same names, or deleted"


class Difference(NamedTuple):
    kind: Literal["reading", "images", "files", "remote files", "columns"]
    text: str  # a clause for a message


@dataclass(frozen=True)
class Identity:
    """Identifies the data that a result was made from. A plain copy of the data has the same identity."""

    images: str  # the source's fingerprint: which images there are, and their order
    parts: list[Digest]  # one for each source of a mixture
    columns: dict[str, str] = field(default_factory=dict)  # a digest of each column that the result depends on

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Identity":
        return cls(stored["images"], [Digest(**part) for part in stored["parts"]], stored["columns"])

    @classmethod
    def stored_in(cls, manifest: Mapping[str, Any]) -> "Identity | None":
        """None if an older release wrote the manifest. `legacy/fingerprints.py` checks those."""
        return cls.from_json(manifest["identity"]) if "identity" in manifest else None

    def as_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    def with_columns(self, columns: Mapping[str, str]) -> "Identity":
        return replace(self, columns=self.columns | dict(columns))

    def differences(self, earlier: "Identity") -> list[Difference]:
        """How the data differs from `earlier`, the most basic difference first. Unused columns may change."""
        pairs = list(zip(self.parts, earlier.parts, strict=False))
        differences = []
        for new, old in pairs:
            differences += _reader_differences(new.reading, old.reading)
        if self.images != earlier.images or len(self.parts) != len(earlier.parts):
            return [*differences, Difference("images", OTHER_IMAGES)]
        if file_difference := _file_difference(pairs):
            differences.append(file_difference)
        for name, digest in earlier.columns.items():
            if self.columns.get(name) != digest:
                differences.append(Difference("columns", f"the column {name!r} has changed"))
        return differences

    def vouches_for_each_image(self, earlier: "Identity") -> bool:
        """Whether the digests prove that no image has changed. If not, `images.changed_images` can find out."""
        return self.parts == earlier.parts and all(part.is_complete for part in self.parts)


def _reader_differences(new: dict[str, Any], old: dict[str, Any]) -> list[Difference]:
    differences = []
    for key in sorted(new | old):
        if new.get(key) != old.get(key):
            before = format_value(old[key]) if key in old else "at its default"
            differences.append(Difference("reading", f"{key} was {before}"))
    return differences


def _file_difference(pairs: list[tuple[Digest, Digest]]) -> Difference | None:
    if any(new.has_other_contents(old) for new, old in pairs):
        return Difference("files", REPLACED)
    written = [new for new, old in pairs if new.was_written_since(old)]
    if any(digest.contents is None for digest in written):
        return Difference("remote files", "the images have changed: shards were replaced in the bucket")
    if written:
        return Difference("files", "the images may have changed: some of their files were written to")
    return None


def identify(source: Source) -> Identity:
    """The source's identity, without columns. The source caches its digests, so only one rank reads the files."""
    if source.known_digests is None:
        source.known_digests = source.digests(None)
    return Identity(source.fingerprint, source.known_digests)


def digest_labels(source: Source) -> dict[str, str]:
    return {"label": source.labelling()}


def digest_groups(source: Source) -> dict[str, str]:
    """Hashes which images belong together. The groups' names are left out, since they may be patients' ids."""
    groups = source.groups()
    return {"group": digest_values(first_of_group(groups.codes)) if groups else ""}


def digest_columns(source: Source, names: Iterable[str]) -> dict[str, str]:
    digests = {}
    for name in names:
        column = source.column(name)
        digests[name] = digest_values(column.values, column.codes.astype(np.int32))
    return digests


def digest_values(*values: object) -> str:
    """Hashes arrays and plain values."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode())
    return digest.hexdigest()


def first_of_group(codes: np.ndarray) -> np.ndarray:
    """For each image, the first image that has the same code. An image with a negative code has no group."""
    _, firsts, places = np.unique(codes, return_index=True, return_inverse=True)
    return np.where(codes < 0, np.arange(len(codes)), firsts[places])

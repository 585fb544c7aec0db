"""The identity of data: what every result stores of its input, and how two of them differ."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from dinotrain.config.fields import as_typed
from dinotrain.data.identity.files import Digest

if TYPE_CHECKING:
    from dinotrain.data.sources.base import Source

OTHER_IMAGES = "the images or their mixture have changed"
REPLACED = "the images have changed: files were replaced under the same names, or deleted"


class Difference(NamedTuple):
    kind: Literal["reading", "images", "files", "remote files", "columns"]
    text: str  # a clause for a message


@dataclass(frozen=True)
class Identity:
    """A plain copy of the data does not differ from it."""

    images: str  # which they are, and their order
    parts: list[Digest]  # one for each source of a mixture
    columns: dict[str, str] = field(default_factory=dict)  # a digest of each that the result depends on

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Identity":
        return cls(stored["images"], [Digest(**part) for part in stored["parts"]], stored["columns"])

    @classmethod
    def stored_in(cls, manifest: Mapping[str, Any]) -> "Identity | None":
        """None if an older release wrote it; `sources/legacy.py` checks those."""
        return cls.from_json(manifest["identity"]) if "identity" in manifest else None

    def as_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    def with_columns(self, columns: Mapping[str, str]) -> "Identity":
        return replace(self, columns=self.columns | dict(columns))

    def differences(self, earlier: "Identity") -> list[Difference]:
        """The most basic first. A column that `earlier` did not use may change."""
        found = []
        pairs = list(zip(self.parts, earlier.parts, strict=False))
        for now, then in pairs:
            for key in sorted(now.reading | then.reading):
                if now.reading.get(key) != then.reading.get(key):
                    before = as_typed(then.reading[key]) if key in then.reading else "at its default"
                    found.append(Difference("reading", f"{key} was {before}"))
        if self.images != earlier.images or len(self.parts) != len(earlier.parts):
            return [*found, Difference("images", OTHER_IMAGES)]
        if any(now.has_other_contents(then) for now, then in pairs):
            found.append(Difference("files", REPLACED))
        elif any(now.contents is None and now.was_written_since(then) for now, then in pairs):
            found.append(Difference("remote files", "the images have changed: shards were replaced in the bucket"))
        elif any(now.was_written_since(then) for now, then in pairs):
            found.append(Difference("files", "the images may have changed: some of their files were written to"))
        for name, digest in earlier.columns.items():
            if self.columns.get(name) != digest:
                found.append(Difference("columns", f"the column {name!r} has changed"))
        return found

    def vouches_for_each_image(self, earlier: "Identity") -> bool:
        """If not, `images.py` tells which of them have changed."""
        return self.parts == earlier.parts and all(part.is_complete for part in self.parts)


def identify(source: "Source") -> Identity:
    """Without columns. The source keeps its digests, so only one rank has to read the files."""
    if source.known_digests is None:
        source.known_digests = source.digests(None)
    return Identity(source.fingerprint, source.known_digests)


def digest_labels(source: "Source") -> dict[str, str]:
    return {"label": source.labelling()}


def digest_groups(source: "Source") -> dict[str, str]:
    """Of which images belong together, and not of the groups' names, which may be patients' ids."""
    groups = source.groups()
    return {"group": digest_values(first_of_group(groups.codes)) if groups else ""}


def digest_columns(source: "Source", names: Iterable[str]) -> dict[str, str]:
    digests = {}
    for name in names:
        column = source.column(name)
        digests[name] = digest_values(column.values, column.codes.astype(np.int32))
    return digests


def digest_values(*values: object) -> str:
    """Of arrays, and of plain values."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode())
    return digest.hexdigest()


def first_of_group(codes: np.ndarray) -> np.ndarray:
    """For each image, the first one that has its code. An image with a negative code has no group."""
    _, firsts, places = np.unique(codes, return_index=True, return_inverse=True)
    return np.where(codes < 0, np.arange(len(codes)), firsts[places])

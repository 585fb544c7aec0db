"""Writes the shards of a pack, and checks those that an earlier run of the command wrote."""

import io
import json
import math
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.schema.tools import PackSettings
from dinotrain.data.decode.images import read_stored
from dinotrain.data.decode.pixels import Decoding, Stored
from dinotrain.data.identity.files import file_digest
from dinotrain.data.identity.images import Seen, changed_images, stamps
from dinotrain.data.metadata.columns import UNLABELLED
from dinotrain.data.metadata.patients import metadata_id, patient_columns
from dinotrain.data.packing.pseudonyms import Pseudonyms
from dinotrain.data.packing.resizing import shrink_image
from dinotrain.data.read_ahead import ReadAhead, naming_image
from dinotrain.data.shards.samples import CLASS_FIELD, KEY_FIELD
from dinotrain.data.sources.base import Source
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.legacy import packs as legacy_packs
from dinotrain.utils.files import read_manifest, replacing, write_manifest, write_text

UNREADABLE = "unreadable"  # a folder with a list of the images that each shard lacks
_DIGESTS = ".sources"  # a folder with the digests of the original images of each shard
_DIGESTS_FORMAT = 1


@dataclass(frozen=True)
class ShardWriter:
    """Shard n holds the n-th stretch of the source's first shuffled pass. A sample is named by its position there."""

    settings: PackSettings
    source: Source
    out: Path
    pseudonyms: Pseudonyms

    @property
    def shard_count(self) -> int:
        return math.ceil(len(self.source) / self.settings.images_per_shard)

    def _shard_path(self, number: int) -> Path:
        return self.out / f"shard-{number:06d}.tar"

    def _problems_path(self, number: int) -> Path:
        return self.out / UNREADABLE / f"shard-{number:06d}.jsonl"

    def _digests_path(self, number: int) -> Path:
        return self.out / _DIGESTS / f"shard-{number:06d}.json"

    def _index_by_position(self, number: int) -> dict[int, int]:
        first = number * self.settings.images_per_shard
        count = min(self.settings.images_per_shard, len(self.source) - first)
        return dict(enumerate(self.source.stream(self.settings.seed, first, count).tolist(), first))

    # Writing

    def write(self, number: int) -> None:
        path = self._shard_path(number)
        with replacing(path) as file:
            with tarfile.open(fileobj=file, mode="w") as tar:
                digests, problems = self._write_samples(tar, self._index_by_position(number))
            path.unlink(missing_ok=True)  # the two files below must never describe an earlier shard
            self._write_problems(number, problems)
            self._digests_path(number).parent.mkdir(exist_ok=True)
            write_manifest(self._digests_path(number), _DIGESTS_FORMAT, {"images": digests}, indent=None)

    def _write_samples(
        self, tar: tarfile.TarFile, index_by_position: dict[int, int]
    ) -> tuple[list[tuple[int, int, int]], list[str]]:
        """Returns the position, digest and stamp of each image that was packed, and the problems of the others."""
        indices = list(index_by_position.values())
        labels = self.source.labels(indices)
        image_stamps = stamps(self.source, indices)
        fetches = ReadAhead(self.source).fetches(indices)
        digests = []
        problems = []
        for position, label, stamp, (index, fetch) in zip(
            index_by_position, labels, image_stamps, fetches, strict=True
        ):
            try:
                with naming_image(self.source, index):
                    data = fetch.result()
                    fields = self._sample_fields(index, label, data)
            except UnreadableImage as error:
                problems.append(self._describe_problem(index, error))
            else:
                _add_sample(tar, f"{position:010d}", fields)
                digests.append((position, file_digest(data), stamp))
        return digests, problems

    def _sample_fields(self, index: int, label: int, data: bytes) -> dict[str, bytes]:
        """The files of one sample, by suffix: the image, its JSON and, if it has a label, its `.cls`."""
        image = self._decode(data)
        suffix = image.suffix
        shorter_side = self.settings.shorter_side
        if shorter_side and min(image.values.shape[:2]) > shorter_side:
            suffix, data = shrink_image(image, shorter_side, self.settings.quality)
        description: dict[str, Any] = {
            KEY_FIELD: self.pseudonyms.in_path(self.source.key(index)),
            CLASS_FIELD: "" if label == UNLABELLED else self.pseudonyms.of_class(self.source.classes[label]),
        }
        if self.source.plugin_names:
            description["metadata"] = self._metadata(index)
        fields = {suffix.removeprefix("."): data, "json": json.dumps(description).encode()}
        if label != UNLABELLED:
            fields["cls"] = str(label).encode()
        return fields

    def _decode(self, data: bytes) -> Stored:
        """Even an image whose bytes are kept is decoded, so that the pack leaves out what training could not read."""
        least_side = 2 * (self.settings.shorter_side or 1)
        return read_stored(
            data, Decoding(max_pixels=self.settings.data.max_pixels, least_pixels=1, least_side=least_side)
        )

    def _metadata(self, index: int) -> dict[str, Any]:
        items = self.source.metadata(index).items()
        metadata = {name: np.asarray(value).tolist() for name, value in items if name != "label"}
        for name in patient_columns(metadata):
            metadata[name] = self.pseudonyms.of(metadata_id(metadata[name]))
        return metadata

    def _describe_problem(self, index: int, error: UnreadableImage) -> str:
        location = self.source.locate(index)
        shown = self.pseudonyms.in_path(location)
        if shown != location:  # the error's text may repeat the path, and with it a patient's id
            return f"{shown}: unreadable"
        return f"{shown}: {error}"

    def _write_problems(self, number: int, problems: list[str]) -> None:
        path = self._problems_path(number)
        path.unlink(missing_ok=True)
        if problems:
            path.parent.mkdir(exist_ok=True)
            write_text(path, "".join(json.dumps({"problem": problem}) + "\n" for problem in problems))

    def read_problems(self) -> list[str]:
        """A line of JSON for each image that the pack lacks."""
        lines = []
        for path in map(self._problems_path, range(self.shard_count)):
            if path.exists():
                lines += path.read_text().splitlines()
        return lines

    # Checking

    def is_complete(self, number: int, data_is_unchanged: bool) -> bool:
        """Whether a shard exists and has every image that is readable today. Refuses an image that was replaced.

        With `data_is_unchanged`, the images that the shard holds need no check.
        """
        if not self._shard_path(number).exists():
            return False
        index_by_position = self._index_by_position(number)
        packed = {index_by_position[position]: image for position, image in self._read_digests(number).items()}
        to_check = list(index_by_position.values())
        if data_is_unchanged:
            to_check = [index for index in to_check if index not in packed]
        replaced, now_readable = changed_images(self.source, to_check, packed, self._decode)
        if self.settings.shorter_side and not self._digests_path(number).exists():
            # The digests of an older pack are those of the shrunken images.
            replaced = [index for index in replaced if not self._shrinks_to(index, packed[index].digest)]
        if replaced:
            location = self.source.locate(replaced[0])
            raise UserError(f"{location} has changed since it was packed into out={self.out}; choose a new folder")
        return not now_readable

    def _read_digests(self, number: int) -> dict[int, Seen]:
        """By the samples' positions."""
        path = self._digests_path(number)
        if not path.exists():
            return legacy_packs.digests_in_shard(self._shard_path(number))
        rows = read_manifest(path, _DIGESTS_FORMAT)["images"]
        return {position: Seen(*digest_and_stamp) for position, *digest_and_stamp in rows}

    def _shrinks_to(self, index: int, digest: int) -> bool:
        try:
            fields = self._sample_fields(index, UNLABELLED, self.source.fetch(index))
        except UnreadableImage:
            return False
        return digest in map(file_digest, fields.values())


def _add_sample(tar: tarfile.TarFile, key: str, fields: dict[str, bytes]) -> None:
    """Writes the same bytes as webdataset's `TarWriter`. Importing that library would import PyTorch."""
    for suffix, data in sorted(fields.items()):
        member = tarfile.TarInfo(f"{key}.{suffix}")
        member.size = len(data)
        member.mode = 0o444
        member.uname = member.gname = "bigdata"
        tar.addfile(member, io.BytesIO(data))

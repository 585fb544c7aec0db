"""A backbone on this rank's device, and passes of it over images. Every rank holds a whole copy."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.reading import Reading
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.inference import InferenceSettings
from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.data.loader import Workers, check_shared_memory, prefetch, usual_workers
from dinotrain.data.sources import open_source
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.readings import reading_of
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.distributed.devices import device_for, dtype_for
from dinotrain.distributed.machines import agreed_gpu
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World, is_main
from dinotrain.errors import UserError, is_out_of_memory
from dinotrain.inference.as_trained import data_for, lacks_window, taken_words
from dinotrain.inference.encoder import Encoder, Rows
from dinotrain.inference.inside import last_tokens
from dinotrain.inference.interim import Interim
from dinotrain.inference.passes import overlapped
from dinotrain.inference.views import Viewing
from dinotrain.models.backbone import Backbone
from dinotrain.utils.processes import progress
from dinotrain.weights.backbone import open_as_asked, read_backbone, resolve_on_main_rank
from dinotrain.weights.stored import StoredBackbone

Item = TypeVar("Item")
_TIMEOUT_S = 6 * 3600  # ranks work alone for a whole pass, and one may finish long before another
_COUNT_IF_SET = ("standardises", "rounds_down", "any_range")


@dataclass
class Inference:
    settings: InferenceSettings
    stored: StoredBackbone
    encoder: Encoder
    viewing: Viewing
    world: World
    device: torch.device
    workers: Workers
    problems: set[str] = field(default_factory=set)  # the unreadable images that this rank has met
    interim: Interim | None = None
    asked: SourceConfig = field(default_factory=SourceConfig)  # `settings.data`, before the model's reading joined it
    opened: dict[str, Reading] = field(default_factory=dict)  # of the sources so far, by the words that named them

    @property
    def backbone(self) -> Backbone:
        return self.encoder.backbone

    def expect(self, images: int, batch: int) -> None:
        """Every rank calls it before they pass so many `images` in all, mostly a `batch` at a time.

        It compiles the blocks, if that pays.
        """
        encoder, asked = self.encoder, self.settings.compile
        if encoder.compiled_batch:
            encoder.compiled_batch = batch
            return
        if encoder.trains or not (asked or (asked is None and encoder.gpu)):
            return
        from dinotrain.inference.compiling import compile_encoder, should_compile  # it imports FSDP and the compiler

        if should_compile(encoder, asked, images, self.viewing.size):
            compute = ComputeConfig(device=self.device.type, compile=True)
            compile_encoder(encoder, self.world, batch, self.viewing.size, say, compute)

    def encode(self, extract: Callable[[Tensor], Rows], pixels: Tensor) -> Rows:
        """Of at most a batch of views. The result is on the device, for which the host does not wait."""
        return self.encoder.apply(extract, self.viewing.on_device(pixels, self.device))

    def open(self, path: str | None, key: str, is_known: Callable[[Source], bool] | None = None) -> Source:
        """It refuses scans or slides that are read otherwise than the model's were."""
        taken = taken_words(self.asked, self.settings.data)
        try:
            source = on_main_rank_patiently(
                lambda: open_source(path, key, self.settings.data, plugins=self.settings, is_known=is_known)
            )
        except UserError as error:
            if "data.tiles" in str(error) and "data.tiles" in taken:
                error.args = (f"{error}. The model's training gave {taken}; as_trained=false leaves that out",)
            raise
        reading = reading_of(source)
        self.admit(f"{key}={path}", reading)
        if self.settings.as_trained and lacks_window(source, reading, self.stored.reading, self.viewing.decoding()):
            raise UserError(
                f"{key}={path}: {self.settings.model} was trained with {self.stored.reading.words()[0]}, which "
                "applies only to DICOM and NIfTI, and these images hold integers of more than 8 bits. Store them "
                "through that window, in 8 bits or as floats from 0 to 1; if they have had it, add as_trained=false"
            )
        if taken and reading != Reading():
            say(f"as in the model's training: {taken}")
        say(*source.notices)
        return source

    def reading(self) -> Reading:
        """Of the sources that it has opened."""
        return Reading.joined(self.opened.values())

    def admit(self, given: str, reading: Reading) -> None:
        """`given` are the words that named a source, and `reading` is how it is read."""
        if self.settings.as_trained and (conflict := self.stored.reading.conflict(reading)):
            raise UserError(
                f"{given}: {self.settings.model} {conflict}. Read them as the model's were (a selection or a pack "
                "must be made anew for that), or add as_trained=false to give it other pixels on purpose"
            )
        self.opened[given] = reading

    def each(
        self, make: Callable[[int], Item], numbers: Sequence[int], what: str, unit: str = " batches"
    ) -> Iterator[Item]:
        return progress(prefetch(make, numbers, self.workers), what, unit, len(numbers), show=is_main())

    def cls(self, images: Tensor) -> Tensor:
        return self.backbone(images, patch_indices=images.new_empty(0, dtype=torch.long)).cls.float()

    def last_tokens(self, images: Tensor, blocks: int) -> Tensor:
        return last_tokens(self.backbone, images, blocks)

    @torch.no_grad()
    def features(
        self, source: Source, indices: np.ndarray, what: str, extract: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """This rank's share, on the CPU: places in `indices`, and their features.

        Ranks take whole batches in turn, so that an image's features do not depend on their number.
        """
        size = self.settings.batch
        starts = range(self.world.rank * size, len(indices), self.world.size * size)
        places, features, count = torch.empty(len(starts) * size, dtype=torch.long), torch.empty(0, 0), 0
        name, done, saved = (what, self.world.rank, self.world.size), 0, (0, 0)

        def add(own: Tensor, found: Tensor) -> None:
            nonlocal features, count
            features = features if features.numel() else torch.empty(len(places), found.shape[1])
            rows = slice(count, count := count + len(found))
            places[rows], features[rows] = own, found

        while self.interim and (part := self.interim.read(*name, done)):
            add(part["places"], part["features"])
            done, saved = int(part["done"]), (int(part["done"]), count)
        self.expect(len(indices), size)
        batches = self.each(
            lambda start: self.viewing.read(source, indices[start : start + size].tolist()), starts[done:], what
        )
        results = overlapped(lambda views: self.encode(extract or self.cls, views.pixels), batches, self.device)
        for number, (views, found) in enumerate(results, done):
            self.problems.update(views.problems)
            add(starts[number] + views.readable.nonzero()[:, 0], found[views.readable])
            if self.interim and (self.interim.is_due or number + 1 == len(starts)):
                new = {"places": places[saved[1] : count], "features": features[saved[1] : count]}
                self.interim.write(new | {"done": torch.tensor(number + 1)}, *name, saved[0])
                saved = number + 1, count
        wanted = (place for start in starts[:done] for place in range(start, min(start + size, len(indices))))
        lost = set(wanted).difference(places[:count].tolist())
        self.problems.update(f"{source.locate(int(indices[place]))}: unreadable before the restart" for place in lost)
        return places[:count], features[:count]

    def resized(self, size: int) -> "Inference":
        return replace(self, viewing=_viewing(self.settings, self.backbone, size))

    def with_model(
        self, model: str, size: int | None, network: str = "teacher", heads: int | None = None, reopens: bool = False
    ) -> "Inference":
        """The sources that are open must suit that model too, unless the caller `reopens` them with the result."""
        stored, remarks = open_as_asked(model, network, heads)
        say(*remarks)
        if stored.spec.channels != self.stored.spec.channels:
            raise UserError(f"{model} takes {stored.spec.channels} channels, and {self.settings.model} another number")
        settings = replace(self.settings, model=model, network=network)
        if reopens:
            settings.data = data_for(replace(settings, data=self.asked), stored.reading.or_else(self.stored.reading))
        backbone = read_backbone(stored)
        other = replace(
            self,
            settings=settings,
            stored=stored,
            viewing=_viewing(settings, backbone, size),
            encoder=Encoder(backbone, self.device, self.encoder.dtype, self.encoder.gpu),
            opened={},
        )
        if not reopens:
            for given, reading in self.opened.items():
                other.admit(given, reading)
        return other

    def describe(self) -> dict[str, Any]:
        about = {"model": self.settings.model, "network": self.settings.network, "step": self.stored.step}
        return about | {"image_size": self.viewing.size}

    def identity(self) -> str:
        """Changes with the weights and with the view, wherever the model lies."""
        # Stored features carry this digest, so an entry counts only where it is not the usual one.
        view = asdict(self.viewing) | {"unit_range": False}
        view["any_range"] = not self.settings.as_trained
        del view["needs_large_values"]
        view = {key: value for key, value in view.items() if value or key not in _COUNT_IF_SET}
        digest = hashlib.sha256(repr(view).encode())
        if self.settings.heads and "heads" in self.stored.assumed:
            digest.update(b"%d heads" % self.settings.heads)
        for sample in self.encoder.weight_samples:
            digest.update(sample.numpy().tobytes())
        return digest.hexdigest()


def joined_for_inference(settings: InferenceSettings) -> AbstractContextManager:
    """One process group for several models."""
    world = World.from_environment()
    gpu = agreed_gpu(settings.device, world, "device", _TIMEOUT_S)
    return process_group(world, device_for(gpu, world), _TIMEOUT_S)


@contextmanager
def inference(
    settings: InferenceSettings, usual_size: Callable[[StoredBackbone], int] | None = None, trains: bool = False
) -> Iterator[Inference]:
    """It replaces `settings.data` by the settings in effect, so that whoever records them records the model's too."""
    world = World.from_environment()
    gpu = agreed_gpu(settings.device, world, "device", _TIMEOUT_S)
    device, (dtype, notices) = device_for(gpu, world), dtype_for(settings.precision, gpu)
    workers = usual_workers(settings.workers, world, on_gpu=gpu is not None)
    with process_group(world, device, _TIMEOUT_S):
        resolve_on_main_rank(settings.model)
        stored, remarks = open_as_asked(settings.model, settings.network, settings.heads)
        say(*notices, *remarks)
        asked = settings.data
        settings.data = data_for(settings, stored.reading)
        backbone = read_backbone(stored)
        viewing = _viewing(settings, backbone, settings.image_size or (usual_size(stored) if usual_size else None))
        size = settings.batch * stored.spec.channels * viewing.size**2
        check_shared_memory(size, workers.count, world.local_size, "workers")
        encoder = Encoder(backbone, device, dtype, gpu, trains)
        try:
            yield Inference(settings, stored, encoder, viewing, world, device, workers, asked=asked)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"out of memory; try a smaller batch than {settings.batch}, step_batch or image_size"
            ) from error


def _viewing(settings: InferenceSettings, backbone: Backbone, size: int | None) -> Viewing:
    spec = backbone.spec
    size, patch = size or backbone.image_size, spec.patch_size
    if size < spec.least_side or (spec.embeds_patches and size % patch):
        fitting = max(round(size / patch) * patch, spec.least_side)
        raise UserError(f"image_size={size} must be a multiple of this model's {patch} px patch, such as {fitting}")
    viewing = replace(Viewing.of_backbone(backbone, size, settings.crop_share), max_pixels=settings.data.max_pixels)
    if settings.as_trained:
        return viewing
    return replace(viewing, unit_range=False, needs_large_values=False)


def say(*lines: str) -> None:
    for line in lines if is_main() else ():
        print(os.fsencode(line).decode(errors="backslashreplace"), file=sys.stdout, flush=True)

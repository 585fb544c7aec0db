"""Loads a backbone onto this rank's device, and computes the features of images. Every rank holds a whole copy."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.reading import Reading
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.inference import InferenceSettings
from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.data.loader import Workers, check_shared_memory, prefetch, usual_workers
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.distributed.devices import device_for, dtype_for
from dinotrain.distributed.machines import agreed_gpu
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World, is_main
from dinotrain.errors import UserError, is_out_of_memory
from dinotrain.inference.encoder import Encoder, Rows
from dinotrain.inference.inside import cls_tokens, last_tokens
from dinotrain.inference.pipeline import overlapped
from dinotrain.inference.reader_settings import data_settings_for_model, inherited_overrides, lacks_window
from dinotrain.inference.saved_progress import FeatureBuffer, SavedProgress
from dinotrain.inference.views import Viewing, Views
from dinotrain.models.backbone import Backbone
from dinotrain.runs.folder import RunFolder
from dinotrain.utils.terminal import progress
from dinotrain.weights.backbone import open_as_asked, read_backbone, resolve_on_main_rank
from dinotrain.weights.stored_backbone import StoredBackbone

Item = TypeVar("Item")
_TIMEOUT_S = 6 * 3600  # Each rank works alone for a whole pass over the data, and may finish long before the others.


@dataclass
class Inference:
    """A loaded backbone, with the transform, the device and the loader workers that feed it."""

    settings: InferenceSettings
    stored: StoredBackbone
    encoder: Encoder
    viewing: Viewing
    world: World
    device: torch.device
    workers: Workers
    read_errors: set[str] = field(default_factory=set)  # One for each unreadable image that this rank has met.
    saved_progress: SavedProgress | None = None
    # `settings.data` as the user gave it, without the reader settings of the model's training.
    requested_data: SourceConfig = field(default_factory=SourceConfig)
    # How each open source is read, by the override that named it, such as `train=PATH`.
    source_readings: dict[str, Reading] = field(default_factory=dict)
    # This rank's positions and CLS features of the labelled sets that a probe has encoded, by the set's name.
    cls_features: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def backbone(self) -> Backbone:
        return self.encoder.backbone

    def open(self, path: str | None, key: str, is_known: Callable[[Source], bool] | None = None) -> Source:
        """Opens the source that the setting `key` names. Scans and slides must be read as in the model's training."""
        override = f"{key}={path}"
        inherited = inherited_overrides(self.requested_data, self.settings.data)
        try:
            source = on_main_rank_patiently(
                lambda: open_source(path, key, self.settings.data, plugins=self.settings, is_known=is_known)
            )
        except UserError as error:
            if "data.tiles" in str(error) and "data.tiles" in inherited:
                error.args = (f"{error}. The model's training gave {inherited}; as_trained=false leaves that out",)
            raise

        reading = reading_of(source)
        self.register_source(override, reading)
        if self.settings.as_trained and lacks_window(source, reading, self.stored.reading, self.viewing.decoding()):
            raise UserError(
                f"{override}: {self.settings.model} was trained with {self.stored.reading.as_overrides()[0]}, which "
                "applies only to DICOM and NIfTI, and these images hold integers of more than 8 bits. Store them "
                "through that window, in 8 bits or as floats from 0 to 1; if they have had it, add as_trained=false"
            )
        if inherited and reading != Reading():
            say(f"as in the model's training: {inherited}")
        say(*source.notices)
        return source

    def register_source(self, override: str, reading: Reading) -> None:
        """Records how the source that `override` names is read. It refuses a conflict with the model's training."""
        if self.settings.as_trained and (conflict := self.stored.reading.conflict(reading)):
            raise UserError(
                f"{override}: {self.settings.model} {conflict}. Read them as the model's were (a selection or a pack "
                "must be made anew for that), or add as_trained=false to give it other pixels on purpose"
            )
        self.source_readings[override] = reading

    def reading(self) -> Reading:
        """Returns the reader settings of all open sources together."""
        return Reading.joined(self.source_readings.values())

    def compile_if_worthwhile(self, images: int, batch_size: int) -> None:
        """Every rank must call this before the job encodes `images` images in all, mostly `batch_size` at a time."""
        encoder = self.encoder
        if encoder.compiled_batch:
            encoder.compiled_batch = batch_size
            return
        requested = self.settings.compile
        may_compile = encoder.gpu is not None if requested is None else requested
        if encoder.trains or not may_compile:
            return
        # This import is slow, because it brings in FSDP and the compiler.
        from dinotrain.inference.compiling import compile_encoder, should_compile

        if should_compile(encoder, requested, images, self.viewing.size):
            compute = ComputeConfig(device=self.device.type, compile=True)
            compile_encoder(encoder, self.world, batch_size, self.viewing.size, say, compute)

    def load_each(
        self, load: Callable[[int], Item], numbers: Sequence[int], description: str, unit: str = " batches"
    ) -> Iterator[Item]:
        """Yields `load(number)` for each number, computed ahead by the loader workers, and shows a progress bar."""
        return progress(prefetch(load, numbers, self.workers), description, unit, len(numbers), show=is_main())

    def encode(self, extract: Callable[[Tensor], Rows], pixels: Tensor) -> Rows:
        """Applies `extract` to at most one batch of views. The result stays on the device, so the host never waits."""
        return self.encoder.apply(extract, self.viewing.on_device(pixels, self.device))

    def cls(self, images: Tensor) -> Tensor:
        return cls_tokens(self.backbone, images).float()

    def last_tokens(self, images: Tensor, blocks: int) -> Tensor:
        return last_tokens(self.backbone, images, blocks)

    @torch.no_grad()
    def features(
        self, source: Source, indices: np.ndarray, description: str, extract: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns this rank's share of the readable images, on the CPU: their positions in `indices`, and features.

        The ranks take whole batches in turn, so an image's features do not depend on the number of ranks.
        """
        batch_size = self.settings.batch
        starts = range(self.world.rank * batch_size, len(indices), self.world.size * batch_size)
        name = (description, self.world.rank, self.world.size)
        buffer = FeatureBuffer(len(starts), batch_size, self.saved_progress, name)
        buffer.restore()

        # A restored batch has no rows for its unreadable images, and their errors were not saved.
        missing: set[int] = set()
        for start in starts[: buffer.batches_done]:
            missing.update(range(start, min(start + batch_size, len(indices))))
        for position in missing.difference(buffer.positions.tolist()):
            self.read_errors.add(f"{source.locate(int(indices[position]))}: unreadable before the restart")

        def read_batch(start: int) -> Views:
            return self.viewing.read(source, indices[start : start + batch_size].tolist())

        def encode_batch(views: Views) -> Tensor:
            return self.encode(extract or self.cls, views.pixels)

        self.compile_if_worthwhile(len(indices), batch_size)
        batches = self.load_each(read_batch, starts[buffer.batches_done :], description)
        for views, features in overlapped(encode_batch, batches, self.device):
            self.read_errors.update(views.problems)
            positions = starts[buffer.batches_done] + views.readable.nonzero()[:, 0]
            buffer.add_batch(positions, features[views.readable])
        return buffer.positions, buffer.features

    def resized(self, size: int) -> "Inference":
        return replace(self, viewing=_build_viewing(self.settings, self.backbone, size), cls_features={})

    def with_weights(self, stored: StoredBackbone) -> "Inference":
        """Loads other weights onto the same device. They get the same images and views."""
        encoder = Encoder(read_backbone(stored), self.device, self.encoder.dtype, self.encoder.gpu)
        return replace(self, stored=stored, encoder=encoder, cls_features={})

    def with_model(
        self, model: str, size: int | None, network: str = "teacher", heads: int | None = None, reopens: bool = False
    ) -> "Inference":
        """Loads another model onto the same device.

        The open sources must suit that model too, unless the caller `reopens` them with the result's settings.
        """
        stored, notices = open_as_asked(model, network, heads)
        say(*notices)
        if stored.spec.channels != self.stored.spec.channels:
            raise UserError(f"{model} takes {stored.spec.channels} channels, and {self.settings.model} another number")

        settings = replace(self.settings, model=model, network=network)
        if reopens:
            requested = replace(settings, data=self.requested_data)
            settings.data = data_settings_for_model(requested, stored.reading.or_else(self.stored.reading))
        backbone = read_backbone(stored)
        other = replace(
            self,
            settings=settings,
            stored=stored,
            viewing=_build_viewing(settings, backbone, size),
            encoder=Encoder(backbone, self.device, self.encoder.dtype, self.encoder.gpu),
            source_readings={},
            cls_features={},
        )
        if not reopens:
            for override, reading in self.source_readings.items():
                other.register_source(override, reading)
        return other

    def describe(self) -> dict[str, Any]:
        """Returns the entries that name the model in stored features and scores."""
        return {
            "model": self.settings.model,
            "network": self.settings.network,
            "step": self.stored.step,
            "image_size": self.viewing.size,
        }

    def identity(self) -> str:
        """Returns a digest of the view, and of a sample of the weights. It does not depend on the model's path."""
        # Stored features carry this digest, so it must not change for the options that were added later.
        view = asdict(self.viewing)
        view["unit_range"] = False
        view["any_range"] = not self.settings.as_trained
        del view["needs_large_values"]
        for key in ("standardises", "rounds_down", "any_range"):
            if not view[key]:
                del view[key]

        digest = hashlib.sha256(repr(view).encode())
        if self.settings.heads and "heads" in self.stored.assumed:
            digest.update(b"%d heads" % self.settings.heads)
        for sample in self.encoder.weight_samples:
            digest.update(sample.numpy().tobytes())
        return digest.hexdigest()


def has_other_checksum(manifest: dict[str, Any], checksum: str) -> bool:
    """Shows the changes of weights that `Inference.identity` misses. Older releases stored no checksum."""
    return bool(manifest.get("checksum", checksum) != checksum)


def shared_process_group(settings: InferenceSettings) -> AbstractContextManager:
    """Starts a process group that outlives several `inference` contexts, one for each model."""
    world = World.from_environment()
    gpu = agreed_gpu(settings.device, world, "device", _TIMEOUT_S)
    return process_group(world, device_for(gpu, world), _TIMEOUT_S)


@contextmanager
def inference(
    settings: InferenceSettings,
    default_size: Callable[[StoredBackbone], int] | None = None,
    trains: bool = False,
    stored: StoredBackbone | None = None,
) -> Iterator[Inference]:
    """Starts the process group and loads the model, which is `stored` or else the one that the settings name.

    This fills `settings.data` in place from the model's training, so that callers record the settings in effect.
    """
    world = World.from_environment()
    gpu = agreed_gpu(settings.device, world, "device", _TIMEOUT_S)
    device = device_for(gpu, world)
    dtype, precision_notices = dtype_for(settings.precision, gpu)
    workers = usual_workers(settings.workers, world, on_gpu=gpu is not None)
    with process_group(world, device, _TIMEOUT_S):
        say(*precision_notices)
        if stored is None:
            resolve_on_main_rank(settings.model)
            stored, model_notices = open_as_asked(settings.model, settings.network, settings.heads)
            say(*model_notices)
        requested_data = settings.data
        settings.data = data_settings_for_model(settings, stored.reading)

        backbone = read_backbone(stored)
        # The checksum is cached now, because a running job may soon delete the checkpoint.
        on_main_rank_patiently(lambda: stored.checksum)
        size = settings.image_size
        if size is None and default_size:
            size = default_size(stored)
        viewing = _build_viewing(settings, backbone, size)
        batch_bytes = settings.batch * stored.spec.channels * viewing.size**2
        check_shared_memory(batch_bytes, workers.count, world.local_size, "workers")
        encoder = Encoder(backbone, device, dtype, gpu, trains)
        try:
            yield Inference(settings, stored, encoder, viewing, world, device, workers, requested_data=requested_data)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"out of memory; try a smaller batch than {settings.batch}, step_batch or image_size"
            ) from error


def _build_viewing(settings: InferenceSettings, backbone: Backbone, size: int | None) -> Viewing:
    spec = backbone.spec
    size = size or backbone.image_size
    patch = spec.patch_size
    if size < spec.least_side or (spec.embeds_patches and size % patch):
        valid_size = max(round(size / patch) * patch, spec.least_side)
        raise UserError(f"image_size={size} must be a multiple of this model's {patch} px patch, such as {valid_size}")
    viewing = Viewing.of_backbone(backbone, size, settings.crop_share)
    viewing = replace(viewing, max_pixels=settings.data.max_pixels)
    if settings.as_trained:
        return viewing
    return replace(viewing, unit_range=False, needs_large_values=False)


def stored_steps(run: RunFolder, network: str) -> dict[int, Path]:
    """Returns the snapshots and checkpoints of a run that hold `network`, in the order of their steps."""
    paths = {step: run.checkpoint_path(step) for step in run.checkpoint_steps()}
    if network == "teacher":  # A snapshot holds no other network.
        paths |= {step: run.snapshot_path(step) for step in run.snapshot_steps()}
    return dict(sorted(paths.items()))


def say(*lines: str) -> None:
    """Prints on the main rank. Bytes of a file name that are not valid text are escaped."""
    if not is_main():
        return
    for line in lines:
        print(os.fsencode(line).decode(errors="backslashreplace"), file=sys.stdout, flush=True)

"""Opens a `model=`, which may be a run, a checkpoint, a folder or file of weights, a hub id, or a loaded module."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch

from dinotrain.distributed.calls import on_all_ranks, on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.interop import hub
from dinotrain.interop.files.sharded import is_sharded, newest_sharded
from dinotrain.interop.model_folder import CONFIG_FILE, PROCESSOR_FILE, refuse_adapter
from dinotrain.interop.trainer_folder import SHARDED_TEACHER_FOLDER, TEACHER_FILE
from dinotrain.kernels.fuse import fuse_backbone
from dinotrain.models.backbone import Backbone
from dinotrain.models.network import build_backbone
from dinotrain.runs.best import resolve_best
from dinotrain.runs.checkpoint import MANIFEST as CHECKPOINT_MANIFEST
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import located
from dinotrain.utils.in_memory import held_names
from dinotrain.utils.torch_internals import to_empty
from dinotrain.weights.folder import MANIFEST, read_folder
from dinotrain.weights.loaded import is_loaded, open_loaded
from dinotrain.weights.stored_backbone import StoredBackbone, changed_by
from dinotrain.weights.third_party import open_third_party


def open_backbone(model: str | PathLike[str], network: str = "teacher", heads: int | None = None) -> StoredBackbone:
    """A run folder gives its newest weights. `heads` applies if no file states the number of attention heads."""
    name = str(model)
    if is_loaded(name):
        return open_loaded(name, network)
    path = resolve_best(located(model))
    refuse_adapter(path, name)
    if path.name in ("model.safetensors", "model.pth") and (path.parent / MANIFEST).exists():
        path = path.parent  # the folder's manifest describes that file

    if stored := _open_native(path, name, network):
        return stored
    if path.exists():
        return _open_local_third_party(path, name, network, heads)
    if not hub.is_hub_id(name):
        raise UserError(f"{path} does not exist")
    return _open_from_hub(name, network, heads)


def _open_native(path: Path, name: str, network: str) -> StoredBackbone | None:
    """Opens what dinotrain wrote: a run, a checkpoint or a folder of weights. Returns None for anything else."""
    run = RunFolder(path)
    checkpoint = find_checkpoint(path)
    if checkpoint and network != "teacher":
        return in_checkpoint(checkpoint, network)
    if checkpoint and changed_by(checkpoint):
        return _newest_plain_weights(run, checkpoint)

    folders = [path]
    if not _is_backbone_folder_outdated(run, checkpoint):  # opening it would download it, if the run is remote
        folders.append(run.backbone)
    candidates = [read_folder(folder) for folder in folders if (folder / MANIFEST).exists()]
    if checkpoint:
        candidates.append(StoredBackbone.in_checkpoint(checkpoint))
    if candidates and network != "teacher":
        raise UserError(f"{name} holds one network; network={network} needs a checkpoint, or a run with one")
    return max(candidates, key=lambda stored: stored.step, default=None)


def _is_backbone_folder_outdated(run: RunFolder, checkpoint: Checkpoint | None) -> bool:
    if checkpoint is None:
        return False
    backbone_step = run.backbone_step()
    return bool(backbone_step and backbone_step < checkpoint.step)


def _newest_plain_weights(run: RunFolder, checkpoint: Checkpoint) -> StoredBackbone:
    """The newest snapshot or `backbone/` of a run whose checkpoints cannot be read without its `Model` plug-in."""
    folders = {step: run.snapshot_path(step) for step in run.snapshot_steps()}
    folders[run.backbone_step() or 0] = run.backbone
    step = max(folders)
    if step == 0:  # there is none, so this raises the error that names the plug-in
        return StoredBackbone.in_checkpoint(checkpoint)
    stored = read_folder(folders[step])
    if step >= checkpoint.step:
        return stored
    note = f"using step {step:,}, since its newer checkpoint at step {checkpoint.step:,} needs a plug-in to be read"
    return replace(stored, notes=[note])


def _open_local_third_party(path: Path, name: str, network: str, heads: int | None) -> StoredBackbone:
    if (path / CONFIG_FILE).exists():
        stored = open_third_party(path, name, heads, network)
        if hub_id := hub.id_of_cached_folder(path):
            _refuse_assumed_normalisation(stored, hub_id)
        return stored
    path = _official_checkpoint_in(path) or path
    if path.is_file() or is_sharded(path):
        return open_third_party(path, name, heads, network)
    raise _no_backbone_error(path)


def _official_checkpoint_in(folder: Path) -> Path | None:
    """`folder` may be an official trainer's output folder, or our export for the official code."""
    if newest := newest_sharded(folder):
        return newest
    for name in (TEACHER_FILE, SHARDED_TEACHER_FOLDER):
        if (folder / name).exists():
            return folder / name
    return None


def _no_backbone_error(folder: Path) -> UserError:
    inner_runs = [manifest.parent for manifest in sorted(folder.glob("*/run.json"))]
    students = [run for run in inner_runs if run != RunFolder(folder).teacher_heads]
    if students:
        return UserError(f"{folder} holds several runs; name one, such as {students[0]}")
    return UserError(f"{folder} is not a backbone folder, a checkpoint or a run folder with one")


def _open_from_hub(hub_id: str, network: str, heads: int | None) -> StoredBackbone:
    folder = hub.download(hub_id)
    refuse_adapter(folder, hub_id)
    stored = open_third_party(folder, hub_id, heads, network)
    _refuse_assumed_normalisation(stored, hub_id)
    return stored


def _refuse_assumed_normalisation(stored: StoredBackbone, hub_id: str) -> None:
    if "normalisation" in stored.assumed:
        raise UserError(
            f"{hub_id} does not state its normalisation. Fetch it with `hf download {hub_id} --local-dir FOLDER`, "
            f"write its image_mean and image_std into FOLDER/{PROCESSOR_FILE}, and name that folder"
        )


def open_as_asked(
    model: str | PathLike[str], network: str, heads: int | None, with_heads: bool = False
) -> tuple[StoredBackbone, list[str]]:
    """Like `open_backbone`, but refuses a `heads` that the files contradict. Also returns lines to show the user.

    With `with_heads`, a run gives its checkpoint, because its `backbone/` has no projection heads.
    """
    checkpoint = find_checkpoint(located(model)) if with_heads else None
    stored = in_checkpoint(checkpoint, network) if checkpoint else open_backbone(model, network, heads)
    if heads is None:
        return stored, stored.remarks(str(model))
    stored_heads = stored.spec.heads if stored.spec.has_attention else None
    if stored_heads != heads:
        raise UserError(f"{model} says that it has {stored_heads or 'no'} attention heads; leave out heads={heads}")
    return stored, stored.remarks(str(model), "heads")


def find_checkpoint(path: Path) -> Checkpoint | None:
    """Opens `path` if it is a checkpoint, or the newest checkpoint if it is a run."""
    if (path / CHECKPOINT_MANIFEST).exists():
        return Checkpoint.open(path)
    paths = RunFolder(path).checkpoint_paths()
    return Checkpoint.open(paths[-1]) if paths else None


def in_checkpoint(checkpoint: Checkpoint, network: str) -> StoredBackbone:
    """`network` is the user's word for it: `teacher` or `student`."""
    if network not in ("teacher", "student"):
        raise UserError(f"{checkpoint.path} has no network {network!r}; give network=teacher or network=student")
    return StoredBackbone.in_checkpoint(checkpoint, "ema" if network == "teacher" else network)


@contextmanager
def choosing_by(key: str) -> Iterator[None]:
    """Rewords errors for a command in which the setting `key` chooses the network, and which has no `heads=`."""
    try:
        yield
    except UserError as error:
        has_model_architecture = key.startswith(("init.", "gram."))
        heads_advice = "give model.heads=" if has_model_architecture else "first export it with heads="
        message = str(error).replace(" network=", f" {key}=").replace("give heads=", heads_advice)
        error.args = (message,)
        raise


def resolve_on_main_rank(model: str) -> None:
    """If `model` is a hub id, the main rank downloads it and fixes its commit. Every rank calls this before opening."""

    def download() -> None:
        if hub.is_hub_id(model):
            hub.download(model)

    _require_same_objects()
    on_main_rank_patiently(download)
    hub.follow_main_rank()


def _require_same_objects() -> None:
    """The names of the modules and lists that a Python call was given are digests, so the ranks can compare them."""
    if not held_names():
        return
    main_names, *other_names = on_all_ranks(held_names)
    for rank, names in enumerate(other_names, 1):
        if names != main_names:
            raise UserError(
                f"ranks 0 and {rank} were given different objects ({' and '.join(sorted(names ^ main_names))}); "
                "give every rank the same weights and the whole list of paths, which dinotrain then divides"
            )


def read_backbone(stored: StoredBackbone) -> Backbone:
    """Builds the module on the CPU, ready for inference, with the description of its input as attributes."""
    if stored.checkpoint:
        stored.checkpoint.verify()
    with torch.device("meta"):
        backbone = build_backbone(stored.spec)
    to_empty(backbone, "cpu")
    stored.load_into(backbone)
    fuse_backbone(backbone)
    backbone.mean = tuple(stored.mean)
    backbone.std = tuple(stored.std)
    backbone.image_size = stored.image_size
    backbone.standardises = stored.standardises
    backbone.unit_range = stored.has_unit_range
    backbone.reading = stored.reading
    backbone.crop_rounds_down = stored.crop_rounds_down
    backbone.register_forward_pre_hook(_check_images)
    return backbone.eval()


def _check_images(backbone: Backbone, arguments: tuple[torch.Tensor, ...]) -> None:
    """Users' pickled backbones refer to this hook by its module and name, so it must keep both."""
    if not arguments:  # the images were passed by keyword
        return
    images = arguments[0]
    spec = backbone.spec
    if images.ndim != 4 or images.shape[1] != spec.channels or min(images.shape[2:]) < spec.least_side:
        expected = f"[N, {spec.channels}, H, W] with sides of at least {spec.least_side}"
        raise ValueError(f"images must be {expected}, not {list(images.shape)}")
    if not images.is_floating_point():
        raise ValueError(f"images must be floats normalised with .mean and .std, not {images.dtype}")

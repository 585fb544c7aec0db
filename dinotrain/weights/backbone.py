"""From a `model=` to a backbone that is ready for inference."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch

from dinotrain.distributed.calls import on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.interop import foreign, hub
from dinotrain.interop.sharded import is_sharded, newest_sharded
from dinotrain.models.backbone import Backbone
from dinotrain.models.network import build_backbone
from dinotrain.runs import checkpoint
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import located
from dinotrain.utils.torch_internals import to_empty
from dinotrain.weights import folder
from dinotrain.weights.stored import StoredBackbone, changed_by


def open_backbone(model: str | PathLike[str], network: str = "teacher", heads: int | None = None) -> StoredBackbone:
    """Of a run folder, the newest weights. `heads` counts for a file that does not say how many it has."""
    path = located(model)
    _refuse_adapter(path, str(model))
    if path.name in ("model.safetensors", "model.pth") and (path.parent / folder.MANIFEST).exists():
        path = path.parent  # which has its settings
    run = RunFolder(path)
    saved = find_checkpoint(path)
    if saved and network != "teacher":
        return in_checkpoint(saved, network)
    if saved and changed_by(saved) and (exported := _newest_export(run, saved)):
        return exported
    is_outdated = saved and saved.step > (run.backbone_step() or saved.step)  # which spares its download
    folders = [path] if is_outdated else [path, run.backbone]
    found = [folder.read_folder(one) for one in folders if (one / folder.MANIFEST).exists()]
    if found := found + ([StoredBackbone.in_checkpoint(saved)] if saved else []):
        if network != "teacher":
            raise UserError(f"{model} holds one network; network={network} needs a checkpoint, or a run with one")
        return max(found, key=lambda stored: stored.step)
    if not (path / foreign.SETTINGS).exists():  # an official output folder, or an export for the official code
        teachers = (path / name for name in ("teacher_checkpoint.pth", "sharded_teacher_checkpoint"))
        path = newest_sharded(path) or next(filter(Path.exists, teachers), path)
    if path.is_file() or (path / foreign.SETTINGS).exists() or is_sharded(path):
        stored = foreign.read_foreign(path, str(model), heads, network)
        if (path / foreign.SETTINGS).exists() and (name := hub.name_of_snapshot(path)):
            _refuse_assumed_normalisation(stored, name)
        return stored
    if students := [one.parent for one in sorted(path.glob("*/run.json")) if one.parent != run.teacher_heads]:
        raise UserError(f"{path} holds several runs; name one, such as {students[0]}")
    if path.exists():
        raise UserError(f"{path} is not a backbone folder, a checkpoint or a run folder with one")
    if not _is_hub_name(str(model)):
        raise UserError(f"{path} does not exist")
    return _from_hub(str(model), network, heads)


def _from_hub(name: str, network: str, heads: int | None) -> StoredBackbone:
    cached = hub.download(name)
    _refuse_adapter(cached, name)
    stored = foreign.read_foreign(cached, name, heads, network)
    _refuse_assumed_normalisation(stored, name)
    return stored


def _refuse_assumed_normalisation(stored: StoredBackbone, name: str) -> None:
    if "normalisation" in stored.assumed:
        raise UserError(
            f"{name} does not state its normalisation. Fetch it with `hf download {name} --local-dir FOLDER`, write "
            f"its image_mean and image_std into FOLDER/{hub.PROCESSOR}, and name that folder"
        )


def _refuse_adapter(path: Path, name: str) -> None:
    """transformers applies an adapter that lies beside a model, so the base alone would be another model."""
    if (path / hub.ADAPTER).exists() or (path.stem == "adapter_model" and path.is_file()):
        raise hub.adapter_error(name)


def _newest_export(run: RunFolder, saved: Checkpoint) -> StoredBackbone | None:
    """Of a run whose checkpoints only its `Model` plug-in can turn into a plain backbone."""
    folders = {step: run.snapshot_path(step) for step in run.snapshot_steps()} | {
        run.backbone_step() or 0: run.backbone
    }
    if not (step := max(folders)):
        return None
    older = f"using step {step:,}, since its newer checkpoint at step {saved.step:,} needs a plug-in to be read"
    return replace(folder.read_folder(folders[step]), notes=[older] * (step < saved.step))


def open_as_asked(
    model: str | PathLike[str], network: str, heads: int | None, with_heads: bool = False
) -> tuple[StoredBackbone, list[str]]:
    """For a user's own `heads=`, which is obeyed or refused. It also returns lines to show."""
    saved = find_checkpoint(located(model)) if with_heads else None  # a run's backbone/ has none
    stored = in_checkpoint(saved, network) if saved else open_backbone(model, network, heads)
    if heads is not None and not (stored.spec.has_attention and stored.spec.heads == heads):
        own = stored.spec.heads if stored.spec.has_attention else "no"
        raise UserError(f"{model} says that it has {own} attention heads; leave out heads={heads}")
    return stored, stored.remarks(str(model), *["heads"] * (heads is not None))


def in_checkpoint(saved: Checkpoint, network: str) -> StoredBackbone:
    if network not in ("teacher", "student"):
        raise UserError(f"{saved.path} has no network {network!r}; give network=teacher or network=student")
    return StoredBackbone.in_checkpoint(saved, "ema" if network == "teacher" else network)


@contextmanager
def choosing_by(key: str) -> Iterator[None]:
    """Within, a message names that setting in place of `network=`, and what stands for `heads=` beside it."""
    try:
        yield
    except UserError as error:
        heads = "give model.heads=" if key.startswith(("init.", "gram.")) else "first export it with heads="
        error.args = (str(error).replace(" network=", f" {key}=").replace("give heads=", heads),)
        raise


def resolve_on_main_rank(model: str) -> None:
    """Every rank calls it, before all of them open `model`."""
    on_main_rank_patiently(lambda: _is_hub_name(model) and hub.download(model))
    hub.follow_main_rank()


def _is_hub_name(model: str) -> bool:
    """A mistyped path into a folder that exists is not sent to the hub."""
    path = Path(model)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) or path.parent.exists():
        return False
    return path.parent.name != "runs" and path.suffix not in (".pth", ".pt", ".bin", ".safetensors")


def find_checkpoint(path: Path) -> Checkpoint | None:
    """`path` itself, or the newest checkpoint of that run."""
    paths = [path] if (path / checkpoint.MANIFEST).exists() else RunFolder(path).checkpoint_paths()
    return Checkpoint.open(paths[-1]) if paths else None


def read_backbone(stored: StoredBackbone) -> Backbone:
    if stored.checkpoint:
        stored.checkpoint.verify()
    with torch.device("meta"):
        backbone = build_backbone(stored.spec)
    to_empty(backbone, "cpu")
    stored.load_into(backbone)
    backbone.mean, backbone.std, backbone.image_size = tuple(stored.mean), tuple(stored.std), stored.image_size
    backbone.standardises = stored.standardises
    backbone.unit_range = stored.has_unit_range
    backbone.reading = stored.reading
    backbone.crop_rounds_down = stored.crop_rounds_down
    backbone.register_forward_pre_hook(_check_images)
    return backbone.eval()


def _check_images(backbone: Backbone, arguments: tuple[torch.Tensor, ...]) -> None:
    spec = backbone.spec
    for images in arguments[:1]:
        if images.ndim != 4 or images.shape[1] != spec.channels or min(images.shape[2:]) < spec.least_side:
            wanted = f"[N, {spec.channels}, H, W] with sides of at least {spec.least_side}"
            raise ValueError(f"images must be {wanted}, not {list(images.shape)}")
        if not images.is_floating_point():
            raise ValueError(f"images must be floats normalised with .mean and .std, not {images.dtype}")

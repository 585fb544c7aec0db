"""`dinotrain export`: a backbone for another library, checked against its source and described by a model card."""

import importlib.util
import logging
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.tools import ExportSettings
from dinotrain.errors import UserError, warning
from dinotrain.interop.export.model_card import model_card, recorded_scores
from dinotrain.interop.hub import CARD
from dinotrain.interop.layouts.tensor_layout import shapes_of
from dinotrain.interop.official.teacher_export import SETTINGS_FILE, TEACHER_FILE, write_teacher
from dinotrain.interop.processors import processor_obstacle
from dinotrain.models.network import build_backbone
from dinotrain.runs.remote import located
from dinotrain.utils.files import STAGING, fresh_staging_folder, publish_folder, staging_path, write_text
from dinotrain.weights.backbone import open_as_asked
from dinotrain.weights.folder import LAYOUTS, MANIFEST, TRAINING_FILE, as_written, weights_file, write_folder
from dinotrain.weights.heads import head_shapes
from dinotrain.weights.stored_backbone import StoredBackbone, streaming
from dinotrain.weights.third_party import read_foreign

_TOLERANCE = 1e-4
_TEACHER = "official_teacher"
_MOST_BYTES_LOADED = 3 << 29  # a larger model is checked block by block, with our own reader
_MOST_PATCHES = 128  # along a side; the check runs the model at that size, on a CPU
_LIBRARIES = {"huggingface": "transformers", "timm": "timm"}

Forward = Callable[[Tensor], Tensor]  # images to [N, 1 + P, D]


def export(settings: ExportSettings) -> list[str]:
    """Returns lines for the user. The folder gets its name only after the check."""
    out, kind = Path(settings.out).expanduser().absolute(), settings.format
    if out.exists() and (out.is_file() or any(entry.name not in (STAGING, "lost+found") for entry in out.iterdir())):
        raise UserError(f"out={settings.out} is not an empty folder; choose another")
    dtype = torch.bfloat16 if settings.dtype == "bf16" else torch.float32
    with ExitStack() as held:
        stored, remarks = open_as_asked(settings.model, settings.network, settings.heads, kind == _TEACHER)
        if stored.checkpoint:
            pinned = held.enter_context(stored.checkpoint.pinned())
            pinned.verify()
            stored = StoredBackbone.in_checkpoint(pinned, stored.network)
        stored = replace(stored, image_size=_stated_size(stored, settings.image_size))
        if kind != _TEACHER and (obstacle := processor_obstacle(stored)):
            remarks.append(f"only dinotrain.preprocessing gives this model its pixels, since {obstacle}")
        LAYOUTS["official" if kind == _TEACHER else kind](stored.spec)
        fresh_staging_folder(out)
        held.callback(shutil.rmtree, staging_path(out), ignore_errors=True)
        if kind == _TEACHER:
            lines = [*remarks, *_write_teacher(staging_path(out), stored, settings, dtype)]
            publish_folder(out)
            return [*lines, f"wrote {out / TEACHER_FILE} and its {SETTINGS_FILE}"]
        layout = write_folder(staging_path(out), stored, kind, dtype)
        with _quiet_libraries():
            lines = [*remarks, *_check(stored, staging_path(out), kind, dtype)]
        if left_out := layout.left_out():
            lines.append(f"{', '.join(left_out)}: only training needs them, so they are set apart in {TRAINING_FILE}")
        scores = recorded_scores(located(settings.model), stored.step) if settings.network == "teacher" else {}
        write_text(staging_path(out) / CARD, model_card(stored, kind, settings.dtype, scores, lines))
        publish_folder(out)
    return [*lines, f"wrote {out}; its {MANIFEST} also lets dinotrain open it exactly as the source"]


@torch.no_grad()
def _write_teacher(folder: Path, source: StoredBackbone, settings: ExportSettings, dtype: torch.dtype) -> list[str]:
    if settings.image_size and source.spec.has_table:
        raise UserError(f"format={_TEACHER} keeps the position table as it was trained; leave out image_size=")
    caveats = write_teacher(folder, source, settings.model, dtype)
    written = read_foreign(folder / TEACHER_FILE, TEACHER_FILE, source.spec.heads)
    assert source.heads and written.heads
    pairs = [
        (source.get, written.get, name) for name in sorted(shapes_of(source.spec).keys() & shapes_of(written.spec))
    ]
    pairs += [(source.heads.get, written.heads.get, name) for name in head_shapes(source.spec.dim, written.heads.spec)]
    for ours, theirs, name in pairs:
        is_masked = name.endswith("qkv.bias") and source.spec.qkv_bias == "masked_key" and source.spec.has_table
        if not is_masked and not torch.equal(ours(name).to(dtype), theirs(name)):
            raise UserError(f"nothing was written: read back, {name} differs from the source's")
    return [*map(warning, caveats), f"read back, all {len(pairs)} tensors are the source's"]


def _stated_size(stored: StoredBackbone, given: int | None) -> int:
    spec = stored.spec
    unit, size = spec.patch_size if spec.embeds_patches else 1, given or stored.image_size
    fitting = max(round(size / unit) * unit, spec.least_side)
    if given and given != fitting:
        need = f"a multiple of this model's {unit} px patch" if spec.embeds_patches else "at least this model's stride"
        raise UserError(f"image_size={given} must be {need}, such as {fitting}")
    if given and given > (most := _MOST_PATCHES * spec.stride):
        raise UserError(f"image_size={given} must be at most {most}, which is {_MOST_PATCHES} patches a side")
    return fitting


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Importing them makes PyTorch log about their own deprecations. What matters, the check finds."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@torch.no_grad()
def _check(source: StoredBackbone, folder: Path, kind: str, dtype: torch.dtype) -> list[str]:
    spec = source.spec if source.spec.embeds_patches else replace(source.spec, patch_size=source.spec.stride)
    source = replace(source, spec=spec)
    size, patch, written = source.image_size, spec.patch_size, as_written(source, kind)
    side, rng = min(size, 256) // patch // 2, torch.Generator().manual_seed(0)
    own, other = (
        torch.randn(1, spec.channels, *sides, generator=rng)
        for sides in ((size, size), ((side + 1) * patch, (side + 2) * patch))
    )
    reader, result = _as_the_library_reads(folder, kind, spec)
    exact = _streamed(source)
    rounded = (
        exact if dtype == torch.float32 else _streamed(replace(written, get=lambda name: written.get(name).to(dtype)))
    )
    found = result(own)
    at_own = _difference(found, rounded(own))
    at_other = _difference(result(other), (rounded if written.spec == spec else exact)(other))
    # timm adds the table's first row to the CLS token before it is rounded.
    if not at_own <= (_TOLERANCE if dtype == torch.float32 or kind != "timm" else 100 * _TOLERANCE):
        raise UserError(
            f"nothing was written: read with {reader}, the features differ from the source's by {at_own:.1e}"
        )
    lines = [
        f"read with {reader}, the features differ from the source's by {at_own:.1e} of the largest at "
        f"{own.shape[2]} px, and by {at_other:.1e} at {other.shape[2]} × {other.shape[3]} px"
    ]
    if written.spec != spec:
        lines.append(f"the position table is written for {size} px, and the trained one is kept in {TRAINING_FILE}")
    if spec.has_table and at_other > _TOLERANCE:
        lines.append(
            f"away from {size} px, the position table is resized by another rule there; image_size= sets another"
        )
    if dtype != torch.float32:
        lines.append(f"rounding the weights to bf16 moves them by {_difference(found, exact(own)):.1e}")
    return lines


def _difference(found: Tensor, wanted: Tensor) -> float:
    return float((found - wanted).abs().max() / wanted.abs().max())


def _streamed(stored: StoredBackbone) -> Forward:
    with torch.device("meta"):
        backbone = build_backbone(stored.spec)
    streaming(stored, backbone)

    def forward(images: Tensor) -> Tensor:
        cls, patches = backbone(images)
        return torch.cat([cls[:, None], patches], 1)

    return forward


def _as_the_library_reads(folder: Path, kind: str, spec: BackboneSpec) -> tuple[str, Forward]:
    library, file = _LIBRARIES.get(kind), folder / weights_file(kind)
    stored = read_foreign(folder if library else file, folder.name, spec.heads)
    if not library:  # the official code takes it from the model's name, as it does the heads
        stored = replace(stored, spec=replace(stored.spec, norm_eps=spec.norm_eps))
    if library and importlib.util.find_spec(library) and file.stat().st_size <= _MOST_BYTES_LOADED:
        return library, (with_transformers if kind == "huggingface" else with_timm)(folder)
    return f"dinotrain's reader of {kind} files", _streamed(stored)


def with_transformers(folder: Path | str) -> Forward:
    from transformers import AutoModel
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    model, report = AutoModel.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        raise UserError(f"transformers misses {', '.join(sorted(report['missing_keys']))}")
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    registers = getattr(model.config, "num_register_tokens", 0)
    return lambda images: _tokens(model(images, **options).last_hidden_state, registers)


def with_timm(folder: Path) -> Forward:
    import timm

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    norm = getattr(getattr(model, "head", None), "norm", torch.nn.Identity())  # ConvNeXt's last norm lies in its head

    def forward(images: Tensor) -> Tensor:
        tokens = _tokens(model.forward_features(images), getattr(model, "num_prefix_tokens", 1) - 1)
        return norm(tokens.mT[..., None])[..., 0].mT

    return forward


def _tokens(output: Tensor, registers: int) -> Tensor:
    if output.ndim == 4:
        return torch.cat([output.mean((2, 3))[:, None], output.flatten(2).mT], 1)
    return torch.cat([output[:, :1], output[:, 1 + registers :]], 1)

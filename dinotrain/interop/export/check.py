"""Reads an export back, and compares it with its source."""

import importlib.util
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.inference.heads.folder import StoredHead
from dinotrain.inference.heads.image_level import LinearHead
from dinotrain.interop.export import runners
from dinotrain.interop.export.runners import Forward, run_block_by_block
from dinotrain.interop.files.tensor_files import read_tensors
from dinotrain.interop.layouts.classifiers import Classifier
from dinotrain.interop.layouts.official_heads import head_shapes
from dinotrain.interop.layouts.specs import shapes_of
from dinotrain.weights.folder import TRAINING_FILE, shrinks_table, weights_file, with_table_for_library
from dinotrain.weights.stored_backbone import StoredBackbone
from dinotrain.weights.third_party import open_third_party

TOLERANCE = 1e-4  # relative to the largest feature
_MAX_LIBRARY_BYTES = 3 << 29  # a larger model is checked block by block, with our own reader
_FEATURE_ROUNDING = 1e-6  # by this share, two float32 implementations of a backbone differ in each feature


class _Library(NamedTuple):
    name: str
    load: Callable[[Path], Forward]
    logits: Callable[[Path, Tensor], Tensor]


_LIBRARIES = {
    "huggingface": _Library("transformers", runners.with_transformers, runners.logits_with_transformers),
    "timm": _Library("timm", runners.with_timm, runners.logits_with_timm),
}


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Other libraries make PyTorch log deprecations. The check itself finds any real problem."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled_level)


@torch.no_grad()
@quiet_libraries()
def check_features(source: StoredBackbone, folder: Path, layout_name: str, dtype: torch.dtype) -> list[str]:
    """Refuses an export whose features differ at the model's image size. Returns lines that report the differences."""
    if not source.spec.embeds_patches:  # the libraries do not resize a convolutional network's last feature map
        source = replace(source, spec=replace(source.spec, patch_size=source.spec.stride))
    size = source.image_size
    for_library = with_table_for_library(source, layout_name)
    is_table_resized = for_library.spec != source.spec
    is_rounded = dtype != torch.float32

    reader_name, run_export = _open_export(folder, layout_name, source.spec)
    run_source = run_block_by_block(source)
    run_rounded = run_source
    if is_rounded:
        run_rounded = run_block_by_block(replace(for_library, get=lambda name: for_library.get(name).to(dtype)))

    square, oblong = _test_images(source)
    features = run_export(square)
    square_error = relative_error(features, run_rounded(square))
    oblong_reference = run_source(oblong) if is_table_resized else run_rounded(oblong)
    oblong_error = relative_error(run_export(oblong), oblong_reference)
    # For timm, the table's first row is added to the CLS token before rounding, so its rounding differs.
    tolerance = 100 * TOLERANCE if is_rounded and layout_name == "timm" else TOLERANCE
    finding = f"read with {reader_name}, the features differ from the source's by {square_error:.1e}"
    if not square_error <= tolerance:  # also refuses NaN
        raise UserError(f"nothing was written: {finding}")

    height, width = oblong.shape[2:]
    lines = [f"{finding} of the largest at {size} px, and by {oblong_error:.1e} at {height} × {width} px"]
    if is_table_resized:
        lines.append(f"the position table is written for {size} px, and the trained one is kept in {TRAINING_FILE}")
    if shrinks_table(source.spec, size, layout_name):
        lines.append(
            f"that library gets only {for_library.spec.table_grid} of the table's {source.spec.table_grid} positions "
            f"a side, so for images above {size} px, export again with their image_size="
        )
    if source.spec.has_table and oblong_error > TOLERANCE:
        lines.append(
            f"at sizes other than {size} px, the position table is resized by another rule in that library; "
            "image_size= chooses the size at which the features agree"
        )
    if is_rounded:
        lines.append(f"rounding the weights to bf16 moves them by {relative_error(features, run_source(square)):.1e}")
    return lines


def _test_images(source: StoredBackbone) -> tuple[Tensor, Tensor]:
    """Two random images: a square one of the model's size, and a smaller one that is not square."""
    size = source.image_size
    patch_size = source.spec.patch_size
    half_grid = min(size, 256) // patch_size // 2
    height = (half_grid + 1) * patch_size
    width = (half_grid + 2) * patch_size
    generator = torch.Generator().manual_seed(0)
    square = torch.randn(1, source.spec.channels, size, size, generator=generator)
    oblong = torch.randn(1, source.spec.channels, height, width, generator=generator)
    return square, oblong


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).abs().max() / expected.abs().max())


def _open_export(folder: Path, layout_name: str, spec: BackboneSpec) -> tuple[str, Forward]:
    """Loads the export with its library if possible, or else with our reader. Also returns the name of the one used."""
    file = folder / weights_file(layout_name)
    if layout_name in _LIBRARIES:
        stored = open_third_party(folder, folder.name, spec.heads)
        if library := _usable_library(folder, layout_name):
            return library.name, library.load(folder)
    else:
        # An official file states neither the heads nor the epsilon. The official code knows them by the model's name.
        stored = open_third_party(file, folder.name, spec.heads)
        stored = replace(stored, spec=replace(stored.spec, norm_eps=spec.norm_eps))
    return f"dinotrain's reader of {layout_name} files", run_block_by_block(stored)


def _usable_library(folder: Path, layout_name: str) -> _Library | None:
    library = _LIBRARIES[layout_name]
    is_small = (folder / weights_file(layout_name)).stat().st_size <= _MAX_LIBRARY_BYTES
    return library if is_small and importlib.util.find_spec(library.name) else None


@torch.no_grad()
@quiet_libraries()
def check_logits(
    source: StoredBackbone, head: StoredHead, classifier: Classifier, folder: Path, layout_name: str
) -> str:
    """Refuses a classifier whose logits differ from the head's. Returns a line that reports the difference."""
    module = head.module
    assert isinstance(module, LinearHead)
    images, _ = _test_images(source)
    tokens = run_block_by_block(source)(images)
    cls = tokens[:, 0]
    with_mean_patch = torch.cat([cls, tokens[:, 1:].mean(1)], 1)
    expected = module.logits(with_mean_patch if module.mean_patch else cls)

    layer_input = with_mean_patch if classifier.layout.reads_mean_patch else cls
    if library := _usable_library(folder, layout_name):
        reader_name = library.name
        found = library.logits(folder, images)
    else:
        reader_name = f"dinotrain's reader of {layout_name} files"
        written = read_tensors([folder / weights_file(layout_name)])
        found = F.linear(layer_input, *map(written.get, classifier.tensors()))

    # A head that standardises a nearly constant feature has large weights, which magnify that feature's last bits.
    rounding = _FEATURE_ROUNDING * F.linear(layer_input.abs(), classifier.weight.abs()).max() / expected.abs().max()
    error = relative_error(found, expected)
    finding = f"read with {reader_name}, the logits differ from the head's by {error:.1e} of the largest"
    if not error <= TOLERANCE + rounding:  # also refuses NaN
        raise UserError(f"nothing was written: {finding}")
    return finding


def check_teacher_tensors(source: StoredBackbone, file: Path, dtype: torch.dtype) -> int:
    """Refuses a teacher_checkpoint.pth whose tensors are not exactly the source's. Returns their number."""
    spec = source.spec
    written = open_third_party(file, file.name, spec.heads)
    assert source.heads and written.heads
    backbone_names = sorted(shapes_of(spec).keys() & shapes_of(written.spec).keys())
    head_names = list(head_shapes(spec.dim, written.heads.spec))

    def compare(name: str, expected: Tensor, found: Tensor) -> None:
        if not torch.equal(expected.to(dtype), found):
            raise UserError(f"nothing was written: read back, {name} differs from the source's")

    has_zeroed_key_bias = spec.qkv_bias == "masked_key" and spec.has_table  # DINOv2 cannot mask it
    for name in backbone_names:
        if not (has_zeroed_key_bias and name.endswith("qkv.bias")):
            compare(name, source.get(name), written.get(name))
    for name in head_names:
        compare(name, source.heads.get(name), written.heads.get(name))
    return len(backbone_names) + len(head_names)

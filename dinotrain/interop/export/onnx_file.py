"""Writes `model.onnx`, and checks it in onnxruntime."""

import importlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dinotrain.errors import UserError
from dinotrain.inference.heads.dense import DenseHead, SegmentationHead
from dinotrain.inference.heads.folder import StoredHead
from dinotrain.inference.heads.image_level import ImageHead
from dinotrain.interop.export.check import TOLERANCE, quiet_libraries, relative_error
from dinotrain.interop.export.onnx_graphs import Graph, build_graph, mask_values
from dinotrain.interop.layouts.huggingface import CROP_SHARE
from dinotrain.weights.backbone import read_backbone
from dinotrain.weights.stored_backbone import StoredBackbone

ONNX_FILE = "model.onnx"
_INPUT = "images"
_OPSET = 20  # the first with GELU
_MAX_INLINE_BYTES = 3 << 29  # An ONNX file holds at most 2 GiB, so larger weights get a file of their own.
_CHECKED_BATCHES = (1, 5)
_FATAL = 4  # as a level of onnxruntime's log


class WrittenOnnx(NamedTuple):
    outputs: dict[str, str]  # what each holds, by its name
    lines: list[str]


def require_onnx() -> None:
    for name in ("onnx", "onnxscript", "onnxruntime"):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise UserError(f"format=onnx needs {name}: pip install 'dinotrain[onnx]'") from error


@torch.no_grad()
@quiet_libraries()
def write_onnx(folder: Path, stored: StoredBackbone, head: StoredHead | None) -> WrittenOnnx:
    """Refuses a file whose outputs in onnxruntime differ from PyTorch's."""
    size = stored.image_size
    if stored.spec.has_table:  # ONNX has other rules for resizing, so the table is resized beforehand.
        stored = stored.with_table_grid(size // stored.spec.patch_size)
    graph = build_graph(read_backbone(stored), head.module if head else None)
    shape = (stored.spec.channels, size, size)
    has_own_weights_file = sum(tensor.nbytes for tensor in graph.state_dict().values()) > _MAX_INLINE_BYTES

    _save(folder / ONNX_FILE, graph, shape, _metadata(stored, head), has_own_weights_file)
    lines = [_check(folder / ONNX_FILE, graph, shape)]
    if has_own_weights_file:
        lines.append(f"the weights are in {ONNX_FILE}.data, which must stay beside {ONNX_FILE}")
    return WrittenOnnx(graph.outputs, lines)


def _save(file: Path, graph: Graph, shape: tuple[int, ...], metadata: dict[str, Any], external_data: bool) -> None:
    program = torch.onnx.export(
        graph,
        (torch.zeros(2, *shape),),  # an example of one image would fix the batch size
        input_names=[_INPUT],
        output_names=list(graph.outputs),
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    model = program.model
    _remove_tracing_records(model)
    for output in model.graph.outputs:
        assert output.name and output.shape
        output.doc_string = graph.outputs[output.name]
        output.shape = output.shape.copy()
        output.shape[0] = "batch"  # The exporter leaves the formula by which it was computed.
    model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    program.save(file, external_data=external_data)


def _remove_tracing_records(model: Any) -> None:
    """The exporter notes a stack trace with local paths on every node."""
    model.graph.metadata_props.clear()
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
        node.doc_string = None
        values.extend(node.outputs)
    for value in values:
        value.metadata_props.clear()


def _metadata(stored: StoredBackbone, head: StoredHead | None) -> dict[str, Any]:
    preprocessing: dict[str, Any] = {
        "image_size": stored.image_size,
        "crop_share": head.viewing.share if head else CROP_SHARE,
        "crop_rounds_down": stored.crop_rounds_down,
        "interpolation": "bicubic",
        "mean": None if stored.standardises else stored.mean,
        "std": None if stored.standardises else stored.std,
        "standardises": stored.standardises,
        "unit_range": stored.has_unit_range,
        "reading": asdict(stored.reading),
    }
    metadata: dict[str, Any] = {"preprocessing": preprocessing}
    if head is None:
        return metadata
    metadata["task"] = head.task
    if isinstance(head.module, ImageHead):
        metadata["names"] = head.module.names
    if isinstance(head.module, SegmentationHead):
        metadata["mask_values"] = mask_values(head.module)
    if isinstance(head.module, DenseHead):
        preprocessing |= {"crop_share": 1.0, "interpolation": "bilinear"}
    return metadata


def _check(file: Path, graph: Graph, shape: tuple[int, ...]) -> str:
    """Returns a line that reports the largest difference."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    options.intra_op_num_threads = torch.get_num_threads()  # by default, it takes cores that the job was not given
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    generator = torch.Generator().manual_seed(0)
    largest_error = 0.0
    for batch in _CHECKED_BATCHES:
        images = torch.randn(batch, *shape, generator=generator)
        arrays = session.run(list(graph.outputs), {_INPUT: images.numpy()})
        found = dict(zip(graph.outputs, map(torch.from_numpy, arrays), strict=True))
        for name, expected in graph.expected(images, found).items():
            error = _output_error(name, found[name], expected)
            if not error <= TOLERANCE:  # also refuses NaN
                raise UserError(f"nothing was written: in onnxruntime, `{name}` differs from PyTorch's by {error:.1e}")
            largest_error = max(largest_error, error)
    batches = " and ".join(map(str, _CHECKED_BATCHES))
    return (
        f"in onnxruntime, the outputs differ from PyTorch's by {largest_error:.1e} of the largest, "
        f"for {batches} images of {shape[-1]} px"
    )


def _output_error(name: str, found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return torch.inf
    if name in ("probabilities", "mask"):  # Their scale is known, and all their values may be 0.
        return float((found - expected).abs().max())
    return relative_error(found, expected)

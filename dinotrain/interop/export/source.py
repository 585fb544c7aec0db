"""Opens what an export is made from: a backbone, or the head of an evaluation together with its backbone."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dinotrain.config.schema.tools import ExportSettings
from dinotrain.errors import UserError, warning
from dinotrain.inference.heads.dense import DenseHead, dense_spec
from dinotrain.inference.heads.folder import StoredHead, has_head, read_head
from dinotrain.weights.backbone import open_as_asked
from dinotrain.weights.stored_backbone import StoredBackbone

_MAX_PATCHES = 128  # along a side, because the check runs the model at the stated size on a CPU


class ExportSource(NamedTuple):
    backbone: StoredBackbone
    head: StoredHead | None
    model: str  # where the backbone is
    network: str
    remarks: list[str]  # for the console only, because they may name local files


def open_source(settings: ExportSettings, with_projection_heads: bool) -> ExportSource:
    folder = Path(settings.model).expanduser()
    if has_head(folder):
        return _open_head(folder, settings)
    if settings.backbone:
        raise UserError(f"backbone= says where a head's backbone is, and {settings.model} holds no head; leave it out")
    stored, remarks = open_as_asked(settings.model, settings.network, settings.heads, with_projection_heads)
    return ExportSource(stored, None, settings.model, settings.network, remarks)


def _open_head(folder: Path, settings: ExportSettings) -> ExportSource:
    if settings.network != "teacher":
        raise UserError(f"the head in {folder} names its own network; leave out network={settings.network}")
    if settings.heads is not None:
        raise UserError(f"the head in {folder} describes its own backbone; leave out heads={settings.heads}")
    if settings.dtype != "float32":
        raise UserError(f"the head in {folder} learnt on weights that were not rounded; leave out dtype=bf16")
    head = read_head(folder)
    model, network = head.backbone.find(folder, settings.backbone)
    stored = head.open_backbone(model, network)
    if isinstance(head.module, DenseHead):
        stored = replace(stored, spec=dense_spec(stored.spec))
    return ExportSource(stored, head, model, network, [])


def choose_image_size(source: ExportSource, given: int | None) -> int:
    """A size that the user gave is obeyed or refused. The stored size is rounded to one that the model can take."""
    stored = source.backbone
    spec = stored.spec
    is_dense = source.head is not None and isinstance(source.head.module, DenseHead)
    nearest_valid = stored.valid_size(given or stored.image_size)
    if is_dense:  # Its outputs lie on the grid of patches, also for a convolutional network.
        nearest_valid = round(nearest_valid / spec.patch_size) * spec.patch_size
    if not given:
        return nearest_valid
    if given != nearest_valid:
        if spec.embeds_patches or (is_dense and given >= spec.least_side):
            requirement = f"a multiple of this model's {spec.patch_size} px patch"
        else:
            requirement = "at least this model's stride"
        raise UserError(f"image_size={given} must be {requirement}, such as {nearest_valid}")
    largest = _MAX_PATCHES * spec.stride
    if given > largest:
        raise UserError(f"image_size={given} must be at most {largest}, which is {_MAX_PATCHES} patches a side")
    return given


def head_warnings(head: StoredHead, image_size: int) -> list[str]:
    """The ways in which the export's answers differ from those that the evaluation scored."""
    lines = []
    if image_size != head.viewing.size:
        lines.append(f"the head learnt and was scored at {head.viewing.size} px, and this export takes {image_size} px")
    if head.pool:
        lines.append(f"the head learnt on the mean features of each {head.pool}, and this export takes single images")
    return [warning(line) for line in lines]

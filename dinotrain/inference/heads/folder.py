"""Reads and writes a head, as `head.json` and `head.safetensors` in the folder of its evaluation."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from dinotrain.config.reading import Reading
from dinotrain.errors import UserError
from dinotrain.inference.heads.backbone_reference import BackboneReference
from dinotrain.inference.heads.base import Head
from dinotrain.inference.heads.dense import DepthHead, SegmentationHead
from dinotrain.inference.heads.image_level import LinearHead, NeighbourHead
from dinotrain.inference.views import Viewing
from dinotrain.interop.files.tensor_files import write_tensors
from dinotrain.utils.files import read_manifest, write_manifest
from dinotrain.weights.stored_backbone import StoredBackbone

FORMAT = 1
MANIFEST = "head.json"
TENSORS = "head.safetensors"
_KINDS: dict[str, Callable[..., Head]] = {
    kind.KIND: kind for kind in (LinearHead, NeighbourHead, SegmentationHead, DepthHead)
}


@dataclass(frozen=True)
class StoredHead:
    """A head, with all that is needed to give it the features that it learnt on."""

    task: str
    module: Head
    backbone: BackboneReference
    viewing: Viewing
    reading: Reading
    plane: str | None = None  # as `data.scans.plane`
    pool: str | None = None  # the column over whose values the features were averaged
    image_side: int | None = None  # of a dense head: the largest shorter side among the validation images

    def open_backbone(self, model: str, network: str) -> StoredBackbone:
        """Opens what `backbone.find` has returned. The result describes its input as the head's was."""
        viewing = self.viewing
        stored = replace(
            self.backbone.open(model, network),
            mean=list(viewing.mean),
            std=list(viewing.std),
            image_size=viewing.size,
            unit_range=viewing.unit_range,
            standardises=viewing.standardises,
            crop_rounds_down=viewing.rounds_down,
            reading=self.reading,
        )
        # `find` has verified the checksum. Filling its cache saves hashing the weights again.
        vars(stored)["checksum"] = self.backbone.checksum
        return stored

    def identity(self) -> str:
        """Returns a digest of all that decides the predictions. It does not depend on any path."""
        entries = _entries(self) | {"backbone": self.backbone.checksum}
        return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def has_head(folder: Path) -> bool:
    """Whether the folder has a `head.json` that dinotrain wrote."""
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and content.keys() >= {"format", "task", "backbone"}


def write_head(folder: Path, head: StoredHead) -> None:
    """The manifest comes first, because it marks the other files as ours. Its checksum shows an interrupted write."""
    write_manifest(folder / MANIFEST, FORMAT, _entries(head))
    tensors = head.module.state_dict()
    write_tensors(folder / TENSORS, tensors, lambda name: tensors[name].cpu())


def read_head(folder: Path) -> StoredHead:
    """Returns the head on the CPU."""
    manifest = read_manifest(folder / MANIFEST, FORMAT)
    try:
        module = _KINDS[manifest["kind"]](**load_file(folder / TENSORS), **manifest["options"])
        head = StoredHead(
            manifest["task"],
            module,
            BackboneReference(**manifest["backbone"]),
            Viewing(**manifest["preprocessing"]),
            Reading(**manifest["reading"]),
            manifest["plane"],
            manifest["pool"],
            manifest["image_side"],
        )
        is_intact = _checksum(module) == manifest["checksum"]
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"the head in {folder} is damaged ({error}); run its `dinotrain eval` again") from error
    if not is_intact:
        raise UserError(f"the head in {folder} is damaged ({TENSORS} is altered); run its `dinotrain eval` again")
    return head


def _entries(head: StoredHead) -> dict[str, Any]:
    preprocessing = asdict(head.viewing)
    del preprocessing["max_pixels"]  # Each command has its own limit.
    return {
        "task": head.task,
        "kind": head.module.KIND,
        "options": head.module.options(),
        "checksum": _checksum(head.module),
        "preprocessing": preprocessing,
        "reading": asdict(head.reading),
        "plane": head.plane,
        "pool": head.pool,
        "image_side": head.image_side,
        "backbone": asdict(head.backbone),
    }


def _checksum(module: Head) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(module.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()

"""Lets a module from `load_backbone` stand for stored weights, under a name such as `loaded:3fa9c1d27b64e805`."""

import hashlib
import math
import re
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from dinotrain.errors import UserError
from dinotrain.interop.layouts.specs import shapes_of
from dinotrain.models.backbone import Backbone
from dinotrain.runs.history import Origin
from dinotrain.utils.in_memory import held, holding
from dinotrain.weights.stored_backbone import StoredBackbone

_NAME = re.compile(r"loaded:[0-9a-f]{16}")
# The module's attribute that says where it came from. It holds only built-in types, because users pickle the module.
_PROVENANCE = "_dinotrain_provenance"


def is_loaded(name: str) -> bool:
    """Whether a `model=` names a module that was passed in Python, and so has no files."""
    return _NAME.fullmatch(name) is not None


def open_loaded(name: str, network: str) -> StoredBackbone:
    stored = held(name)
    if stored is None:
        raise UserError(f"{name} was a module that an earlier Python call was given; pass that module again")
    if network != "teacher":
        raise UserError(f"a loaded backbone is one network; leave out network={network}, and give it to load_backbone")
    return stored


def record_provenance(backbone: Backbone, stored: StoredBackbone) -> None:
    """Notes on a new module the step and the lineage, whose licences an export of it must name."""
    vars(backbone)[_PROVENANCE] = {
        "step": stored.step,
        "lineage": [tuple(origin) for origin in stored.lineage],
        "checksum": _quick_checksum(backbone),
    }


def holding_backbone(backbone: Backbone, key: str) -> AbstractContextManager[str]:
    """Yields a name that `open_backbone` resolves. `backbone` has passed `plain_backbone`, and is only read."""
    stored = _as_stored(backbone, key)
    digest = hashlib.sha256(ascii((stored.spec, stored.pixel_entries())).encode())
    for name in shapes_of(stored.spec):
        digest.update(stored.get(name).numpy().data)
    return holding(f"loaded:{digest.hexdigest()[:16]}", stored)


def _as_stored(backbone: Backbone, key: str) -> StoredBackbone:
    weights = all_weights(backbone)

    def get(name: str) -> Tensor:
        return weights[name].detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)

    provenance = vars(backbone).get(_PROVENANCE, {})  # a module that an earlier release pickled has none
    lineage = [Origin(*origin) for origin in provenance.get("lineage", [])]
    if not provenance:
        lineage.append(Origin("a module of unknown origin"))
    elif provenance["checksum"] != _quick_checksum(backbone):
        lineage.append(Origin("changes to the loaded module"))

    std = _by_channel(backbone, "std", key)
    if min(std) <= 0:
        raise UserError(f"{key}.std must be above 0")
    if type(backbone.image_size) is not int or backbone.image_size < 1:
        raise UserError(f"{key}.image_size must be an int of at least 1")
    return StoredBackbone(
        backbone.spec,
        mean=_by_channel(backbone, "mean", key),
        std=std,
        image_size=backbone.image_size,
        step=provenance.get("step", 0),
        get=get,
        lineage=lineage,
        unit_range=bool(backbone.unit_range),
        standardises=bool(backbone.standardises),
        reading=backbone.reading,
        crop_rounds_down=bool(backbone.crop_rounds_down),
    )


def all_weights(backbone: Backbone) -> dict[str, Tensor]:
    """Unlike `named_weights`, this lists a tensor that the user has tied under each of its names."""
    weights: dict[str, Tensor] = dict(backbone.named_parameters(remove_duplicate=False))
    return weights | dict(backbone.named_buffers(remove_duplicate=False))


def _by_channel(backbone: Backbone, attribute: str, key: str) -> list[float]:
    """The user may have assigned other statistics, of any type."""
    given: Any = getattr(backbone, attribute)
    try:
        values = [float(value) for value in given]
    except (TypeError, ValueError):
        values = []
    if len(values) != backbone.spec.channels or not all(map(math.isfinite, values)):
        raise UserError(f"{key}.{attribute} must be {backbone.spec.channels} numbers, one for each channel")
    return values


def _quick_checksum(backbone: Backbone) -> int:
    """Sums the weights' bits, which is exact on every device, and quick enough for each `load_backbone`."""
    sums = [weight.detach().float().view(torch.int32).sum() for weight in all_weights(backbone).values()]
    return sum(map(int, sums))

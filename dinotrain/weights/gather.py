"""Writes the sharded backbone of a running job as a folder of weights, gathering one tensor at a time."""

import functools
from pathlib import Path

from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.distributed.calls import on_main_rank
from dinotrain.distributed.dtensors import whole
from dinotrain.distributed.ranks import is_main
from dinotrain.interop.model_folder import PROCESSOR_FILE
from dinotrain.models.backbone import Backbone, named_weights
from dinotrain.models.modified import exported_weights
from dinotrain.runs.history import Origin
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path
from dinotrain.weights.folder import usual_layout, write_folder
from dinotrain.weights.pixels import pixels_of_run
from dinotrain.weights.stored_backbone import StoredBackbone

_FINISHED = ""  # the main rank sends this in place of a tensor's name


def write_backbone(folder: Path, backbone: Backbone, config: Config, step: int, lineage: list[Origin]) -> str | None:
    """Every rank must call this. Returns the reason why transformers cannot open the folder, or None if it can.

    The main rank writes. It broadcasts the name of each tensor that it needs, and all ranks then gather that tensor.
    """
    layout_name, why_not_transformers = usual_layout(config.model)
    if is_main():
        lineage = [*lineage, Origin(f"dinotrain's {config.name}", step)]
        _write_on_main_rank(folder, layout_name, backbone, config, step, lineage)
    else:
        _serve_main_rank(named_weights(backbone))
    return why_not_transformers


def _serve_main_rank(weights: dict[str, Tensor]) -> None:
    while True:
        name = on_main_rank(lambda: _FINISHED)  # only receives, since the function runs on the main rank alone
        if name == _FINISHED:
            return
        whole(weights[name])


def _write_on_main_rank(
    folder: Path, layout_name: str, backbone: Backbone, config: Config, step: int, lineage: list[Origin]
) -> None:
    weights = named_weights(backbone)

    def gather(name: str) -> Tensor:
        on_main_rank(lambda: name)
        return whole(weights[name]).cpu()

    @functools.cache
    def plain_state() -> dict[str, Tensor]:
        """LoRA or a plug-in has changed the backbone, and needs all its tensors to turn it into a plain one."""
        return exported_weights(config, {name: gather(name) for name in weights})

    def get(name: str) -> Tensor:
        return gather(name) if backbone.plain_names is None else plain_state()[name]

    stored = StoredBackbone(config.model, step=step, get=get, lineage=lineage, **pixels_of_run(config, folder.parent))

    def write() -> str:
        fresh_staging_folder(folder)
        write_folder(staging_path(folder), stored, layout_name)
        publish_folder(folder, outdated=[PROCESSOR_FILE])
        return _FINISHED

    on_main_rank(write)  # the other ranks' last message is its result, or its error

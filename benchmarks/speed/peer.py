"""Times lightly-train's `dinov2` method on a recipe's model, crops, heads and batch.

It is AGPL, so it runs as a separate program in an environment of its own.
"""

import itertools
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.speed.request import Request, run_python
from dinotrain.config.schema.training import Config
from dinotrain.data.sources.opening import open_source
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.train.infra.runtime import Runtime, choose_runtime, find_gpu

OFFLINE = {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
# By (position, width, depth, patch size, registers).
MODELS = {
    ("rope", 384, 12, 16, 4): "dinov3/vits16-notpretrained",
    ("rope", 768, 12, 16, 4): "dinov3/vitb16-notpretrained",
    ("rope", 1024, 24, 16, 4): "dinov3/vitl16-notpretrained",
}


def peer_arguments(config: Config, runtime: Runtime) -> dict[str, Any]:
    """Translate the settings into the arguments of `lightly_train.pretrain`."""
    model, crops = config.model, config.crops
    cls, patch = config.heads.cls, config.heads.for_patches
    name = MODELS.get((model.position, model.dim, model.depth, model.patch_size, model.registers))
    if name is None or model.ffn != "mlp" or patch != cls or config.micro_batches != 1:
        raise UserError(
            "the peer needs a DINOv3 ViT-S, B or L/16 with model.registers=4, heads of one size and one micro-batch"
        )
    return {
        "model": name,
        "model_args": {"drop_path_rate": model.drop_path},
        "method": "dinov2",
        "method_args": {
            "center_method": {"sinkhorn": "sinkhorn_knopp", "centering": "softmax"}[config.loss.targets],
            "ibot_separate_head": config.heads.patch_mode == "separate",
            "hidden_dim": cls.hidden,
            "dino_bottleneck_dim": cls.bottleneck,
            "ibot_bottleneck_dim": cls.bottleneck,
            "output_dim": cls.prototypes,
        },
        "transform_args": {
            "image_size": [crops.global_size] * 2,
            "local_view": {"num_views": crops.local_count, "view_size": [crops.local_size] * 2},
        },
        "batch_size": config.batch.size,
        "num_workers": runtime.workers.count,
        "accelerator": "gpu" if runtime.device.type == "cuda" else "cpu",
        "devices": 1,
        "precision": "bf16-mixed" if runtime.dtype.itemsize == 2 else "32-true",
    }


def measure_peer(request: Request, python: Path) -> dict[str, Any]:
    config = request.config()
    runtime = choose_runtime(config, World(), find_gpu(config.compute, World()))
    arguments = peer_arguments(config, runtime)
    warmup, steps = request.lengths(runtime)
    source = open_source(config.data.path, "data.path")
    with tempfile.TemporaryDirectory() as folder:
        # Enough images for one epoch, because it saves a checkpoint after each.
        data = Path(folder) / "images"
        data.mkdir()
        for number in range((warmup + steps) * config.batch.size):
            image = Path(source.locate(number % len(source)))
            (data / f"{number}{image.suffix}").symlink_to(image.resolve())
        out = Path(folder) / "steps.json"
        paths = {"data": str(data), "out": str(Path(folder) / "run"), "epochs": 1}
        program = ["-m", "benchmarks.speed.peer_program", json.dumps(arguments | paths), str(out)]
        if error := run_python(program, None, str(python), OFFLINE):
            return {"error": error}
        result = json.loads(out.read_text())
    seconds = [end - start for start, end in itertools.pairwise(result.pop("ends")[warmup - 1 :])]
    step = statistics.median(seconds)
    timing = {"images_per_s": config.batch.size / step, "step_s": step, "step_s_range": [min(seconds), max(seconds)]}
    return timing | {"timed_steps": len(seconds), **result, "arguments": arguments}

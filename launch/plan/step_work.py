"""What one rank's step gives its GPU, by formula. The constants are fitted to the ledger of `make gpu-compile`."""

from collections import defaultdict

from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.masks import expected_masked
from dinotrain.launch.plan.memory import Footprint
from dinotrain.models.noise import kept_count
from dinotrain.train.infra.flops import backward_passes, convolutional_cost, flops_per_image

# Values that a compiled block moves outside its products: for each token and unit of width, and for each weight.
_TEACHER, _FORWARD, _BACKWARD = (12.6, 0.6), (15.3, 0.85), (22.0, 0.0)
_UNFUSED = 2  # times as many without compilation; a guess, since the ledger has only the compiled step
# Bytes:
_FLOAT8_FORWARD, _FLOAT8_BACKWARD = 1.2, 4.7  # to scale and cast each factor's value
_FSDP_COPIES, _LONE_COPIES, _UPDATE = 18, 6, 44  # for each weight
_PER_PIXEL, _PER_LOGIT = 130, 16
_CONVOLUTIONAL_PASSES = 8  # over each value that is kept for the backward pass


def step_work(need: Footprint, teacher_share: float = 1) -> dict[str, float]:
    """FLOPs of `blocks`, `attention` and `other` products, and `bytes` moved beside them, averaged over crop sizes."""
    work, runtime = defaultdict[str, float](float), need.runtime
    for sized, share in need.recipe.by_size():
        for kind, amount in _micro_batch(need, sized, teacher_share).items():
            work[kind] += need.micro_batches * share * amount
    copies = _FSDP_COPIES * need.micro_batches if runtime.world.size > 1 else _LONE_COPIES * runtime.uses_fsdp
    work["bytes"] += need.student.total * (copies + _UPDATE / runtime.shard_size)
    return work


def _micro_batch(need: Footprint, config: Config, teacher_share: float) -> dict[str, float]:
    runtime, crops, images, model = need.runtime, config.crops, config.batch.micro, config.model
    value = runtime.dtype.itemsize * (1 if runtime.compile else _UNFUSED)
    work = dict.fromkeys(("blocks", "attention", "bytes"), 0.0)
    counted = 0.0  # of the model FLOPs

    def add(spec: BackboneSpec, views: list[tuple[float, int]], trains: bool) -> None:
        """`views` are (crops, side)."""
        nonlocal counted
        again = {"none": (0, 0), "selective": (0, 1), "full": (1, 1)}[
            runtime.activation_checkpointing if trains else "none"
        ]
        if not spec.has_attention:
            for count, (flops, values) in ((count, convolutional_cost(spec, side)) for count, side in views if count):
                work["blocks"] += count * flops * again[0]
                work["bytes"] += value * count * values * (_CONVOLUTIONAL_PASSES + again[1] if trains else 1)
            return
        lengths = [(count, spec.prefix_tokens + (side // spec.patch_size) ** 2) for count, side in views]
        tokens, pairs = (sum(count * length**power for count, length in lengths) for power in (1, 2))
        dim, hidden, up = spec.dim, spec.ffn_hidden, spec.ffn_hidden * (2 if spec.ffn == "swiglu" else 1)
        weights = dim * (4 * dim + up + hidden)
        products, attention = 2 * spec.depth * tokens * weights, 4 * spec.depth * pairs * dim
        backward, reached = (
            backward_passes(config) * trains,
            config.adapt.backward_blocks(spec.depth) / spec.depth * trains,
        )
        counted += (products + attention) * (1 + backward)
        work["blocks"] += products * (1 + backward + again[0] * reached)
        work["attention"] += attention * (1 + (2.5 + again[0]) * reached)
        passes = [(_FORWARD, up, reached * (1 + again[1])), (_BACKWARD, 2 * up, reached), (_TEACHER, up, 1 - reached)]
        moved = sum(n * value * (tokens * (a * dim + own + hidden) + b * weights) for (a, b), own, n in passes)
        if runtime.float8:
            inputs, outputs = tokens * (3 * dim + hidden), tokens * (5 * dim + up)
            moved += _FLOAT8_FORWARD * (inputs + weights) * (1 + again[1])
            moved += _FLOAT8_BACKWARD * (inputs + outputs + weights) * trains
        work["bytes"] += spec.depth * moved

    def running(count: int) -> int:
        return kept_count(count, model.drop_path) if count and model.drop_path_kind == "subset" else count

    views = (2 * images, crops.global_size), (crops.local_count * images, crops.local_size)
    add(model, [(running(count), side) for count, side in views], trains=True)
    add(need.teacher_spec, [(2 * images * teacher_share, crops.global_size)], trains=False)
    if config.gram_size:
        add(model, [(2 * images, config.gram_size)], trains=False)
    logits = (4 + crops.local_count) * images * config.heads.cls.prototypes * config.heads.cls.has_prototypes
    if (head := config.heads.for_patches) and head.has_prototypes:
        patches = (crops.global_size // model.patch_size) ** 2
        logits += round(2 * expected_masked(config.masks, 2 * images, patches) * head.prototypes)
    work["bytes"] += _PER_LOGIT * logits + _PER_PIXEL * images * model.channels * config.pixels_per_image
    return work | {"other": images * flops_per_image(config, need.frozen_teacher, teacher_share) - counted}

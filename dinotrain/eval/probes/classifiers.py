"""Linear probes on a frozen backbone, and fine-tuning."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.augment.crops import as_tensor, random_region, resize, stack_crops
from dinotrain.data.reading import ReadAhead
from dinotrain.data.transfer import to_device
from dinotrain.distributed.collectives import all_gather_rows, all_reduce_sum
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import UnreadableImage
from dinotrain.eval.labelled import LabelledImages
from dinotrain.eval.probes.fitting import Fitting, Resumable, require_finite, sum_gradients, take_step
from dinotrain.eval.probes.neighbours import all_features
from dinotrain.eval.unreadable import require_readable
from dinotrain.inference.features import Inference
from dinotrain.models.backbone import named_weights
from dinotrain.optim.groups import layer_lr_scales
from dinotrain.runs.history import Origin
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path
from dinotrain.utils.processes import progress
from dinotrain.weights.folder import usual_layout, write_folder
from dinotrain.weights.tensor_files import write_tensors

RATES = [factor * 10.0**power for power in range(-5, -1) for factor in (1, 2, 5)] + [0.1]
_AREA, _MOMENTUM = (0.08, 1.0), 0.9
_FOLDS = 5


def linear(run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages) -> dict[str, Any]:
    """Every learning rate, on the CLS tokens of the last 1 and 4 blocks, with and without the mean patch feature."""
    spec, classes = run.stored.spec, len(train.source.classes)
    blocks = min(4, spec.depth) if spec.has_attention else 1
    inputs = [(count, with_patches) for count in sorted({1, blocks}) for with_patches in (False, True)]

    def extract(images: Tensor) -> Tensor:
        return run.last_tokens(images, blocks).flatten(1).float()

    columns = [slice((blocks - count) * spec.dim, (blocks + with_patches) * spec.dim) for count, with_patches in inputs]
    cached = None
    if not settings.augment:
        cached, places = all_features(run, train, "train", extract)
        train = train[places.numpy()]
    fit = Fitting.of(
        settings, run.world, len(train), 1024 if len(train) >= 128_000 else 128, 10, 100 if cached is None else 1000
    )
    weights = [fit.weights(len(RATES), classes, part.stop - part.start, device=run.device) for part in columns]
    biases = torch.zeros(len(inputs), len(RATES), classes, device=run.device, requires_grad=True)

    def logits(features: Tensor) -> Tensor:
        """[images, inputs, rates, classes]"""
        products = [
            torch.einsum("nd,rcd->nrc", features[:, part], weight)
            for part, weight in zip(columns, weights, strict=True)
        ]
        return torch.stack(products, 1) + biases

    trained = [*weights, biases]
    velocities = [torch.zeros_like(weight) for weight in trained]
    rates = torch.tensor(RATES, device=run.device) * fit.batch / 256
    first = (resumable := Resumable(run, [*trained, *velocities])).restore()
    for step, batches in enumerate(_steps(run, settings, fit, first, train, extract, cached), first):
        for features, labels in batches:
            scores = logits(features).flatten(1, 2).mT
            (
                F.cross_entropy(scores, labels[:, None].expand(-1, scores.shape[2]), reduction="sum") / fit.batch
            ).backward()
        sum_gradients(trained)
        with torch.no_grad():
            for weight, velocity in zip(trained, velocities, strict=True):
                own = rates[:, None] if weight is biases else rates[:, None, None]
                weight -= fit.rate(step) * own * velocity.mul_(_MOMENTUM).add_(weight.grad)  # type: ignore[arg-type]
                weight.grad = None
        resumable.after(step)
    scored, hits = _hits(run, val, extract, lambda features: logits(features).flatten(1, 2), len(inputs) * len(RATES))
    top1, top5 = _percent(hits).tolist()
    grid = [
        {"blocks": count, "mean_patch": with_patches, "lr": rate} for count, with_patches in inputs for rate in RATES
    ]
    probes = [probe | {"top1": one, "top5": five} for probe, one, five in zip(grid, top1, top5, strict=True)]
    chosen = choose_probes(hits[:, 0], val.group_codes()[scored])
    fair_top1, fair_top5 = _percent(hits[np.arange(len(hits)), :, chosen]).tolist()
    return {
        "top1": fair_top1,
        "top5": fair_top5,
        "scored": len(hits),
        **fit.describe(),
        "best": probes[top1.index(max(top1))],
        "probes": probes,
    }


def choose_probes(is_right: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each image of `is_right` [images, probes], the probe that is best on the other folds of the groups.

    The best of many probes on the scored images themselves would beat chance on noise.
    """
    folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
    chosen = np.full(len(groups), is_right.shape[1] - len(RATES) + RATES.index(0.01))  # where there is no other fold
    for fold in np.unique(folds) if folds.any() else ():
        chosen[folds == fold] = is_right[folds != fold].sum(0).argmax()
    return chosen


def finetune(run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages) -> dict[str, Any]:
    """A linear head on CLS and the mean patch feature. A BatchNorm keeps the statistics that it has."""
    backbone, classes = run.backbone, len(train.source.classes)
    fit, peak = Fitting.of(settings, run.world, len(train), 128, 10, 100), settings.lr or 2e-4
    head = {"weight": fit.weights(classes, 2 * backbone.spec.dim, device=run.device)}
    head["bias"] = torch.zeros(classes, device=run.device, requires_grad=True)
    scales = layer_lr_scales(backbone, settings.layer_decay)
    groups = [
        {"params": [weight], "lr": peak * scales.get(weight, 1), "weight_decay": 0.05 * (weight.ndim > 1)}
        for weight in (*backbone.parameters(), *head.values())
    ]
    optimizer = torch.optim.AdamW(groups)

    def extract(images: Tensor) -> Tensor:
        return run.last_tokens(images, 1).flatten(1).float()

    def logits(features: Tensor) -> Tensor:
        return F.linear(features, head["weight"], head["bias"])

    first = (resumable := Resumable(run, [*backbone.parameters(), *head.values()], optimizer)).restore()
    for step, batches in enumerate(_steps(run, settings, fit, first, train, extract), first):
        for features, labels in batches:
            (F.cross_entropy(logits(features), labels, reduction="sum", label_smoothing=0.1) / fit.batch).backward()
        take_step(optimizer, fit.rate(step, 0.1), clip=3)
        resumable.after(step)
    require_finite(optimizer)
    _, hits = _hits(run, val, extract, lambda features: logits(features)[:, None], 1)
    (top1,), (top5,) = _percent(hits).tolist()
    scored = len(hits)
    if is_main():
        _keep(run, Path(settings.out).expanduser() / "finetuned", head, fit.steps)
    return {"top1": top1, "top5": top5, "scored": scored, **fit.describe(), "lr": peak, "classes": train.source.classes}


def _steps(
    run: Inference,
    settings: EvalSettings,
    fit: Fitting,
    first_step: int,
    train: LabelledImages,
    extract: Callable[[Tensor], Tensor],
    cached: Tensor | None = None,
) -> Iterator[Iterator[tuple[Tensor, Tensor]]]:
    """For each step, this rank's features and labels, a forward pass at a time."""
    labels, viewing = torch.from_numpy(train.labels), run.viewing
    if cached is not None:
        for step in progress(range(first_step, fit.steps), "training", " steps", show=is_main()):
            own = [place for place, _ in fit.own(step)]
            yield iter([(cached[own].to(run.device), labels[own].to(run.device))] * bool(own))
        return

    def read(step: int) -> tuple[Tensor | None, list[int], list[int], list[str]]:
        own, views, places, problems = fit.own(step), [], [], []
        images = ReadAhead(train.source).images(
            [int(train.indices[place]) for place, _ in own], viewing.decoding(zoom=2)
        )
        for (place, rng), pixels in zip(own, images, strict=True):
            if isinstance(pixels, UnreadableImage):
                problems.append(str(pixels))
                continue
            places.append(place)
            if settings.augment:
                view = resize(random_region(as_tensor(pixels), _AREA, rng), viewing.size)
                views.append(view.flip(-1) if rng.random() < 0.5 else view)
            else:
                views.append(viewing.view(as_tensor(pixels)))
        return stack_crops(views) if views else None, [place for place, _ in own], places, problems

    def passes(pixels: Tensor | None, places: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        for first in range(0, len(places), settings.batch):
            assert pixels is not None
            part = slice(first, first + settings.batch)
            yield run.encode(extract, pixels[part]), to_device(labels[places[part]], run.device)

    run.expect(fit.steps * fit.batch, min(settings.batch, -(-fit.batch // run.world.size)))
    is_tried, is_read = np.zeros((2, len(train)), bool)
    after_one_pass = first_step + len(train) // fit.batch
    batches = run.each(read, range(first_step, fit.steps), "training", " steps")
    for step, (pixels, tried, places, problems) in enumerate(batches, first_step):
        run.problems.update(problems)
        is_tried[tried] = True
        is_read[places] = True
        if step in (after_one_pass, fit.steps - 1):
            require_readable(train, _on_any_rank(is_read), "train", _on_any_rank(is_tried))
        yield passes(pixels, places)


def _on_any_rank(flags: np.ndarray) -> np.ndarray:
    """The places at which any rank has its flag set."""
    return all_reduce_sum(torch.from_numpy(flags).int()).nonzero()[:, 0].numpy()


@torch.no_grad()
def _hits(
    run: Inference,
    val: LabelledImages,
    extract: Callable[[Tensor], Tensor],
    logits: Callable[[Tensor], Tensor],
    probes: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The places of all ranks' readable images, and bool [images, 2, probes]: whether the class is first, or among
    the first five. `logits` gives [images, probes, classes]."""
    own, features = run.features(val.source, val.indices, "val", extract)
    places = all_gather_rows(own).numpy()
    require_readable(val, places, "val")
    truth = torch.from_numpy(val.labels)[own]
    hits = torch.zeros(len(own), 2, probes, dtype=torch.uint8)
    for first in range(0, len(own), run.settings.batch):
        part = slice(first, first + run.settings.batch)
        scores = logits(features[part].to(run.device))
        right = scores.topk(min(5, scores.shape[2])).indices.cpu() == truth[part, None, None]
        hits[part] = torch.stack([right[..., 0], right.any(2)], 1)
    return places, all_gather_rows(hits).bool().numpy()


def _percent(hits: np.ndarray) -> np.ndarray:
    return 100 * hits.sum(0) / len(hits)


def _keep(run: Inference, folder: Path, head: dict[str, Tensor], steps: int) -> None:
    weights, lineage = named_weights(run.backbone), [*run.stored.lineage, Origin("supervised fine-tuning", steps)]
    tuned = replace(run.stored, get=lambda name: weights[name].detach(), lineage=lineage, checkpoint=None)
    tuned = replace(tuned, image_size=run.viewing.size, reading=run.reading().or_else(tuned.reading))
    fresh_staging_folder(folder)
    write_folder(staging_path(folder), tuned, usual_layout(tuned.spec)[0])
    write_tensors(staging_path(folder) / "head.safetensors", head, lambda name: head[name].detach())
    publish_folder(folder)

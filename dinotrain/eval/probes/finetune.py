"""The task `finetune`: trains the whole backbone with a linear head, and saves the result."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.distributed.ranks import is_main
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.probes.classification import MicroBatches, batches_from_images, percent_right, validation_hits
from dinotrain.eval.probes.result import TaskResult
from dinotrain.eval.probes.training import OptimizerProbe, ProbeSchedule, new_probe_weight, train_probe
from dinotrain.inference.features import Inference
from dinotrain.inference.heads.image_level import LinearHead
from dinotrain.interop.files.tensor_files import write_tensors
from dinotrain.models.backbone import named_weights
from dinotrain.optim.groups import layer_lr_scales
from dinotrain.runs.history import Origin
from dinotrain.utils.files import fresh_staging_folder, publish_folder, staging_path
from dinotrain.weights.folder import usual_layout, write_folder

FINETUNED = "finetuned"  # the folder of the model, within `out`
_DEFAULT_LR = 2e-4
_WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.1


class _FinetunedClassifier(OptimizerProbe[MicroBatches]):
    """The backbone, with a linear head on CLS and the mean patch feature. BatchNorm keeps its stored statistics."""

    def __init__(self, run: Inference, classes: int, schedule: ProbeSchedule, lr: float, layer_decay: float) -> None:
        self._batch_size = schedule.batch_size
        self.head = {
            "weight": new_probe_weight((classes, 2 * run.backbone.spec.dim), schedule.seed, run.device),
            "bias": torch.zeros(classes, device=run.device, requires_grad=True),
        }
        lr_scales = layer_lr_scales(run.backbone, layer_decay)
        groups = []
        for parameter in (*run.backbone.parameters(), *self.head.values()):
            weight_decay = _WEIGHT_DECAY if parameter.ndim > 1 else 0.0
            groups.append({"params": [parameter], "lr": lr * lr_scales.get(parameter, 1), "weight_decay": weight_decay})
        super().__init__(torch.optim.AdamW(groups), max_grad_norm=3)

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.head["weight"], self.head["bias"])

    def backward(self, batch: MicroBatches, step: int) -> None:
        for features, labels in batch:
            loss = F.cross_entropy(self.logits(features), labels, reduction="sum", label_smoothing=_LABEL_SMOOTHING)
            (loss / self._batch_size).backward()


def finetune(run: Inference, settings: EvalSettings, train: LabelledImages, val: LabelledImages) -> TaskResult:
    def extract(images: Tensor) -> Tensor:
        return run.last_tokens(images, 1).flatten(1).float()

    lr = settings.lr or _DEFAULT_LR
    schedule = ProbeSchedule.of(
        settings, run.world, len(train), batch_size=128, epochs=10, min_steps=100, warmup_share=0.1
    )
    model = _FinetunedClassifier(run, len(train.source.classes), schedule, lr, settings.layer_decay)
    train_probe(run, model, schedule, partial(batches_from_images, run, schedule, train, extract, settings.augment))

    hits = validation_hits(run, val, extract, lambda features: model.logits(features)[:, None], classifiers=1)
    if is_main():
        _save_model(run, Path(settings.out).expanduser() / FINETUNED, model.head, schedule.steps)
    scores = {
        "top1": percent_right(hits.top1[:, 0]),
        "top5": percent_right(hits.top5[:, 0]),
        "scored": len(hits.positions),
        **schedule.describe(),
        "lr": lr,
        "classes": train.source.classes,
    }
    head = LinearHead(model.head["weight"], model.head["bias"], train.source.classes, mean_patch=True)
    return TaskResult(scores, head, hits.predictions(val, 0))


def _save_model(run: Inference, folder: Path, head: dict[str, Tensor], steps: int) -> None:
    weights = named_weights(run.backbone)
    backbone = replace(
        run.stored,
        get=lambda name: weights[name].detach(),
        lineage=[*run.stored.lineage, Origin("supervised fine-tuning", steps)],
        checkpoint=None,
        image_size=run.viewing.size,
        reading=run.reading().or_else(run.stored.reading),
    )
    fresh_staging_folder(folder)
    write_folder(staging_path(folder), backbone, usual_layout(backbone.spec)[0])
    write_tensors(staging_path(folder) / "head.safetensors", head, lambda name: head[name].detach())
    publish_folder(folder)

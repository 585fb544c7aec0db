"""Compares the k-NN and linear accuracy of `dinotrain eval` with those of features that transformers computes.

example:
  python -m benchmarks.quality.against_transformers model=facebook/dinov2-small \\
      train=sample:train val=sample:test image_size=56
"""

import sys
from dataclasses import replace

import torch
from torch import Tensor

from dinotrain.config.schema.inference import EvalSettings
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.probes.linear import linear
from dinotrain.eval.probes.neighbours import knn
from dinotrain.inference.features import Inference, inference
from dinotrain.resolve.commands import load_settings


class WithTransformers(Inference):
    """The same protocols on that library's forward pass."""

    def cls(self, images: Tensor) -> Tensor:
        return self.last_tokens(images, 1)[:, 0]

    def last_tokens(self, images: Tensor, blocks: int) -> Tensor:
        states = [model.layernorm(state) for state in model(images, output_hidden_states=True).hidden_states[-blocks:]]
        patches = states[-1][:, self.stored.spec.prefix_tokens :]
        return torch.stack([*(state[:, 0] for state in states), patches.mean(1)], 1)


if __name__ == "__main__":
    from transformers import AutoModel

    settings = replace(load_settings(EvalSettings, [*sys.argv[1:], "out=unused"]), augment=False, device="cpu")
    model = AutoModel.from_pretrained(settings.model).eval()
    with inference(settings) as ours:
        train, val = (LabelledImages.some_of(ours.open(path, "the set")) for path in (settings.train, settings.val))
        sets = train.in_stored_order(), val.in_classes_of(train.source).in_stored_order()
        for name, run in {"dinotrain": ours, "transformers": WithTransformers(**vars(ours))}.items():
            knn_top1 = knn(run, settings, *sets).scores["top1"]
            linear_top1 = linear(run, settings, *sets).scores["best"]["top1"]
            print(name, "k-NN", knn_top1, "linear", linear_top1, flush=True)

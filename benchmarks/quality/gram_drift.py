"""Measures how far models' patch similarities have moved from those of an anchor model, as a root mean square.

example:
  python -m benchmarks.quality.gram_drift IMAGES runs/plain/snapshots/step_00000100 runs/plain runs/anchored
"""

import sys

import torch

import dinotrain
from dinotrain.data.sources.opening import open_source
from dinotrain.inference.views import Viewing
from dinotrain.objectives.losses import gram_loss

if __name__ == "__main__":
    data, *names = sys.argv[1:]
    source = open_source(data, "IMAGES")
    anchor, *models = map(dinotrain.load_backbone, names)
    viewing = Viewing(anchor.image_size, 1.0, anchor.mean, anchor.std, standardises=anchor.standardises)
    images = viewing.normalise(viewing.read(source, range(min(len(source), 256))).pixels)
    with torch.no_grad():
        for name, model in zip(names[1:], models, strict=True):
            print(f"{name}: {gram_loss(model(images).patches, anchor(images).patches).sqrt():.3f}")

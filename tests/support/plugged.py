"""A user's own file, made of the shipped examples, and a table of images for it."""

import csv
import shutil

from tests.support.paths import ROOT
from tests.support.toy import AT_PEAK_LR

EXAMPLES = ROOT / "examples"
GROUPED = """

@dinotrain.register("grouped")
@dataclass
class Grouped(dinotrain.Loss):
    def build_head(self, dim):
        return nn.Linear(dim, 3)

    def __call__(self, cls, local_cls, patches, mask, teacher_cls, images, meta, head, generator):
        mixing = torch.randn(cls.shape[1], cls.shape[1], generator=generator)
        mixed = mixing @ (cls + local_cls.mean(0) + (patches * mask[..., None]).mean(2) - 0.5 * teacher_cls)
        return (head(mixed) - images.mean((3, 4)) - meta["site"].flip(0)[:, None]).square().mean()
"""


def write_users_file(folder, photos):
    """Returns the overrides that turn on a dataset, a transform, a loss with a head, a logger and an update rule."""
    names = ("dataset", "transform", "loss", "logger", "update_rule")
    (folder / "mine.py").write_text("\n".join((EXAMPLES / f"{name}.py").read_text() for name in names) + GROUPED)
    shutil.copytree(photos, folder / "slides")
    with (folder / "slides/table.csv").open("w", newline="") as file:
        paths = sorted(photos.glob("*/*.jpg"))
        rows = ([path.relative_to(photos), path.parent.name, number % 3] for number, path in enumerate(paths))
        csv.writer(file).writerows([["file", "diagnosis", "site"], *rows])
    return [
        *(f"plugins=[{folder / 'mine.py'}]", "data.path=ext:slides", f"ext.slides.table={folder / 'slides/table.csv'}"),
        *("ext.turn.enabled=true", "ext.site.weight=0.5", "ext.csv.enabled=true", "optim.name=lion"),
        *(*AT_PEAK_LR, "schedule.lr.peak=1e-4", "model.layer_scale=0.5"),
    ]


def write_plugin(folder, body, name="plugin.py"):
    """Returns the word that names the file."""
    imports = (
        "import random, time\nfrom dataclasses import dataclass\nfrom pathlib import Path\nfrom typing import Literal\n"
    )
    (folder / name).write_text(f"{imports}import numpy as np, torch, dinotrain\nfrom torch import nn\n{body}")
    return f"plugins={folder / name}"

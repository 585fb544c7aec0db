"""Random heads on tiny backbones, stored as an evaluation stores them."""

import torch

import dinotrain
from dinotrain.config.reading import Reading
from dinotrain.inference.heads.backbone_reference import BackboneReference
from dinotrain.inference.heads.folder import StoredHead, write_head
from dinotrain.inference.heads.image_level import LinearHead
from dinotrain.inference.views import Viewing
from dinotrain.weights.backbone import open_backbone
from tests.support.backbones import source

NAMES = ["007", "naïve | <b>*cell*", "_c_"]
SIZE = 64  # The backbones state 32 px.
CROP_SHARE = 0.75


def linear_head(width, **options):
    weight = torch.randn(len(NAMES), width, dtype=torch.float64) / width**0.5
    centre = torch.randn(width, dtype=torch.float64)
    scale = torch.rand(width, dtype=torch.float64) + 0.5
    return LinearHead(weight, torch.randn(len(NAMES)).double(), NAMES, centre=centre, scale=scale, **options)


def store_head(folder, spec, module, task="logistic"):
    """Writes `folder/source` and `folder/head`. Returns the latter, and the loaded backbone."""
    return store_head_on(source(spec, folder / "source"), module, task)


def store_head_on(model, module, task):
    out = model.parent / "head"
    out.mkdir()
    stored = open_backbone(model)
    reference = BackboneReference.of(stored, str(model), "teacher", out)
    viewing = Viewing(SIZE, CROP_SHARE, stored.mean, stored.std, unit_range=True)
    write_head(out, StoredHead(task, module, reference, viewing, Reading()))
    return out, dinotrain.load_backbone(model)

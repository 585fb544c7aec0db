"""`check_plugin` passes the shipped examples, and names each rule that a plug-in breaks."""

import ast
import random
import runpy

import numpy as np
import pytest
import torch
from torch import nn

import dinotrain
from dinotrain.plugins.registry import REGISTERED
from dinotrain.testing import PluginError, check_plugin
from tests.support.plugged import EXAMPLES, write_users_file

PLUGIN_EXAMPLES = sorted(set(EXAMPLES.glob("*.py")) - {EXAMPLES / "detection.py"})


@pytest.fixture(autouse=True)
def registry():
    before = dict(REGISTERED)
    yield
    REGISTERED.clear()
    REGISTERED.update(before)


@pytest.mark.parametrize("path", PLUGIN_EXAMPLES, ids=lambda path: path.stem)
def test_the_examples_keep_the_rules(path, tmp_path, photos):
    write_users_file(tmp_path, photos)
    last = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)][-1]
    cls = runpy.run_path(str(path))[last.name]
    check_plugin(cls(tmp_path / "slides/table.csv") if path.stem == "dataset" else cls, meta={"site": 1})


def made(base, **members):
    return type("Mine", (base,), members)


def transform(call):
    return made(dinotrain.Transform, __call__=call)


def dataset(get, **members):
    return made(dinotrain.Dataset, __len__=lambda self: 4, __getitem__=get, **members)


def counting(self, crop):
    self.calls = getattr(self, "calls", 0) + 1
    return crop * self.calls


def add_a_hook(self, backbone):
    backbone.norm.register_forward_hook(lambda module, inputs, output: 2 * output)


def sum_of_head(self, cls, head):
    return head(cls).sum()


IMAGE = np.zeros((8, 8, 3), np.uint8)
BROKEN = [
    (transform(lambda self, crop: crop + torch.rand(())), "draws from PyTorch's global generator"),
    (transform(lambda self, crop: crop + np.random.rand()), "draws from NumPy's global generator"),
    (transform(lambda self, crop: crop + random.random()), "draws from Python's `random`"),
    (transform(lambda self, crop: crop + np.random.default_rng().random()), "another result for the same input"),
    (transform(counting), "another result for the same input"),
    (transform(lambda self, crop: crop[:, 1:]), "must return a float tensor of the shape"),
    (transform(lambda self, crop: crop.log() * 0 / 0), "not finite"),
    (dataset(lambda self, index: IMAGE + random.randrange(9)), "draws from Python's `random`"),
    (dataset(lambda self, index: (IMAGE, 1)), "Set `classes`"),
    (dataset(lambda self, index: (IMAGE, None, {"site": "north"})), "Give a category as its number"),
    (dataset(lambda self, index: (IMAGE, 0), classes="ab", label=lambda self, index: 1), "but label"),
    (dataset(lambda self, index: b"no image"), "no readable image"),
    (made(dinotrain.Loss, __call__=lambda self, cls: cls.mean().detach()), "without a gradient"),
    (made(dinotrain.Loss, __call__=lambda self, cls, meta: meta["site"]), "give check_plugin an example"),
    (made(dinotrain.Loss, __call__=sum_of_head, build_head=lambda self, dim: nn.Dropout()), "global generator"),
    (made(dinotrain.Loss, __call__=sum_of_head, build_head=lambda self, dim: nn.LazyLinear(3)), "is lazy"),
    (
        made(dinotrain.Loss, __call__=sum_of_head, build_head=lambda self, dim: nn.BatchNorm1d(8)),
        "track_running_stats=False",
    ),
    (made(dinotrain.UpdateRule, __call__=lambda self, weight: None), "leaves the weight as it is"),
    (
        made(dinotrain.UpdateRule, __call__=lambda self, weight, grad: weight - grad / grad.norm(), elementwise=True),
        "other results on a shard",
    ),
    (made(dinotrain.Model, modify=add_a_hook), "other features after export"),
    (made(dinotrain.Logger, log=lambda self, step, metrics: metrics["loss"]), "KeyError: 'loss'"),
]


@pytest.mark.parametrize(("plugin", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_rule_is_named(plugin, message):
    with pytest.raises(PluginError, match=message):
        check_plugin(plugin)

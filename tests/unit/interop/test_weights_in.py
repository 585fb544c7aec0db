"""Other libraries' weights give the features that those libraries give."""

import argparse
import json
import re

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError
from safetensors.torch import load_file, save_file

import dinotrain
from dinotrain import UserError
from dinotrain.interop.export.runners import with_timm, with_transformers
from dinotrain.weights.backbone import open_backbone, read_backbone
from dinotrain.weights.third_party import open_third_party
from tests.support.foreign_models import SMALL, TINY, TRANSFORMERS, assert_matches, saved
from tests.support.paths import ROOT
from tests.support.reference_case import Case
from tests.support.tensors import randomise, relative_error

TIMM = {
    "vit_small_patch16_224": TINY,
    "vit_giant_patch14_reg4_dinov2": TINY,
    "vit_small_patch16_dinov3": TINY,
    "vit_small_plus_patch16_dinov3_qkvb": TINY,
    "convnext_tiny": {"depths": [1, 1, 1, 1], "dims": [8, 16, 32, 64]},
}


def skip_if_the_mirror_lacks(name):
    """It asks without dinotrain, so that no fault of ours can cause a skip."""
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except HfHubHTTPError as error:
        if error.response.status_code not in (403, 404):
            raise
        pytest.skip(f"this mirror of the hub does not carry {name}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "facebook/dinov2-with-registers-small"])
def test_released_models(name):
    if "registers" in name:
        skip_if_the_mirror_lacks(name)
    assert_matches(name, with_transformers(name), [(518, 518), (224, 224), (112, 182)])
    assert open_backbone(name).lineage == [(name, 0, "", "apache-2.0")]


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_models_built_with_transformers(name, tmp_path):
    assert_matches(saved(name, tmp_path, max_shard_size="20KB" if name == "v3" else "1GB"), with_transformers(tmp_path))


def test_a_classifiers_head_is_no_part_of_the_backbone(tmp_path):
    model = randomise(transformers.Dinov2ForImageClassification(transformers.Dinov2Config(**SMALL))).eval()
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, lambda images: model.dinov2(images).last_hidden_state)


@pytest.mark.parametrize("name", TIMM)
def test_models_built_with_timm(name, tmp_path):
    model = randomise(timm.create_model(name, **TIMM[name]))
    timm.models._hub.save_for_hf(model, tmp_path, model_args=TIMM[name], safe_serialization=True)
    assert_matches(tmp_path, with_timm(tmp_path))
    assert dinotrain.load_backbone(tmp_path).mean == tuple(model.pretrained_cfg["mean"])


def chunked(name):
    return re.sub(r"blocks\.(\d+)", r"blocks.0.\1", name)


@pytest.mark.parametrize("path", sorted((ROOT / "tests/vectors").glob("*.json")), ids=lambda path: path.stem)
@torch.no_grad()
def test_official_files_give_the_official_features(path, tmp_path):
    case = Case(path)
    prefix, spec = "init.teacher.backbone.", case.frozen_teacher.backbone if case.frozen_teacher else case.config.model
    state = {name.removeprefix(prefix): value for name, value in case.tensors.items() if name.startswith(prefix)}
    whole = {
        "student": {f"module.backbone.{name}": torch.zeros_like(value) for name, value in state.items()},
        "teacher": {f"backbone.{chunked(name)}": value for name, value in state.items()} | {"head.x": torch.ones(1)},
        "optimizer": {"param_groups": [{"lr": np.float64(0.1)}]},
        "args": argparse.Namespace(arch="vit"),
    }
    for name, content in {"released.pth": state, "checkpoint.pth": whole}.items():
        torch.save(content, tmp_path / name, _use_new_zipfile_serialization=content is whole)
        stored = open_third_party(tmp_path / name, name, spec.heads)
        stored.spec.norm_eps = spec.norm_eps  # the file cannot say it, and these are not the releases' values
        found = read_backbone(stored)(case.tensors["step1.global_crops"]).cls
        assert relative_error(found, case.tensors["step1.teacher_cls"]) < 1e-4
        assert stored.spec.table_antialias == (spec.has_table and spec.registers > 0 and content is state)


def test_missing_unused_and_misshapen_tensors_are_listed(tmp_path):
    tensors = load_file(file := saved("v2 registers", tmp_path) / "model.safetensors")
    tensors["encoder.layer.2.norm1.bias"] = tensors.pop("encoder.layer.1.norm1.bias")
    save_file(tensors | {"layernorm.weight": torch.ones(3)}, file)
    message = r"lacks encoder.layer.1.norm1.bias; .* no place for encoder.layer.2.norm1.bias; .* layernorm.weight"
    with pytest.raises(UserError, match=message):
        dinotrain.load_backbone(tmp_path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file ran code",)


def test_what_is_no_backbone_is_named_and_runs_no_code(tmp_path):
    torch.save({"cls_token": Trap()}, tmp_path / "trap.pth")
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "other.pth").read_bytes()[:300])
    (saved("v1", tmp_path / "bert") / "config.json").write_text(json.dumps({"model_type": "bert"}))
    cases = {"trap.pth": "running code", "other.pth": "no backbone", "cut.pth": "damaged", "bert": "is a bert model"}
    for name, message in cases.items():
        with pytest.raises(UserError, match=message):
            dinotrain.load_backbone(tmp_path / name)

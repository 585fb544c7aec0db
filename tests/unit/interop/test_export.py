import json
from dataclasses import replace

import pytest
import torch
import transformers
import yaml
from PIL import Image

import dinotrain
from dinotrain.interop.export import check
from dinotrain.interop.export import command as exporter
from dinotrain.interop.export.runners import with_timm, with_transformers
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.utils.files import remove_folder
from dinotrain.weights.folder import write_folder
from dinotrain.weights.third_party import open_third_party
from tests.support.backbones import ROPE, SPECS, TABLE, export, source
from tests.support.paths import ROOT
from tests.support.run_outputs import weights
from tests.support.tensors import assert_same, relative_error, tokens
from tests.support.toy import AT_PEAK_LR


@pytest.mark.parametrize("kind", ["huggingface", "timm", "official"])
@pytest.mark.parametrize("name", SPECS)
@torch.no_grad()
def test_an_export_gives_the_sources_features_in_its_library(name, kind, tmp_path, capsys):
    spec, out = SPECS[name], export(source(SPECS[name], tmp_path / "source"), tmp_path / "out", f"format={kind}")
    ours, images = dinotrain.load_backbone(tmp_path / "source"), torch.randn(2, spec.channels, 32, 32)
    assert relative_error(tokens(dinotrain.load_backbone(out), images), tokens(ours, images)) < 1e-5
    if kind == "official":
        assert {tensor.dtype for tensor in torch.load(out / "model.pth").values()} <= {torch.float32, torch.int64}
        read = open_third_party(out / "model.pth", "", spec.heads)
        assert read.misfits(spec) == ["model.qkv_bias=full"] * (name == "v2")
        assert read.spec.norm_eps == spec.norm_eps or read.assumed["norm_eps"].endswith("1e-05")
    else:
        theirs = (with_transformers if kind == "huggingface" else with_timm)(out)
        assert relative_error(theirs(images), tokens(ours, images)) < 1e-4
    shown = capsys.readouterr().out
    assert ("resized by another rule" in shown) == (spec.has_table and (kind != "official" or spec.registers > 0))
    assert ("local_norm.weight" in shown) == (spec.local_norm and (kind != "official" or spec.has_table))


@pytest.mark.parametrize(
    ("spec", "kind", "message"),
    [
        (replace(ROPE, qkv_bias="full"), "timm", "model.qkv_bias=full"),
        (replace(TABLE, ffn="swiglu", ffn_align=64), "huggingface", "model.ffn_align=64"),
    ],
)
def test_a_library_that_cannot_express_the_model_is_refused(spec, kind, message, tmp_path, capsys):
    export(source(spec, tmp_path / "source"), tmp_path / "out", f"format={kind}", status=2)
    assert message in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["source"]


def test_an_export_that_fails_its_check_is_not_kept_and_none_overwrites(tmp_path, monkeypatch, capsys):
    export(model := source(ROPE, tmp_path / "source"), model, status=2)
    assert "not an empty folder" in capsys.readouterr().err

    def with_a_wrong_setting(folder, *arguments):
        layout = write_folder(folder, *arguments)
        (folder / "config.json").write_text(json.dumps(layout.config | {"rope_theta": 2.0}))
        return layout

    monkeypatch.setattr(exporter, "write_folder", with_a_wrong_setting)
    export(model, tmp_path / "out", status=2)
    assert "features differ" in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 1


def test_bf16_from_a_checkpoint_that_is_pruned_meanwhile_with_its_card(train, tmp_path, monkeypatch):
    spec = replace(ROPE, patch_size=4, registers=4, norm_eps=1e-5, qkv_bias="none")
    start = f"init.weights={source(spec, tmp_path / 'source')}"
    run = train("run", start, *AT_PEAK_LR, "checkpoint.every=3", "eval.holdout=0.2", "eval.every=3")
    wanted, verify = weights(saved := run / "checkpoints/step_00000003"), Checkpoint.verify
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "verify", lambda checkpoint: remove_folder(saved) or verify(checkpoint))
        patch.setattr(check, "_MAX_LIBRARY_BYTES", 0)
        out = export(saved, tmp_path / "out", "dtype=bf16")
    assert_same(weights(out), {name: weight.bfloat16().float() for name, weight in wanted.items()})
    _, front, card = (out / "README.md").read_text().split("---\n")
    assert yaml.safe_load(front)["license"] == "mit" and "; knn: " in card and "mean [0.5, 0.5, 0.5]" in card
    assert r"a &lt;b&gt;\*model\*, as the start" in card and "dinov3_vits16, step 3" in card
    student = weights(export(run, tmp_path / "student", "network=student"))
    assert not torch.equal(student["cls_token"], weights(run)["cls_token"])


@pytest.mark.parametrize("recipe", ["dino_vits16", "ibot_vits16", "dinov2_vitg14", "dinov3_7b", "dino_resnet50"])
def test_a_runs_backbone_opens_in_transformers_with_its_processor(train, recipe):
    run = train("run", "run.steps=2", *AT_PEAK_LR, recipe=recipe)
    assert_same(weights(run / "backbone"), weights(run / "checkpoints/step_00000002"))
    ours, processor = dinotrain.load_backbone(run), transformers.AutoImageProcessor.from_pretrained(run / "backbone")
    grey = processor(Image.new("L", (90, 70), 255), return_tensors="pt")["pixel_values"]
    assert grey.shape == (1, 3, ours.image_size, ours.image_size)
    torch.testing.assert_close(grey[0, :, 0, 0], (1 - torch.tensor(ours.mean)) / torch.tensor(ours.std))
    images = torch.randn_like(grey)
    assert relative_error(with_transformers(run / "backbone")(images), tokens(ours, images)) < 1e-4


def test_a_run_says_which_setting_keeps_transformers_out(train, capsys):
    run = train("run", "run.steps=1", "model.ffn_ratio=2.5", recipe="dinov2_vitl16")
    assert "model.ffn_ratio=2.5" in capsys.readouterr().out
    assert_same(weights(run / "backbone"), weights(run / "checkpoints/step_00000001"))


def test_a_backbone_of_format_1_opens():
    run = ROOT / "tests/stored/run_format_1"
    assert_same(weights(run / "backbone"), weights(run / "checkpoints/step_00000003"))

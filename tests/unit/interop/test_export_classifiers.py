"""The heads of evaluations become classifiers of transformers and timm, and the model card describes them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
import yaml
from PIL import Image

import dinotrain
from dinotrain.inference.heads.dense import SegmentationHead
from dinotrain.inference.heads.image_level import NeighbourHead
from dinotrain.interop.export import check
from dinotrain.interop.export import command as exporter
from dinotrain.runs.history import Origin
from dinotrain.weights.backbone import open_backbone
from dinotrain.weights.folder import write_folder
from tests.support.backbones import ROPE, SPECS, TABLE, export, source
from tests.support.exported_heads import CROP_SHARE, NAMES, SIZE, linear_head, store_head
from tests.support.tensors import relative_error, tokens

DINOV2 = replace(TABLE, layer_scale=1.0)


def front_matter(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---\n")[1])


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (TABLE, {}),
        (DINOV2, {"output": "labels"}),
        (SPECS["v2 gated with registers"], {"mean_patch": True}),
        (SPECS["resnet"], {"mean_patch": True, "output": "numbers"}),
    ],
)
@torch.no_grad()
def test_a_pipeline_of_transformers_gives_the_heads_answers_by_name(spec, options, tmp_path):
    head = linear_head(spec.dim * (1 + options.get("mean_patch", 0)), **options)
    folder, backbone = store_head(tmp_path, spec, head)
    out = export(folder, tmp_path / "out")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (100, 120, 3), np.uint8))
    images = dinotrain.preprocessing(backbone, SIZE, CROP_SHARE)(image)[None]
    wanted = dict(zip(NAMES, head(head.features(backbone, images))[0].tolist(), strict=True))

    answers = transformers.pipeline("image-classification", model=str(out))(image)
    assert {answer["label"]: answer["score"] for answer in answers} == pytest.approx(wanted, abs=1e-4)
    _, report = transformers.AutoModelForImageClassification.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())

    assert open_backbone(out).checksum == open_backbone(tmp_path / "source").checksum
    (out / "backbone.json").unlink()  # as after `save_pretrained`
    assert relative_error(tokens(dinotrain.load_backbone(out), images), tokens(backbone, images)) < 1e-4


@pytest.mark.parametrize("name", ["v1", "v3", "v3 7b", "convnext", "resnet"])
@torch.no_grad()
def test_timm_gives_the_heads_logits_and_knows_its_names_and_its_crop(name, tmp_path):
    head = linear_head(SPECS[name].dim)
    folder, backbone = store_head(tmp_path, SPECS[name], head)
    out = export(folder, tmp_path / "out", "format=timm")
    model = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
    images = torch.randn(2, 3, SIZE, SIZE)
    assert relative_error(model(images), head.logits(backbone(images).cls)) < 1e-4
    stated = timm.data.resolve_model_data_config(model)
    assert model.pretrained_cfg["label_names"] == NAMES
    assert stated["crop_pct"] == CROP_SHARE and list(stated["input_size"]) == [3, SIZE, SIZE]
    assert relative_error(tokens(dinotrain.load_backbone(out), images), tokens(backbone, images)) < 1e-4


def neighbour_head():
    return NeighbourHead(F.normalize(torch.randn(9, 32)), torch.arange(9) % 3, NAMES, k=3)


@pytest.mark.parametrize(
    ("spec", "head", "override", "message"),
    [
        (ROPE, linear_head(32), "format=huggingface", "RoPE; use format=timm or format=onnx"),
        (DINOV2, linear_head(64, mean_patch=True), "format=timm", "use format=huggingface or format=onnx"),
        (DINOV2, linear_head(64, blocks=2), "format=huggingface", "use format=onnx, or evaluate with task=logistic"),
        (ROPE, linear_head(32, unit_length=True), "format=timm", "export that head with format=timm"),
        (TABLE, neighbour_head(), "format=huggingface", "use format=onnx, or evaluate with task=logistic"),
        (TABLE, SegmentationHead(torch.ones(2, 32), torch.ones(2), [0, 1]), "format=timm", "use format=onnx\n"),
        (TABLE, linear_head(32), "format=official", "use format=huggingface or format=timm or format=onnx"),
        (TABLE, linear_head(32), "format=official_teacher", "the official code has no place for it"),
        (TABLE, linear_head(32), "network=student", "leave out network=student"),
        (TABLE, linear_head(32), "heads=2", "leave out heads=2"),
        (TABLE, linear_head(32), "dtype=bf16", "leave out dtype=bf16"),
        (TABLE, linear_head(32), "image_size=60", "a multiple of this model's 8 px patch"),
    ],
)
def test_a_head_is_never_dropped_and_a_setting_never_ignored(spec, head, override, message, tmp_path, capsys):
    folder, _ = store_head(tmp_path, spec, head)
    export(folder, tmp_path / "out", override, status=2)
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["head", "source"]


def test_a_backbone_that_has_moved_is_named_and_another_size_is_obeyed(tmp_path, capsys):
    folder, _ = store_head(tmp_path, TABLE, linear_head(32))
    moved = (tmp_path / "source").rename(tmp_path / "moved")
    export(folder, tmp_path / "out", status=2)
    assert "backbone=PATH" in capsys.readouterr().err
    export(moved, tmp_path / "out", f"backbone={moved}", status=2)
    assert "holds no head" in capsys.readouterr().err

    out = export(folder, tmp_path / "out", f"backbone={moved}", "image_size=48")
    assert "warning: the head learnt and was scored at 64 px" in capsys.readouterr().out
    assert json.loads((out / "preprocessor_config.json").read_text())["size"]["height"] == 48
    card = (out / "README.md").read_text()
    assert r"| 1 | naïve \| &lt;b&gt;\*cell\* |" in card and r"| 2 | \_c\_ |" in card and str(tmp_path) not in card
    assert front_matter(out)["pipeline_tag"] == "image-classification"


@pytest.mark.parametrize("max_library_bytes", [0, 1 << 30])
def test_a_classifier_with_wrong_logits_is_not_kept(max_library_bytes, tmp_path, monkeypatch, capsys):
    def with_a_wrong_bias(folder, stored, layout_name, dtype, classifier):
        return write_folder(folder, stored, layout_name, dtype, replace(classifier, bias=classifier.bias + 0.01))

    folder, _ = store_head(tmp_path, DINOV2, linear_head(32))
    monkeypatch.setattr(check, "_MAX_LIBRARY_BYTES", max_library_bytes)
    export(folder, tmp_path / "right")
    monkeypatch.setattr(exporter, "write_folder", with_a_wrong_bias)
    export(folder, tmp_path / "wrong", status=2)
    assert "logits differ" in capsys.readouterr().err and not (tmp_path / "wrong").exists()


def test_a_class_name_that_is_no_valid_text_does_not_stop_the_card(tmp_path):
    head = linear_head(32)
    head.names[0] = "caf\udce9"  # from a folder whose name is in Latin-1
    folder, _ = store_head(tmp_path, TABLE, head)
    assert r"caf\\udce9" in (export(folder, tmp_path / "out") / "README.md").read_text()


def test_base_model_is_the_hub_id_behind_a_run(mirror, name, train, tmp_path):
    (mirror.root / mirror.main / "README.md").unlink()  # Without a licence, only the cache shows that it is an id.
    run = train("run", f"init.weights={name}", "model.patch_size=8", "run.steps=1", recipe="dinov2_vitg14")
    assert front_matter(export(run, tmp_path / "out"))["base_model"] == name


def test_base_model_is_neither_a_local_path_nor_a_gram_teacher(tmp_path):
    lineage = [Origin("outputs/run", role="start"), Origin("/home/me/run"), Origin("a/b", 0, "Gram teacher", "mit")]
    stored = replace(open_backbone(source(ROPE, tmp_path / "source")), lineage=lineage)
    (tmp_path / "model").mkdir()
    write_folder(tmp_path / "model", stored, "own")
    out = export(tmp_path / "model", tmp_path / "out")
    assert "base_model" not in front_matter(out) and "/run" not in (out / "README.md").read_text()


def test_the_checksum_leaves_out_a_masked_key_bias_which_exports_set_to_zero(tmp_path):
    model = source(SPECS["v3"], tmp_path / "source")
    assert open_backbone(export(model, tmp_path / "out")).checksum == open_backbone(model).checksum

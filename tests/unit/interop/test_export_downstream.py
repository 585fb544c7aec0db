"""An export is the same model where it is used: at the size that it states, and under its library's usual calls."""

import json
from dataclasses import replace

import pytest
import timm
import torch
import transformers
from PIL import Image

import dinotrain
from dinotrain.interop.export.runners import with_timm, with_transformers
from dinotrain.weights.backbone import read_backbone
from dinotrain.weights.third_party import open_third_party
from tests.support.backbones import SPECS, export, source
from tests.support.foreign_models import saved
from tests.support.tensors import relative_error, tokens
from tests.support.toy import AT_PEAK_LR

PHOTO = Image.merge("RGB", [Image.effect_mandelbrot((90, 70), (-2, -1, 1, n), 20) for n in (1, 2, 3)])
# timm's features_only takes the last three blocks.
DEEP = {name: replace(spec, depth=3, channels=3) for name, spec in SPECS.items()}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", ["huggingface", "timm", "official"])
@pytest.mark.parametrize(("name", "size"), [("v1", 24), ("v2", None), ("v2 gated with registers", 48)])
def test_an_export_is_exact_at_the_size_that_it_states(name, size, kind, tmp_path):
    model = source(replace(SPECS[name], table_grid=9), tmp_path / "source")
    out = export(model, tmp_path / "out", f"format={kind}", *[f"image_size={size}"] * bool(size))
    ours, size = dinotrain.load_backbone(model), size or 32
    images = torch.randn(2, ours.spec.channels, size, size)
    if kind == "official":
        found = tokens(read_backbone(open_third_party(out / "model.pth", "", 2)), images)
    elif kind == "timm":
        assert json.loads((out / "config.json").read_text())["pretrained_cfg"]["input_size"] == list(images.shape[1:])
        found = with_timm(out)(images)
    else:
        assert json.loads((out / "config.json").read_text())["dinotrain_pixels"]["image_size"] == size
        found = with_transformers(out)(images)
    assert relative_error(found, tokens(ours, images)) < 1e-4
    again, other = dinotrain.load_backbone(out), torch.randn(1, ours.spec.channels, 56, 72)
    assert again.image_size == size and relative_error(tokens(again, other), tokens(ours, other)) < 1e-5


def test_a_table_stays_whole_for_a_library_that_resizes_it_alike(tmp_path):
    out = export(saved("v2 registers", tmp_path / "source"), tmp_path / "out", "image_size=16")
    images = torch.randn(1, 3, 64, 40)
    assert relative_error(with_transformers(out)(images), with_transformers(tmp_path / "source")(images)) < 1e-5


@torch.enable_grad()
def test_a_runs_own_backbone_is_exact_at_its_processors_size(train):
    run = train("run", "run.steps=1", "model.table_grid=7", *AT_PEAK_LR, recipe="dino_vits16") / "backbone"
    images = transformers.AutoImageProcessor.from_pretrained(run)(PHOTO, return_tensors="pt")["pixel_values"]
    found = transformers.AutoModel.from_pretrained(run)(images).last_hidden_state
    wanted = tokens(dinotrain.load_backbone(run.parent / "checkpoints/step_00000001"), images)
    assert images.shape[2] == 16 and relative_error(found, wanted) < 1e-4


@pytest.mark.parametrize("name", DEEP)
def test_timms_usual_calls(name, tmp_path):
    ours = dinotrain.load_backbone(source(DEEP[name], tmp_path / "source"))
    out = f"local-dir:{export(tmp_path / 'source', tmp_path / 'out', 'format=timm', 'image_size=64')}"
    model = timm.create_model(out, pretrained=True).eval()
    view = timm.data.resolve_model_data_config(model)
    assert (view["input_size"], tuple(view["mean"]), tuple(view["std"])) == ((3, 64, 64), ours.mean, ours.std)
    images = timm.data.create_transform(**view)(PHOTO)[None]
    cls, patches = ours(images)
    assert relative_error(model(images), cls) < 1e-4
    classifier = timm.create_model(out, pretrained=True, num_classes=5).eval()
    assert classifier(images).shape == (1, 5)
    assert relative_error(classifier.forward_head(classifier.forward_features(images), pre_logits=True), cls) < 1e-4
    last = timm.create_model(out, pretrained=True, features_only=True).eval()(images)[-1]
    last = last.flatten(2).mT if name == "resnet" else ours.norm(last.flatten(2).mT)
    assert relative_error(last, patches) < 1e-4
    assert timm.create_model(out, pretrained=True, in_chans=1).eval()(images[:, :1]).shape == cls.shape
    if ours.spec.kind == "vit":
        pooled = timm.create_model(out, pretrained=True, global_pool="avg").eval()(images)
        assert relative_error(pooled, patches.mean(1)) < 1e-4


@pytest.mark.parametrize("name", DEEP)
def test_the_usual_calls_of_transformers(name, tmp_path):
    ours = dinotrain.load_backbone(source(DEEP[name], tmp_path / "source"))
    out = export(tmp_path / "source", tmp_path / "out", "image_size=64")
    inputs = transformers.AutoImageProcessor.from_pretrained(out)(PHOTO, return_tensors="pt")
    cls, patches = ours(inputs["pixel_values"])
    model = transformers.AutoModel.from_pretrained(out)
    output = model(**inputs)
    found = output.last_hidden_state[:, 0] if name == "v1" else output.pooler_output.flatten(1)
    assert inputs["pixel_values"].shape == (1, 3, 64, 64) and relative_error(found, cls) < 1e-4
    if type(model.config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        load = transformers.AutoModelForImageClassification.from_pretrained
        classifier, report = load(out, num_labels=5, output_loading_info=True)
        assert classifier(**inputs).logits.shape == (1, 5)
        assert all(key.startswith("classifier.") for key in report["missing_keys"])
        assert relative_error(classifier.base_model(**inputs).last_hidden_state, output.last_hidden_state) < 1e-5
    if type(model.config) in transformers.MODEL_FOR_BACKBONE_MAPPING:
        # AutoBackbone.from_pretrained takes only hub ids; this is the class that it then loads with.
        kind = type(transformers.AutoBackbone.from_config(transformers.AutoConfig.from_pretrained(out)))
        backbone, report = kind.from_pretrained(out, output_loading_info=True)
        last = backbone(**inputs).feature_maps[-1].flatten(2).mT
        assert not report["missing_keys"]
        assert relative_error(ours.norm(last) if name == "convnext" else last, patches) < 1e-4


def test_an_unfit_size_is_refused_and_out_may_be_a_link(tmp_path, capsys):
    model = source(SPECS["v1"], tmp_path / "source")
    for size, message in ((30, "such as 32"), (2048, "at most 1024")):
        export(model, tmp_path / "out", f"image_size={size}", status=2)
        assert message in capsys.readouterr().err
    (tmp_path / "disk/lost+found").mkdir(parents=True)
    (tmp_path / "out").symlink_to("disk")
    assert export(model, tmp_path / "out").is_symlink() and (tmp_path / "disk/lost+found").exists()
    assert dinotrain.load_backbone(tmp_path / "disk").image_size == 32

"""A backbone is found under any wrapper, chosen by the user among several, and read as its files describe it."""

import argparse
import errno
import json
from collections import defaultdict
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from omegaconf import OmegaConf
from safetensors.torch import save_file

import dinotrain
from dinotrain import UserError
from dinotrain.cli.entry import main
from dinotrain.interop.export.runners import with_transformers
from dinotrain.interop.files.tensor_files import write_tensors
from dinotrain.weights.backbone import open_backbone
from tests.support.backbones import ROPE, SPECS, export, source
from tests.support.foreign_models import TINY, TRANSFORMERS, assert_matches, saved, vit
from tests.support.run_outputs import weights
from tests.support.tensors import assert_same, randomise, relative_error
from tests.support.toy import AT_PEAK_LR, toy_overrides

IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def under(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def file_of(content, folder, name="last.ckpt"):
    torch.save(content, folder / name)
    return folder / name


def is_same(path, model, **options):
    return relative_error(dinotrain.load_backbone(path, **options)(IMAGES).cls, model(IMAGES)) < 1e-4


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: {"model_state_dict": model.state_dict(), "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
        lambda model: {"state_dict": under("net._orig_mod.module.trunk.", model) | {"net.head.w": torch.ones(2)}},
        lambda model: {"a": {"b": {"c": {"d": {"e": model.state_dict()}}}}},
        lambda model: [under("0.", model), {"epoch": 3}],
        lambda model: {name.replace("0.", "0._orig_mod."): value for name, value in model.state_dict().items()},
        lambda model: {"state_dict": under("student_backbone.", vit()) | under("teacher_backbone.", model)},
        lambda model: {"model": under("gram_teacher.", vit()) | under("teacher.backbone.", model)},
    ],
)
def test_a_backbone_opens_under_any_wrapper(wrap, tmp_path):
    assert is_same(file_of(wrap(model := vit()), tmp_path), model)


@pytest.mark.parametrize("name", [name for name in TRANSFORMERS if name != "v3 no bias"])
def test_a_state_dict_of_transformers_opens_without_its_settings(name, tmp_path):
    model = transformers.AutoModel.from_pretrained(saved(name, tmp_path / "folder"))
    path = file_of({"state_dict": under("encoder.", model), "hyper_parameters": {"num_heads": 2}}, tmp_path)
    assert_matches(path, with_transformers(tmp_path / "folder"), [(32, 32)])


def test_a_resnet_opens_as_mocos_encoder_and_as_a_sequence(tmp_path):
    model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1]).eval()
    trunk, images = torch.nn.Sequential(*list(model.children())[:-1]), torch.randn(1, 3, 32, 32)
    for state in (under("module.encoder_q.", model), under("backbone.", trunk)):
        found = dinotrain.load_backbone(file_of({"state_dict": state}, tmp_path))(images).cls
        assert relative_error(found, trunk(images).flatten(1)) < 1e-4


def test_of_several_networks_the_user_chooses(tmp_path, capsys):
    one, other = vit(), vit()
    path = file_of({"state_dict": under("base_encoder.", one) | under("momentum_encoder.", other)}, tmp_path)
    for network in ("teacher", "student", "encoder"):
        with pytest.raises(UserError, match=r"network= .* state_dict.base_encoder., state_dict.momentum_encoder.$"):
            dinotrain.load_backbone(path, network)
    assert is_same(path, one, network="state_dict.base_encoder.") and is_same(path, other, network="momentum")
    assert "using state_dict.momentum_encoder., and not state_dict.base_encoder." in capsys.readouterr().err
    path = file_of(one.state_dict() | {"ema": other.state_dict()}, tmp_path)
    assert is_same(path, one, network=".") and is_same(path, other, network="ema")
    for content, network in (({"student": one.state_dict()}, "teacher"), (one.state_dict(), "student")):
        with pytest.raises(UserError, match="give network="):
            dinotrain.load_backbone(file_of(content, tmp_path), network)


def test_a_file_without_a_backbone_lists_its_prefixes(tmp_path):
    swin = {f"{part}.layers.{n}.w": torch.ones(1) for part in ("swin", "neck") for n in range(20)}
    with pytest.raises(UserError, match=r"begin with state_dict.swin.layers., state_dict.neck.layers.$"):
        dinotrain.load_backbone(file_of({"state_dict": swin}, tmp_path))


def test_plain_objects_open_and_any_other_type_is_named(tmp_path):
    model, loop = vit(heads=4), []
    loop += [loop] * 50
    extras = {"out": Path("runs"), "counts": defaultdict(list, a=[1]), "rates": np.ones(3), "loop": loop}
    hydra = OmegaConf.create({"model": {"num_heads": 4, "decoder": {"num_heads": 2}}, "mean": [0.1] * 3})
    hydra.std = [0.2] * 3
    path = file_of({"model": model.state_dict(), "args": argparse.Namespace(**extras), "cfg": hydra}, tmp_path)
    assert is_same(path, model) and dinotrain.load_backbone(path).mean == (0.1, 0.1, 0.1)
    for value, name in ((Fraction(1, 2), "fractions.Fraction"), (torch.nn.ReLU(), "activation.ReLU")):
        for is_zip in (True, False):
            torch.save({"model": model.state_dict(), "x": value}, path, _use_new_zipfile_serialization=is_zip)
            with pytest.raises(UserError, match=name):
                dinotrain.load_backbone(path)


def test_what_is_assumed_is_printed_and_can_be_given(tmp_path, capsys):
    path = file_of((model := vit(heads=4)).state_dict(), tmp_path)
    assert not is_same(path, model)
    assert "1 attention heads" in (shown := capsys.readouterr().err) and "mean [0.485, 0.456, 0.406]" in shown
    assert is_same(path, model, heads=4) and "heads" not in capsys.readouterr().err.replace(str(path), "")
    assert is_same(export(path, tmp_path / "out", "heads=4"), model) and "mean [0.485" in capsys.readouterr().out
    assert not capsys.readouterr().err
    with pytest.raises(UserError, match="has 4 attention heads; leave out heads=2"):
        dinotrain.load_backbone(tmp_path / "out", heads=2)
    save_file(model.state_dict(), tmp_path / "vit.safetensors", {"num_heads": "4"})
    assert is_same(tmp_path / "vit.safetensors", model)


def test_heads_under_an_unknown_key_are_asked_for(tmp_path):
    model = vit(heads=4)
    path = file_of({"model": model.state_dict(), "args": argparse.Namespace(encoder_n_heads=4)}, tmp_path)
    with pytest.raises(UserError, match=r"has args\.encoder_n_heads=4, .* give heads=$"):
        dinotrain.load_backbone(path)
    assert is_same(path, model, heads=4)


@pytest.mark.parametrize(
    ("prefix", "arguments", "heads", "is_assumed"),
    [
        ("", {"arch": "vit_small"}, 6, False),
        ("", {"model": "vit_small_patch16_224"}, 6, False),
        ("momentum_encoder.", {"arch": "vit_small"}, 12, False),
        ("", {"arch": "vit_base"}, 6, True),  # the tensors have another width
        ("", {"name": "vit_small"}, 6, True),
    ],
)
def test_only_known_keys_name_an_architecture(prefix, arguments, heads, is_assumed, tmp_path):
    content = {"state_dict": under(prefix, vit(dim=384)), "args": argparse.Namespace(**arguments)}
    stored = open_backbone(file_of(content, tmp_path))
    assert (stored.spec.heads, "heads" in stored.assumed) == (heads, is_assumed)


@pytest.mark.parametrize("start", ["", "image_", "img_", "rgb_", "norm_", "data_", "dataset."])
def test_the_usual_spellings_of_the_input_are_read(start, tmp_path):
    arguments = {f"{start}mean": [0.1] * 3, f"{start}std": [0.2] * 3, "global_crops_size": 48}
    stored = open_backbone(file_of({"state_dict": vit().state_dict(), "hyper_parameters": arguments}, tmp_path))
    assert (stored.mean, stored.std, stored.image_size) == ([0.1] * 3, [0.2] * 3, 48)


def test_the_settings_beside_a_file_are_used_if_they_describe_it(tmp_path, capsys):
    folder = saved("v2 registers", tmp_path / "folder")
    processor = {"image_mean": 0.25, "image_std": [0.5] * 3, "rescale_factor": 2 / 255, "size": 48, "crop_size": 40}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | {"do_center_crop": False}))
    (folder / "ema.safetensors").hardlink_to(folder / "model.safetensors")
    for name in ("model.safetensors", "ema.safetensors"):
        assert_matches(folder / name, with_transformers(folder))
        stored = open_backbone(folder / name)
        assert (stored.mean, stored.std, stored.image_size, stored.assumed) == ([0.125] * 3, [0.25] * 3, 48, {})
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | {"do_normalize": False}))
    assert (stored := open_backbone(folder)).mean == [0] * 3 and stored.std == [0.5] * 3
    assert is_same(file_of((other := vit()).state_dict(), folder), other)
    assert open_backbone(folder / "last.ckpt").mean == [0.485, 0.456, 0.406]
    official = export(source(SPECS["v3"], tmp_path / "source"), tmp_path / "official", "format=official")
    assert open_backbone(official / "model.pth").spec == SPECS["v3"]


def test_timms_architecture_gives_the_heads_and_an_activation_is_refused(tmp_path):
    sizes = {key: value for key, value in TINY.items() if key != "num_heads"}
    model = randomise(timm.create_model("vit_small_patch16_224", **sizes)).eval()
    timm.models._hub.save_for_hf(model, tmp_path, model_args=sizes, safe_serialization=True)
    assert_matches(tmp_path, model.forward_features)
    timm.models._hub.save_for_hf(model, tmp_path, model_args=sizes | {"act_layer": "relu"}, safe_serialization=True)
    with pytest.raises(UserError, match="act_layer=relu"):
        dinotrain.load_backbone(tmp_path)


def start(folder, photos, *overrides, recipe="dinov3_vits16", status=0):
    """One step that moves no weight, on the architecture of the weights that it is given."""
    overrides = *toy_overrides(recipe, f"data.path={photos}", f"run.dir={folder}", "run.steps=1"), *overrides
    own = [word for word in overrides if not word.startswith(("model.d", "model.heads=2", "model.ffn"))]
    assert main(["train", *own, "schedule.lr.peak=0", "schedule.lr.end=0", "schedule.momentum.peak=1"]) == status
    return folder


def test_a_run_starts_from_the_network_and_heads_that_it_is_given(photos, tmp_path, capsys):
    one, other = vit(heads=4), vit(heads=4)
    path = file_of({"online": one.state_dict(), "target": other.state_dict()}, tmp_path)
    start(tmp_path / "run", photos, f"init.weights={path}", status=2)
    assert "give init.network= one of the prefixes of its backbones: online., target." in capsys.readouterr().err
    run = start(tmp_path / "run", photos, f"init.weights={path}", "init.network=target", "model.heads=4")
    assert is_same(run, other) and "assumes 4 attention heads" in (run / "train.log").read_text()


def test_each_source_of_a_run_may_be_a_checkpoints_student(train, refusal, photos, tmp_path):
    first = train("first", *AT_PEAK_LR, "run.steps=2")
    student = dinotrain.load_backbone(first, "student").state_dict()
    assert not torch.equal(student["cls_token"], weights(first)["cls_token"])
    overrides = [f"init.weights={first}", "init.carry=teacher", f"distill.teacher={first}", f"gram.weights={first}"]
    overrides += [f"{key}.network=student" for key in ("init", "distill", "gram")] + ["schedule.gram_weight.peak=1"]
    saved = open_backbone(start(tmp_path / "second", photos, *overrides) / "checkpoints/step_00000001").checkpoint
    for prefix in ("ema.backbone.", "frozen_teacher.backbone.", "gram_teacher.backbone."):
        saved.load_into(found := {prefix + "cls_token": torch.empty(1, 32)})
        assert_same(found[prefix + "cls_token"], student["cls_token"])
    assert "holds one network; init.network=student" in refusal("x", f"init.weights={first}/backbone", overrides[4])
    assert "give distill.network=teacher" in refusal("x", f"distill.teacher={first}", "distill.network=ema")
    assert "without init.weights" in refusal("x", overrides[4])
    assert "both networks" in refusal("x", overrides[0], overrides[4], "init.carry=everything")


@pytest.mark.parametrize("name", ["model.safetensors", "training_only.safetensors", "backbone.json"])
def test_a_flipped_bit_in_a_folder_of_weights_is_noticed(name, tmp_path, capsys):
    folder = export(source(replace(ROPE, local_norm=True), tmp_path / "source"), tmp_path / "folder")
    data = bytearray((folder / name).read_bytes())
    data[data.index(b"0.25") + 3 if name == "backbone.json" else -9] ^= 1
    (folder / name).write_bytes(data)
    with pytest.raises(UserError, match=f"damaged: {name} is altered"):
        dinotrain.load_backbone(folder)
    export(folder, tmp_path / "out", status=2)
    assert f"{name} is altered" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_folder_of_format_2_opens_without_checksums(tmp_path):
    folder = export(source(SPECS["v2 gated with registers"], tmp_path / "source"), tmp_path / "folder")
    manifest = json.loads((folder / "backbone.json").read_text())
    old = {key: value for key, value in manifest.items() if key not in ("checksum", "checksums", "table_grid")}
    (folder / "backbone.json").write_text(json.dumps(old | {"format": 2}))
    assert_same(weights(folder), weights(tmp_path / "source"))


@pytest.mark.parametrize("name", ["model.safetensors", "model.pth"])
def test_a_failed_write_keeps_its_errno_and_names_the_file(name, tmp_path):
    (tmp_path / name).symlink_to("/dev/full")
    tensors = {"weight": torch.ones(1 << 16)}
    with pytest.raises(OSError, match=name) as raised:
        write_tensors(tmp_path / name, tensors, tensors.get)
    assert raised.value.errno == errno.ENOSPC

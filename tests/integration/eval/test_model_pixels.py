"""A model gets the pixels that it was trained on: in every command, in later stages and in other libraries."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import timm
import torch
import transformers
from PIL import Image

import dinotrain
from benchmarks.support.range_server import serving
from dinotrain import UnreadableImage, UserError
from dinotrain.cli.entry import main
from dinotrain.config.reading import Reading
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.weights.backbone import open_backbone
from dinotrain.weights.folder import write_folder
from tests.support.backbones import ROPE, export, source
from tests.support.field_files import noise, write_nifti, write_slide
from tests.support.paths import ROOT
from tests.support.released import unpack
from tests.support.toy import toy_overrides

WINDOW = "data.scans.window=[40,400]"
OTHER_WINDOW = "data.scans.window=[-600,1500]"


def trained(folder, data, *overrides, status=0):
    own = f"data.path={data}", f"run.dir={folder}", "run.steps=1", "log.report=false", "eval.holdout=0"
    assert main(["train", *toy_overrides("dinov3_vits16", *own, *overrides)]) == status
    return folder


def model_with(folder, **changes):
    stored = open_backbone(source(ROPE, folder.with_suffix(".plain")))
    folder.mkdir()
    write_folder(folder, replace(stored, **changes), "own")
    return folder


def run(*overrides):
    assert main([str(word) for word in overrides]) == 0


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    for number in range(4):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        volume = noise((20, 20, 4), np.int16, number)
        volume[:3], volume[-3:] = -1000, 3000
        write_nifti(folder / "ab"[number % 2] / f"{number}.nii", volume)
    return folder


@pytest.fixture(scope="module")
def windowed(scans, tmp_path_factory):
    return trained(
        tmp_path_factory.mktemp("runs") / "ct", scans, WINDOW, "checkpoint.snapshot_every=1", "model.layer_scale=1"
    )


@pytest.fixture
def features(tmp_path_factory):
    def embed(model, data, *overrides):
        out = dinotrain.embed(*overrides, model=model, data=data, out=tmp_path_factory.mktemp("features"))
        return np.load(out / "cls-000000.npy")

    return embed


def test_the_window_travels_with_every_form_of_a_backbone(windowed, scans, features, tmp_path):
    wanted = features(windowed, scans, WINDOW)
    np.testing.assert_array_equal(features(windowed, scans), wanted)
    assert np.abs(features(windowed, scans, "as_trained=false") - wanted).max() > 0.1
    exported = export(windowed, tmp_path / "exported")
    transformers.AutoModel.from_pretrained(exported).save_pretrained(tmp_path / "saved_again")
    teacher = export(windowed, tmp_path / "teacher", "format=official_teacher")
    run("import", teacher, f"out={tmp_path / 'imported'}", "gpus=2", "model.heads=2")
    forms = [windowed / name for name in ("backbone", "checkpoints/step_00000001", "snapshots/step_00000001")]
    forms += [exported, export(exported, tmp_path / "again", "format=official"), tmp_path / "saved_again"]
    for form in (*forms, teacher, tmp_path / "imported"):
        assert dinotrain.load_backbone(form).reading.windows == [[40, 400]]
    assert "data.scans.window=[40,400]" in (exported / "README.md").read_text()


@pytest.mark.parametrize("word", [OTHER_WINDOW, "data.scans.window=null", "data.scans={window: null}"])
def test_another_window_is_refused_unless_it_is_meant(windowed, scans, features, word):
    with pytest.raises(UserError, match=r"trained with data.scans.window=\[40,400\].*as_trained=false"):
        features(windowed, scans, word)
    assert len(features(windowed, scans, word, "as_trained=false")) == 16


def test_compared_models_get_their_own_windows_or_else_the_first_ones(windowed, scans, tmp_path):
    lungs = model_with(tmp_path / "lungs", reading=Reading(windows=[[-600, 1500]]), image_size=16)
    plain = model_with(tmp_path / "photos", image_size=16)
    table = dinotrain.evaluate(model=windowed, compare=[lungs, plain], train=scans, holdout=0.5, out=tmp_path / "out")
    results = [json.loads((tmp_path / "out" / row["results"]).read_text()) for row in table["models"]]
    assert [one["settings"]["data"]["scans"]["window"] for one in results] == [[40, 400], [-600, 1500], [40, 400]]
    pictures = []
    for other in (lungs, model_with(tmp_path / "same_weights", **vars(open_backbone(lungs)) | {"reading": Reading()})):
        out = tmp_path / f"{other.name}.png"
        run("visualize", "task=similarity", f"model={windowed}", f"compare={other}", f"data.path={scans}", f"out={out}")
        pictures.append(out.read_bytes())
    assert pictures[0] != pictures[1]


def test_a_selection_and_a_pack_bring_their_window(windowed, scans, features, tmp_path, capsys):
    selection, pack = tmp_path / "selection", tmp_path / "pack"
    run("curate", f"model={windowed}", f"data.path={scans}", "size=8", "duplicates.remove=false", f"out={selection}")
    assert open_backbone(trained(tmp_path / "run", selection)).reading.windows == [[40, 400]]
    run("pack", f"data.path={scans}", OTHER_WINDOW, f"out={pack}", "workers=1")
    with pytest.raises(UserError, match=r"these scans have data.scans.window=\[-600,1500\]"):
        features(windowed, pack)
    trained(tmp_path / "next", pack, f"init.weights={windowed}", status=2)
    assert f"give {OTHER_WINDOW}" in capsys.readouterr().err


def test_a_pack_brings_its_window_however_it_is_named(scans, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    run("pack", f"data.path={scans}", WINDOW, f"out={tmp_path / 'packs/ct'}", "workers=1")
    with serving(tmp_path) as server:
        for path in (f"{tmp_path}/packs", f"{tmp_path}/packs/*/*.tar", f"{server.url}/packs/ct"):
            assert reading_of(open_source(path, "data.path")).windows == [[40, 400]]


@pytest.mark.parametrize(("kind", "file"), [("huggingface", "model.safetensors"), ("official", "model.pth")])
def test_a_file_of_weights_keeps_its_pixels_when_it_is_copied_alone(kind, file, tmp_path):
    model = model_with(tmp_path / "model", reading=Reading(windows=[[40, 400]]), standardises=True)
    alone = shutil.copy(export(model, tmp_path / "exported", f"format={kind}") / file, tmp_path)
    stored = open_backbone(alone, heads=ROPE.heads)
    assert stored.standardises and stored.reading.windows == [[40, 400]]
    if kind == "official":
        assert all(isinstance(value, torch.Tensor) for value in torch.load(alone).values())


def test_deep_integers_that_get_no_window_are_refused(windowed, features, tmp_path):
    for name, kind in (("deep.png", np.uint16), ("shown.png", np.uint8)):
        Image.fromarray(noise((20, 20), kind)).save(tmp_path / name)
    with pytest.raises(UserError, match=r"window=\[40,400\], which applies only to DICOM and NIfTI"):
        features(windowed, tmp_path / "deep.png")
    assert len(features(windowed, tmp_path / "deep.png", "as_trained=false")) == 1
    assert len(features(windowed, tmp_path / "shown.png")) == 1


def test_a_folder_of_the_hubs_cache_needs_a_processor_in_either_file(tmp_path):
    folder = tmp_path / "models--lab--vit/snapshots" / ("a" * 40)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 64}
    transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=32)).save_pretrained(folder)
    with pytest.raises(UserError, match="lab/vit does not state its normalisation"):
        open_backbone(folder)
    processor = transformers.ViTImageProcessor().to_dict()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor}))
    assert open_backbone(folder).mean == list(transformers.AutoImageProcessor.from_pretrained(folder).image_mean)


def test_later_stages_keep_the_window_and_only_a_learning_network_may_get_another(windowed, scans, tmp_path, capsys):
    for word in (f"init.weights={windowed}/backbone", f"distill.teacher={windowed}"):
        overrides = toy_overrides("dinov3_vits16", f"data.path={scans}", f"run.dir={tmp_path / 'none'}", word)
        assert dinotrain.load_config(overrides).data.scans.window == [40, 400]
    adapted = trained(tmp_path / "adapted", scans, f"init.weights={windowed}", OTHER_WINDOW)
    assert open_backbone(adapted).reading.windows == [[-600, 1500]]
    trained(tmp_path / "student", scans, f"distill.teacher={windowed}", OTHER_WINDOW, status=2)
    assert "It is frozen" in capsys.readouterr().err
    gram = f"gram.weights={windowed}", "schedule.gram_weight.peak=1"
    trained(tmp_path / "anchored", scans, *gram, WINDOW, "data.standardise=true", status=2)
    assert "needs data.standardise=false" in capsys.readouterr().err


def test_a_fine_tuned_model_keeps_the_window_of_its_fine_tuning(scans, tmp_path):
    settings = {
        "task": "finetune",
        "train": scans,
        "holdout": 0.5,
        "steps": 1,
        "step_batch": 4,
        "out": tmp_path / "out",
    }
    dinotrain.evaluate(WINDOW, model=model_with(tmp_path / "model"), **settings)
    assert open_backbone(tmp_path / "out/finetuned").reading.windows == [[40, 400]]


def test_slides_are_read_at_the_scale_at_which_the_runs_were_scanned(features, tmp_path):
    coarse = write_slide(tmp_path / "coarse/a.svs", noise((128, 128, 3)), microns=0.5)
    fine = write_slide(tmp_path / "fine/a.svs", noise((128, 128, 3)), microns=0.25)
    model = trained(tmp_path / "run", coarse, "data.tiles.size=32")
    assert (len(features(model, coarse)), len(features(model, fine))) == (16, 4)
    assert len(features(model, fine, "data.tiles.magnification=20")) == 4
    with pytest.raises(UserError, match=r"data.tiles.microns=0.5, and these slides are read at 0.25"):
        features(model, fine, "data.tiles.microns=0.25")


def test_a_model_that_saw_several_windows_is_told_which(scans, features, tmp_path):
    model = model_with(tmp_path / "model", reading=Reading(windows=[[40, 400], [-600, 1500]]))
    with pytest.raises(UserError, match=r"\[40,400\] or data.scans.window=\[-600,1500\]"):
        features(model, scans)
    assert len(features(model, scans, OTHER_WINDOW)) == 16


def test_a_released_run_knows_its_reading_from_its_settings(tmp_path):
    unpack(ROOT / "tests/stored/fields/89fe6a5.tar.xz", tmp_path)
    folder = tmp_path / "runs/nifti"
    window = open_backbone(next(folder.glob("checkpoints/step_*"))).checkpoint.config.data.scans.window
    assert window and open_backbone(folder).reading.windows == [window]
    shutil.rmtree(folder / "checkpoints")
    assert open_backbone(folder / "backbone").reading.windows == [window]


def test_values_of_another_range_are_refused(windowed, features, tmp_path):
    large, deep = noise((20, 20, 3), np.float32), noise((20, 20, 3), np.uint16)
    for name, values in {"large": large, "deep": deep}.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", values, photometric="rgb")
    usual = model_with(tmp_path / "usual")
    of_large = model_with(tmp_path / "of_large", unit_range=False, mean=[120.0] * 3, std=[40.0] * 3)
    for model, name, values in ((usual, "large", large), (of_large, "deep", deep)):
        with pytest.raises(UserError, match="0 to 1"):
            features(model, tmp_path / f"{name}.tif")
        with pytest.raises(UnreadableImage, match="0 to 1"):
            dinotrain.preprocessing(dinotrain.load_backbone(model))(values)
        assert len(features(model, tmp_path / f"{name}.tif", "as_trained=false")) == 1
    assert len(features(of_large, tmp_path / "large.tif")) == 1
    transform = dinotrain.preprocessing(dinotrain.load_backbone(windowed))
    with pytest.raises(UnreadableImage, match=r"window=\[40,400\]"):
        transform(noise((20, 20), np.int16))
    assert transform(large / 200).shape == (3, 16, 16)


@pytest.mark.parametrize("size", [24, 32, 40, 56, 72])
def test_the_processor_gives_our_pixels_for_any_shape(size, tmp_path):
    stored = open_backbone(source(ROPE, tmp_path / "source"))
    write_folder(tmp_path, replace(stored, image_size=size), "huggingface")
    theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    ours = dinotrain.preprocessing(dinotrain.load_backbone(tmp_path))
    for shape in ((20, 20, 3), (256, 256, 3), (217, 300, 3), (330, 211), (7, 900, 3)):
        image = Image.fromarray(noise(shape))
        torch.testing.assert_close(theirs(image, return_tensors="pt").pixel_values[0], ours(image), atol=1e-4, rtol=0)
    (tmp_path / "backbone.json").unlink()
    assert open_backbone(tmp_path).image_size == size


@pytest.mark.parametrize(
    "changes", [{"standardises": True}, {"unit_range": False}, {"reading": Reading(windows=[[40, 400]])}]
)
def test_no_library_is_given_a_transform_that_would_mislead(changes, tmp_path):
    model = model_with(tmp_path / "model", **changes)
    out = export(model, tmp_path / "out")
    assert not (out / "preprocessor_config.json").exists()
    assert "AutoImageProcessor" not in (out / "README.md").read_text()
    loaded = timm.create_model(f"local-dir:{export(model, tmp_path / 'timm', 'format=timm')}", pretrained=True)
    with pytest.raises(KeyError, match=r"use dinotrain\.preprocessing"):
        timm.data.create_transform(**timm.data.resolve_model_data_config(loaded))

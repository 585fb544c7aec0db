"""Weights that would be used wrongly are refused: an unknown normalisation, an adapter, a failing CRC."""

import json
import tarfile
import zipfile

import pytest
import torch
from huggingface_hub import constants

import dinotrain
from dinotrain import UserError
from dinotrain.cli.entry import main
from tests.support.foreign_models import saved, vit
from tests.support.hub_mirror import MEAN, OLD, put_in_cache
from tests.support.paths import ROOT


@pytest.fixture
def hub(request):
    """The mirror's folder of a model, and that model's id."""
    return request.getfixturevalue("mirror").root / OLD, request.getfixturevalue("name")


def test_a_cached_model_without_its_processor_waits_for_the_hub(hub, monkeypatch):
    _, model = hub
    put_in_cache(model, "config.json", "model.safetensors")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        for _ in range(2):
            with pytest.raises(UserError, match=r"cached without its preprocessor_config\.json"):
                dinotrain.load_backbone(model)
    assert dinotrain.load_backbone(model).mean == MEAN


def test_a_hub_model_that_states_no_normalisation_is_refused(hub):
    folder, model = hub
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="does not state its normalisation"):
        dinotrain.load_backbone(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_std": None}, "image_std"),
        ({"image_mean": [0.5, 0.5]}, "image_mean"),
        ({"rescale_factor": 1 / 65535}, "rescale_factor"),
        ({"do_flip_channel_order": True}, "do_flip_channel_order"),
    ],
)
def test_a_processor_that_leaves_a_doubt_is_refused(changes, message, tmp_path):
    processor = {"image_mean": MEAN, "image_std": MEAN} | changes
    (saved("v1", tmp_path) / "preprocessor_config.json").write_text(json.dumps(processor))
    with pytest.raises(UserError, match=message):
        dinotrain.load_backbone(tmp_path)


@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_is_refused_in_a_folder_and_on_the_hub(hub, has_base):
    folder, model = hub
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    if has_base:
        assert dinotrain.load_backbone(folder / "model.safetensors").mean == MEAN
    else:
        (folder / "config.json").unlink()
    for given in (folder, model):
        with pytest.raises(UserError, match="PEFT adapter"):
            dinotrain.load_backbone(given)


def flip_a_bit_in(path, values):
    path.write_bytes(path.read_bytes().replace(values, bytes([values[0] ^ 1]) + values[1:]))


def test_a_failing_crc_is_refused_and_a_file_without_any_opens(tmp_path):
    state, path = vit().state_dict(), tmp_path / "model.pth"
    torch.save(state, path)
    flip_a_bit_in(path, state["pos_embed"].numpy().tobytes())
    with pytest.raises(UserError, match=r"damaged .*CRC"):
        dinotrain.load_backbone(path)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert zipfile.ZipFile(path).testzip() and dinotrain.load_backbone(path).spec.dim == 64


def test_an_import_with_a_failing_crc_writes_nothing(tmp_path, capsys):
    with tarfile.open(ROOT / "tests/vectors/official_run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    theirs = tmp_path / "official_run"
    bias = dinotrain.load_backbone(theirs).norm.weight.detach().numpy()
    flip_a_bit_in(theirs / "ckpt/11/__0_0.distcp", bias[:4].tobytes())
    assert main(["import", str(theirs), f"out={tmp_path / 'ours'}", "gpus=2"]) == 2
    assert "CRC" in capsys.readouterr().err and list(tmp_path.iterdir()) == [theirs]

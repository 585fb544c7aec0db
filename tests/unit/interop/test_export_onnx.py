"""`format=onnx` and `torch.export` give models whose batch size is free."""

import json
import subprocess
import sys
from dataclasses import replace

import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import dinotrain
from dinotrain.inference.heads.dense import DepthHead, SegmentationHead, dense_spec, patch_maps
from dinotrain.inference.heads.image_level import NeighbourHead
from dinotrain.interop.export import onnx_file
from tests.support.backbones import ROPE, SPECS, TABLE, export, source
from tests.support.exported_heads import CROP_SHARE, NAMES, SIZE, linear_head, store_head, store_head_on
from tests.support.paths import ROOT

ONE_BLOCK = replace(TABLE, depth=1)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def run(folder, images):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    arrays = session.run(None, {"images": images.numpy()})
    return {output.name: torch.from_numpy(array) for output, array in zip(session.get_outputs(), arrays, strict=True)}


def metadata(folder):
    entries = onnxruntime.InferenceSession(folder / "model.onnx").get_modelmeta().custom_metadata_map
    return {key: json.loads(text) for key, text in entries.items()}


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0, check_dtype=False)


@pytest.mark.parametrize("name", ["v2 gated with registers", "v3", "convnext", "resnet"])
def test_a_backbone_agrees_with_pytorch_at_any_batch_size(name, tmp_path, capfd):
    model = source(SPECS[name], tmp_path / "source")
    out = export(model, tmp_path / "out", "format=onnx", "image_size=64")
    shown = capfd.readouterr()
    assert len(shown.out.splitlines()) == 2 and not shown.err
    assert sorted(path.name for path in out.iterdir()) == ["README.md", "model.onnx"]
    for batch in (1, 5):
        images = torch.randn(batch, 3, 64, 64)
        assert_close(run(out, images), dinotrain.load_backbone(model)(images)._asdict())

    assert metadata(out)["preprocessing"].items() >= {"image_size": 64, "mean": [0.5] * 3, "crop_share": 0.875}.items()
    content = (out / "model.onnx").read_bytes() + (out / "README.md").read_bytes()
    for private in (ROOT, tmp_path, sys.prefix, "stack_trace"):
        assert str(private).encode() not in content


def test_a_linear_head_on_several_blocks_with_its_weights_in_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_MAX_INLINE_BYTES", 0)
    head = linear_head(3 * 32, blocks=2, mean_patch=True)
    folder, backbone = store_head(tmp_path, TABLE, head, "linear")
    out = export(folder, tmp_path / "out", "format=onnx")
    assert (out / "model.onnx.data").exists()
    images = torch.randn(3, 3, SIZE, SIZE)
    features = head.features(backbone, images)
    assert_close(run(out, images), {"probabilities": head(features), "features": features})
    stated = metadata(out)
    assert stated["names"] == NAMES and stated["preprocessing"]["crop_share"] == CROP_SHARE


def test_nearest_neighbours_vote_in_the_file(tmp_path):
    head = NeighbourHead(F.normalize(torch.randn(40, 32)), torch.arange(40) % 3, NAMES, k=5)
    folder, backbone = store_head(tmp_path, ONE_BLOCK, head, "knn")
    out = export(folder, tmp_path / "out", "format=onnx")
    images = torch.randn(3, 3, SIZE, SIZE)
    assert_close(run(out, images)["probabilities"], head(backbone(images).cls))
    assert "labels of 40 training images" in (out / "README.md").read_text()


def dense_predictions(head, backbone, images):
    backbone.spec = dense_spec(backbone.spec)
    outputs = [head(patch_maps(backbone, torch.stack(head.views(image)))) for image in images]
    return torch.stack([head.merge(output, (SIZE, SIZE), (SIZE, SIZE)) for output in outputs])


def test_a_mask_has_the_values_of_the_training_masks(tmp_path):
    model = source(SPECS["convnext"], tmp_path / "source")
    images = torch.randn(3, 3, SIZE, SIZE)
    mean_patch = dinotrain.load_backbone(model)(images).patches.mean((0, 1))
    weight = torch.randn(3, 32)
    head = SegmentationHead(weight, -weight @ mean_patch, [0.0, 128.0, 255.0])  # No class wins everywhere.
    folder, backbone = store_head_on(model, head, "segmentation")
    out = export(folder, tmp_path / "out", "format=onnx")
    found = run(out, images)
    wanted = torch.tensor([0, 128, 255])[dense_predictions(head, backbone, images)]
    assert found["logits"].shape == (3, 3, SIZE, SIZE) and metadata(out)["mask_values"] == [0, 128, 255]
    assert len(wanted.unique()) > 1 and (found["mask"] == wanted).float().mean() > 0.999


def test_depths_are_in_metres_and_averaged_with_the_mirror_image(tmp_path):
    head = DepthHead(torch.randn(8, 32), torch.zeros(8), max_depth=10.0, unit=0.001)
    folder, backbone = store_head(tmp_path, ONE_BLOCK, head, "depth")
    out = export(folder, tmp_path / "out", "format=onnx")
    images = torch.randn(3, 3, SIZE, SIZE)
    assert_close(run(out, images), {"depth": dense_predictions(head, backbone, images)})


def test_a_file_that_computes_something_else_is_not_kept(tmp_path, monkeypatch, capsys):
    def save_and_change_the_source(file, graph, *arguments):
        save(file, graph, *arguments)
        graph.backbone.norm.bias.add_(0.01)

    save = onnx_file._save
    monkeypatch.setattr(onnx_file, "_save", save_and_change_the_source)
    export(source(ONE_BLOCK, tmp_path / "source"), tmp_path / "out", "format=onnx", status=2)
    assert "`cls` differs from PyTorch's" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_bf16_and_a_missing_extra_are_refused(tmp_path, monkeypatch, capsys):
    model = source(ROPE, tmp_path / "source")
    export(model, tmp_path / "out", "format=onnx", "dtype=bf16", status=2)
    assert "leave out dtype=bf16" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    export(model, tmp_path / "out", "format=onnx", status=2)
    assert "pip install 'dinotrain[onnx]'" in capsys.readouterr().err


def export_program(module, channels=3):
    example = torch.zeros(2, channels, 64, 64)
    return torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))


@pytest.mark.parametrize("name", ["v2", "v3", "convnext"])
def test_torch_export_leaves_the_batch_size_free(name, tmp_path):
    spec = SPECS[name]
    backbone = dinotrain.load_backbone(source(spec, tmp_path / "source"))
    exported = export_program(backbone, spec.channels).module()
    for batch in (1, 5):
        images = torch.randn(batch, spec.channels, 64, 64)
        assert_close(exported(images), backbone(images))


class PlainOutputs(torch.nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, images):
        return tuple(self.backbone(images))


def test_a_saved_program_runs_without_dinotrain(tmp_path):
    backbone = dinotrain.load_backbone(source(ROPE, tmp_path / "source"))
    torch.export.save(export_program(PlainOutputs(backbone)), tmp_path / "backbone.pt2")
    script = (
        "import sys, torch\n"
        "sys.modules['dinotrain'] = None\n"
        "torch.save(torch.export.load('backbone.pt2').module()(torch.ones(1, 3, 64, 64)), 'features.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "features.pt"), tuple(backbone(torch.ones(1, 3, 64, 64))))

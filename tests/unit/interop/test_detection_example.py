"""`examples/detection.py` trains a detector of transformers on an export."""

import json
import runpy

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

import dinotrain
from tests.support.backbones import SPECS, export, source
from tests.support.plugged import EXAMPLES
from tests.support.tensors import relative_error


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLES / "detection.py"))


def draw_squares(folder):
    coco = {"categories": [{"id": 3, "name": "red"}, {"id": 7, "name": "blue"}], "images": [], "annotations": []}
    for number in range(4):
        category = coco["categories"][number % 2]
        left = 4 + 8 * number
        image = Image.new("RGB", (64, 48))
        ImageDraw.Draw(image).rectangle([left, 10, left + 20, 30], category["name"])
        image.save(folder / f"{number}.png")
        coco["images"].append({"id": number, "file_name": f"{number}.png"})
        box = {"image_id": number, "category_id": category["id"], "bbox": [left, 10, 20, 20], "area": 400}
        coco["annotations"].append(box)
    (folder / "boxes.json").write_text(json.dumps(coco))
    return folder / "boxes.json"


@pytest.mark.parametrize("name", ["v2 gated with registers", "v3", "convnext", "resnet"])
@torch.no_grad()
def test_the_detector_starts_from_the_exported_weights(name, example, tmp_path):
    exported = export(source(SPECS[name], tmp_path / "source"), tmp_path / "exported")
    detector = example["build_detector"](exported, ["a", "b"], encoder_layers=1, decoder_layers=2).eval()
    images = torch.randn(2, 3, 32, 32)
    (found,) = detector.model.backbone.model(images).feature_maps
    ((_, wanted),) = dinotrain.load_backbone(tmp_path / "source").intermediate(images, [-1], as_maps=True)
    assert relative_error(found, wanted) < 1e-4


def test_training_lowers_the_loss_and_the_detector_opens_in_a_pipeline(example, tmp_path):
    exported = export(source(SPECS["v3"], tmp_path / "source"), tmp_path / "exported")
    paths = [exported, tmp_path, draw_squares(tmp_path), tmp_path / "detector"]
    losses = example["main"]([*map(str, paths), "--size=64", "--epochs=12", "--layers=2"])
    assert losses[-1] < 0.8 * losses[0]

    detect = transformers.pipeline("object-detection", model=str(tmp_path / "detector"))
    boxes = detect(str(tmp_path / "0.png"), threshold=0)
    assert boxes and {box["label"] for box in boxes} <= {"red", "blue"}

"""docs/tutorials/segmentation.md on drawn cells, with a toy model."""

import json
import re
import shlex

import numpy as np
from PIL import Image, ImageDraw

from dinotrain.cli.entry import main
from tests.support.paths import ROOT

SIDE = 60
COLOURS = {0: (250, 240, 150), 128: (200, 150, 110), 255: (90, 10, 60)}


def draw_cell(rng):
    x, y = rng.uniform(22, SIDE - 22, 2)
    radius = rng.uniform(15, 21)
    mask = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(mask).circle((x, y), radius, 128)
    ImageDraw.Draw(mask).circle((x + rng.uniform(-4, 4), y), 0.55 * radius, 255)
    pixels = rng.normal(0, 3, (SIDE, SIDE, 3))
    for value, colour in COLOURS.items():
        pixels[np.array(mask) == value] += colour
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask


def test_the_page_leads_from_cells_to_masks_and_an_onnx_file(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("cells/images", "cells/masks", "new_cells", "facebook"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "facebook/dinov2-small").symlink_to(model)  # a toy under that name
    rng = np.random.default_rng(0)
    for number in range(15):
        image, mask = draw_cell(rng)
        image.save(f"cells/images/{number:03d}.jpg")
        mask.save(f"cells/masks/{number:03d}.png")
    image, truth = draw_cell(rng)
    image.save("new_cells/001.jpg")

    text = (ROOT / "docs/tutorials/segmentation.md").read_text()
    for line in re.findall(r"^dinotrain (.*)", text.replace("\\\n", ""), re.MULTILINE):
        toy = ["steps=30", "step_batch=2", "lr=0.05"] if line.startswith("eval") else []
        assert main([*shlex.split(line), *toy]) == 0

    results = json.loads((tmp_path / "segmenter/results.json").read_text())
    assert list(results["IoU"]) == ["0", "128", "255"] and results["mIoU"] > 70
    predicted = np.array(Image.open("predicted/masks/001.png"))
    assert set(np.unique(predicted)) == set(COLOURS) and (predicted == np.array(truth)).mean() > 0.9

    (program,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    names = {}
    exec(program, names)
    from_onnx = Image.fromarray(names["masks"][0].astype(np.uint8)).resize(truth.size, Image.Resampling.NEAREST)
    assert (np.array(from_onnx) == predicted).mean() > 0.98

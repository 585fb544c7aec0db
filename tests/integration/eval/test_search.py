"""Two ranks write the table that one writes, with an exact search and with an index that they build together."""

import json
import shutil

import numpy as np

from dinotrain.cli.entry import main
from dinotrain.inference.embeddings.loading import load_features
from dinotrain.similarity_search.index import FOLDER
from dinotrain.similarity_search.searcher import MIN_INDEXED_IMAGES, MIN_INDEXED_QUERIES
from tests.support.backbones import SPECS, source
from tests.support.field_files import noise, write_hdf5
from tests.support.processes import torchrun
from tests.support.stored_features import read_hits, write_features


def test_two_ranks_find_the_same_images(photos, tmp_path, capsys):
    model = source(SPECS["v3"], tmp_path / "model")
    shutil.copytree(photos, tmp_path / "photos")
    (tmp_path / "photos/red/7.jpg").write_text("broken")  # in a batch of the second rank
    write_hdf5(tmp_path / "many.h5", images=noise((MIN_INDEXED_QUERIES + 50, 16, 16, 3)))
    embed = ["embed", f"model={model}", "image_size=16"]
    assert main([*embed, f"data.path={tmp_path}/photos", f"out={tmp_path}/small"]) == 0
    assert main([*embed, f"data.path={tmp_path}/many.h5", f"out={tmp_path}/large1"]) == 0
    centres = load_features(tmp_path / "large1").features
    rng = np.random.default_rng(0)
    vectors = centres[rng.integers(len(centres), size=MIN_INDEXED_IMAGES)]
    write_features(tmp_path / "large1", vectors + 0.3 * centres.std(0) * rng.standard_normal(vectors.shape, "f4"))
    shutil.copytree(tmp_path / "large1", tmp_path / "large2")

    def commands(ranks):
        small = [f"model={model}", f"pool={tmp_path}/small", f"data.path={tmp_path}/photos"]
        large = [f"model={model}", f"pool={tmp_path}/large{ranks}", f"data.path={tmp_path}/many.h5"]
        return [
            ["search", *small, "batch=6", f"out={tmp_path}/exact{ranks}.csv"],
            ["search", *small, f"out={tmp_path}/one_batch{ranks}.csv"],
            ["search", *large, f"out={tmp_path}/indexed{ranks}.csv"],
            ["visualize", "task=neighbours", *small, f"out={tmp_path}/drawn{ranks}.png"],
        ]

    assert not any(main(command) for command in commands(1))
    shown = torchrun(2, "-m", "tests.support.eval_script", json.dumps(commands(2)))
    for text in (shown, capsys.readouterr().out):
        assert text.count("unreadable query") == 2 and text.count("building an index") == 1
        assert "with a recall of at least 0.95" in text
    for name in ("exact?.csv", "one_batch?.csv", "indexed?.csv", "drawn?.png"):
        first, second = (path.read_bytes() for path in tmp_path.glob(name))
        assert first == second, name
    assert len(read_hits(tmp_path / "indexed2.csv")) == 10 * len(centres)

    shutil.copytree(tmp_path / "large2" / FOLDER, tmp_path / "small" / FOLDER)
    assert main([*embed, f"data.path={tmp_path}/photos", f"out={tmp_path}/small"]) == 0

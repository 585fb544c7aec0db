"""A user's dataset serves every command that reads images."""

import json
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.data.batches import draw_batch
from dinotrain.data.sources.opening import open_data, open_source
from tests.support.plugged import write_plugin, write_users_file
from tests.support.run_outputs import losses, records
from tests.support.source_contents import contents
from tests.support.toy import toy_config

NUMBERED = """
from PIL import Image

@dinotrain.register("numbered")
@dataclass
class Numbered(dinotrain.Dataset):
    form: str = "array"
    first: int = 0
    bad: int = -1
    classes = ("odd", "even")

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == self.bad:
            raise dinotrain.UnreadableImage("torn")
        pixels = np.full((20, 24, 3), 10 * (self.first + index), np.uint8)
        forms = {"array": pixels, "pillow": Image.fromarray(pixels), "palette": Image.fromarray(pixels).quantize()}
        forms |= {"tensor": torch.from_numpy(pixels).permute(2, 0, 1), "text": 3}
        return forms[self.form], 1 - index % 2, {"number": index, "place": np.array([index, 0.5])}

@dinotrain.register("reads")
class Reads(dinotrain.Loss):
    def __call__(self, cls, meta):
        return cls.mean()
"""


def numbered(tmp_path, *overrides):
    return toy_config("dinov3_vits16", write_plugin(tmp_path, NUMBERED), "data.path=ext:numbered", *overrides)


@pytest.mark.parametrize("form", ["array", "pillow", "palette", "tensor"])
def test_every_form_of_image_gives_the_same_pixels(tmp_path, form):
    key, name, pixels = contents(open_data(numbered(tmp_path, f"ext.numbered.form={form}")))[3]
    assert (key, name) == ("3", "odd") and np.array_equal(pixels, np.full((20, 24, 3), 30))


def test_metadata_belongs_to_the_image_that_was_used(tmp_path):
    config = numbered(tmp_path, "ext.numbered.bad=5", "ext.reads.weight=1", "batch.size=12", "batch.micro=12")
    batch = draw_batch(config, open_data(config), 0, 0)
    assert batch.unreadable == ["ext:numbered[5]: torn"] and 5 not in batch.meta["number"]
    assert batch.global_crops.pixels[:12, 0, 0, 0].tolist() == (10 * batch.meta["number"]).tolist()
    assert batch.meta["label"].tolist() == (1 - batch.meta["number"] % 2).tolist()
    assert (batch.meta["place"].dtype, batch.meta["place"].shape) == (torch.float32, (12, 2))


def test_other_items_are_a_change_of_the_data_and_a_moved_table_is_not(train, refusal, tmp_path, photos):
    dataset = write_plugin(tmp_path, NUMBERED)
    train("run", dataset, "data.path=ext:numbered", "run.stop_at=2", "eval.val=ext:numbered:first=1", "eval.k=1")
    assert "the images or their mixture have changed" in refusal("run", dataset, "data.path=ext:numbered:first=2")
    mine = write_users_file(tmp_path, photos)[:3]
    train("other", *mine, "run.stop_at=2")
    (tmp_path / "slides").rename(tmp_path / "moved")
    train("other", *mine[:2], f"ext.slides.table={tmp_path / 'moved/table.csv'}")


def test_a_dataset_of_files_trains_as_their_folder_does_and_joins_a_mixture(train, tmp_path, photos, finished_run):
    mine = write_users_file(tmp_path, photos)[:3]
    assert losses(train("own", *mine)) == losses(finished_run)
    (tmp_path / "mix.yaml").write_text(f"sources: {{own: {{path: 'ext:slides'}}, folder: {{path: {photos}}}}}")
    run = train("mixed", *mine, f"data.path={tmp_path / 'mix.yaml'}")
    assert records(run / "metrics.jsonl")[-1]["images/own"] == 24


def test_it_serves_embed_eval_stats_pack_and_curate(train, tmp_path, photos, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, mine = f"model={train('run')}", write_users_file(tmp_path, photos)[:3]
    own, folder = (
        dinotrain.embed(model, *data, out=out) for data, out in ((mine, "a"), ([f"data.path={photos}"], "b"))
    )
    assert np.array_equal(np.load(own / "cls-000000.npy"), np.load(folder / "cls-000000.npy"))
    scores = [
        dinotrain.evaluate(model, *data, holdout=0.3, k=[3], out=out)
        for data, out in ((mine, "c"), ([f"train={photos}"], "d"))
    ]
    assert scores[0]["top1"] == scores[1]["top1"]
    assert main(["stats", *mine]) == main(["pack", *mine, "out=packed", "workers=2", "images_per_shard=12"]) == 0
    with tarfile.open("packed/shard-000000.tar") as shard:
        about = json.load(shard.extractfile("0000000000.json"))
    assert about["metadata"] == {"site": int(about["source_key"]) % 3}
    assert len(open_source("packed", "data.path")) == 24
    assert main(["curate", model, *mine, "size=10", "duplicates.threshold=1", "out=curated"]) == 0
    assert len(losses(train("on_selection", *mine, "data.path=curated", "ext.site.weight=1"))) == 6


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["ext.numbered.form=text"], "has an image of the type int"),
        (["ext.numbered.form=other"], "plugin.py:27: KeyError: 'other'"),
        (["data.path=ext:numbred"], "did you mean numbered"),
        (["data.path=ext:reads"], "needs a Dataset here, and reads is a Loss"),
        (["data.path=ext:numbered:frist=1"], "did you mean first"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(refusal, tmp_path, more, message):
    assert message in refusal("run", write_plugin(tmp_path, NUMBERED), "data.path=ext:numbered", *more)
    assert not (tmp_path / "run").exists()


def test_a_file_that_pillow_cannot_read_counts_as_unreadable(tmp_path, photos):
    (tmp_path / "0.jpg").write_bytes((photos / "red/0.jpg").read_bytes()[:-200])
    (tmp_path / "1.jpg").write_text("no image")

    @dinotrain.register("opened_by_pillow")
    class Opened(dinotrain.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return Image.open(tmp_path / f"{index}.jpg").convert("RGB")

    for index in range(2):
        with pytest.raises(dinotrain.UnreadableImage):
            open_source("ext:opened_by_pillow", "data.path").fetch(index)


def test_each_worker_opens_its_own_file(train, tmp_path):
    (tmp_path / "pixels").write_bytes(np.random.default_rng(0).bytes(24 * 768))
    body = """
import os

@dinotrain.register("lazy")
class Lazy(dinotrain.Dataset):
    path: Path
    file = None

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if self.file is None:
            self.file, self.opener = open(self.path, "rb", 0), os.getpid()
        assert self.opener == os.getpid()
        self.file.seek(768 * index)
        return np.frombuffer(self.file.read(768), np.uint8).reshape(16, 16, 3)
"""
    lazy = write_plugin(tmp_path, body), "data.path=ext:lazy", f"ext.lazy.path={tmp_path / 'pixels'}"
    assert losses(train("workers", *lazy, "data.workers=2")) == losses(train("none", *lazy))

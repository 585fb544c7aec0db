import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.metrics import average_precision_score, jaccard_score, root_mean_squared_error
from sklearn.neighbors import KNeighborsClassifier

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.data.sources.sample import SampleSource
from dinotrain.eval.datasets.pairs import find_pairs
from dinotrain.eval.metrics import class_ious, confusion_matrix, depth_errors
from dinotrain.inference import search
from dinotrain.inference.inside import last_tokens
from tests.support.pretrained import released_model
from tests.support.processes import torchrun
from tests.support.run_outputs import weights
from tests.support.shapes import draw_shapes


@pytest.fixture(scope="module")
def clothes(tmp_path_factory):
    """`train` and `val`, whose sizes do not divide by 3. Each has a class that the other lacks."""
    root, source = tmp_path_factory.mktemp("clothes"), SampleSource("test")
    for index in range(330):
        split, name = "train" if index < 250 else "val", source.classes[source.label(index)]
        if (split, name) not in (("train", "bag"), ("val", "coat")):
            (root / split / name).mkdir(parents=True, exist_ok=True)
            (root / split / name / source.key(index)).write_bytes(source.fetch(index))
    (root / "val/dress/broken.jpg").touch()
    return root


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return draw_shapes(tmp_path_factory.mktemp("shapes"), 10, 40)


def command(model, out, *overrides):
    return ["eval", f"model={model}", f"out={out}", "image_size=32", "batch=16", "device=cpu", *map(str, overrides)]


def evaluate(model, out, *overrides):
    assert main(command(model, out, *overrides)) == 0
    return json.loads((out / "results.json").read_text())


def embedded(model, data, out, *overrides):
    assert main(["embed", f"model={model}", f"data.path={data}", f"out={out}", "image_size=32", *overrides]) == 0
    kinds = {path.name.partition("-")[0] for path in out.glob("*.npy")}
    return {kind: np.concatenate([np.load(path) for path in sorted(out.glob(f"{kind}-*"))]) for kind in kinds}


def features_and_classes(model, data, out):
    found = embedded(model, data, out)
    return found["cls"] / np.linalg.norm(found["cls"], axis=1, keepdims=True), np.array(
        [key.split("/")[0] for key in found["keys"]]
    )


def test_knn_and_retrieval_equal_scikit_learns(model, clothes, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_ROWS_AT_ONCE", 37)
    (bank, names), (queries, truth) = (
        features_and_classes(model, clothes / one, tmp_path / one) for one in ("train", "val")
    )
    sets = f"train={clothes / 'train'}", f"val={clothes / 'val'}"
    results = evaluate(model, tmp_path / "knn", "task=knn", *sets)
    for k in (10, 20, 100, 200):
        voter = KNeighborsClassifier(k, weights=lambda distance: np.exp((1 - distance) / 0.07), metric="cosine")
        assert results["top1"][str(k)] == pytest.approx(100 * voter.fit(bank, names).score(queries, truth))
    assert results["scored"] == len(truth) and "broken.jpg" in results["data"]["unreadable"][0]
    assert (results["model"], results["settings"]["batch"], results["top1"]["10"] > 30) == (str(model), 16, True)

    results, known = evaluate(model, tmp_path / "retrieval", "task=retrieval", *sets), np.flatnonzero(truth != "bag")
    precisions = [average_precision_score(names == truth[row], bank @ queries[row]) for row in known]
    assert results["mAP"] == pytest.approx(100 * np.mean(precisions), abs=1e-3)
    assert results["recall"]["1"] == pytest.approx(100 * np.mean((names[(queries @ bank.T).argmax(1)] == truth)[known]))
    alone = evaluate(model, tmp_path / "alone", "task=retrieval", sets[1])
    second = (queries @ queries.T).argsort(1)[:, -2]
    assert alone["recall"]["1"] == pytest.approx(100 * np.mean(truth[second] == truth))


def test_miou_and_rmse_equal_scikit_learns():
    truth, predicted = torch.randint(-1, 4, (30, 30)), torch.randint(1, 5, (30, 30))
    wanted = jaccard_score(truth[truth >= 0], predicted[truth >= 0], average="macro")
    assert class_ious(confusion_matrix(truth, predicted, 7)).nanmean() == pytest.approx(wanted)
    truth, predicted = torch.rand(480, 640).where(torch.rand(480, 640) > 0.2, -1), torch.rand(480, 640)
    counts = torch.zeros(480, 640, dtype=torch.bool)
    counts[45:471, 41:601] = truth[45:471, 41:601] >= 0
    assert depth_errors(predicted, truth)[1] == pytest.approx(root_mean_squared_error(truth[counts], predicted[counts]))


@pytest.mark.slow
def test_one_and_three_ranks_agree(model, clothes, shapes, tmp_path):
    sets, pairs = (
        (f"train={clothes / 'train'}", f"val={clothes / 'val'}"),
        (f"train={shapes}", "holdout=0.2", "steps=6"),
    )
    tasks = {
        "knn": (sets, "top1"),
        "retrieval": (sets, "mAP"),
        "linear": ((*sets, "steps=8", "step_batch=32"), "probes"),
        "finetune": ((*sets, "steps=4", "step_batch=8"), "top1"),
        "segmentation": ((*pairs, "step_batch=2"), "mIoU"),
        "depth": ((*pairs, "step_batch=2", "lr=0.01"), "RMSE"),
    }
    commands = [command(model, tmp_path / task, f"task={task}", *overrides) for task, (overrides, _) in tasks.items()]
    embed = [f"model={model}", f"data.path={clothes / 'val'}", "image_size=32", "images_per_shard=20"]
    neighbours = ["visualize", "task=neighbours", *embed[:3], f"out={tmp_path / 'three.png'}"]
    torchrun(
        3,
        "-m",
        "tests.support.eval_script",
        json.dumps([*commands, ["embed", *embed, f"out={tmp_path / 'three'}"], neighbours]),
    )
    for task, (overrides, score) in tasks.items():
        three = json.loads((tmp_path / task / "results.json").read_text())
        one = evaluate(model, tmp_path / "one" / task, f"task={task}", *overrides)
        assert three["scored"] == one["scored"]
        assert three[score] == (one[score] if score == "probes" else pytest.approx(one[score], abs=1e-3)), task
    one, three = (embedded(model, clothes / "val", tmp_path / name, embed[3]) for name in ("alone", "three"))
    assert all(np.array_equal(one[kind], three[kind]) for kind in one)
    assert main([*neighbours, f"out={tmp_path / 'one.png'}"]) == 0
    assert (tmp_path / "one.png").read_bytes() == (tmp_path / "three.png").read_bytes()


def test_the_grid_of_linear_probes_and_fine_tuning_learn(model, clothes, tmp_path):
    sets = f"train={clothes / 'train'}", "holdout=0.3", "augment=false"
    results = evaluate(model, tmp_path / "linear", "task=linear", *sets, "steps=100")
    assert len(results["probes"]) == 52 and results["top1"] == max(probe["top1"] for probe in results["probes"]) > 50
    assert results["probes"][0]["top1"] < results["top1"] and results["data"]["val_images"] == results["scored"]
    tuned = evaluate(
        model, tmp_path / "tuned", "task=finetune", *sets, "steps=40", "step_batch=32", "lr=0.01", "layer_decay=0.1"
    )
    before, after = weights(model), weights(tmp_path / "tuned/finetuned")
    low, high = ((after[name] - before[name]).abs().mean() for name in (f"blocks.{n}.ffn.up.weight" for n in (2, 3)))
    assert tuned["top1"] > 40 and 5 < high / low < 20


@torch.no_grad()
def test_earlier_blocks_tokens_are_those_of_transformers(model):
    theirs, images = transformers.AutoModel.from_pretrained(model), torch.randn(2, 3, 32, 32)
    states = [theirs.layernorm(state) for state in theirs(images, output_hidden_states=True).hidden_states[-4:]]
    wanted = torch.stack([*(state[:, 0] for state in states), states[-1][:, 1:].mean(1)], 1)
    torch.testing.assert_close(last_tokens(dinotrain.load_backbone(model), images, 4), wanted, atol=1e-4, rtol=0)


def test_embedding_resumes_and_refuses_another_model(model, photos, finished_run, tmp_path, capsys):
    overrides, out = ("patches=true", "images_per_shard=10", "batch=4"), tmp_path / "out"
    first = embedded(model, photos, out, *overrides)
    assert first["patches"].shape == (24, 16, 32) and first["keys"][23] == "red/7.jpg" and first["labels"][23] == 2
    (out / "cls-000001.npy").unlink()
    untouched = (out / "cls-000002.npy").stat().st_mtime_ns
    assert np.array_equal(embedded(model, photos, out, *overrides)["cls"], first["cls"])
    assert (out / "cls-000002.npy").stat().st_mtime_ns == untouched
    run = finished_run
    assert main(["embed", f"model={run}", f"data.path={photos}", f"out={out}", *overrides]) == 2
    assert "another model" in capsys.readouterr().err
    teacher, student = (
        embedded(run, photos, tmp_path / name, f"network={name}")["cls"] for name in ("teacher", "student")
    )
    assert teacher.shape == student.shape == (24, 32)


@pytest.mark.parametrize(
    ("image", "target", "path", "task"),
    [
        ("images/training/a.jpg", "annotations/training/a.png", "", "segmentation"),
        ("images/training/a.jpg", "annotations/training/a.png", "images/training", "segmentation"),
        ("images/x/a.b.JPG", "masks/x/a.b_mask.png", "", "segmentation"),
        ("kitchen/rgb_00045.jpg", "kitchen/sync_depth_00045.png", "", "depth"),
        ("0_colors.png", "0_depth.png", "", "depth"),
        ("hall/1.jpg", "hall/1.png", "", "depth"),
    ],
)
def test_layouts_of_dense_data(tmp_path, image, target, path, task):
    for name in (image, target, *["images/validation/b.jpg"] * ("training" in image)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 3).save(tmp_path / name)
    mask = Image.new("P", (4, 4), 3)
    mask.putpalette([200] * 12)
    mask.save(tmp_path / target)
    (pair,) = find_pairs(str(tmp_path / path), task, "train")
    assert (pair.image, pair.target, pair.read_target(100).max()) == (tmp_path / image, tmp_path / target, 3)


def test_mistakes_are_named(model, clothes, shapes, photos, tmp_path, capsys):
    lonely = shutil.copytree(shapes, tmp_path / "lonely")
    (lonely / "masks/3.png").unlink()
    cases = {
        "needs train=PATH, and val": [f"train={photos}"],
        "none of the classes": [f"train={photos}", f"val={clothes / 'val'}"],
        "0 classes": [f"train={photos / 'red'}", "holdout=0.5"],
        "such as 32": [f"train={photos}", "holdout=0.5", "image_size=30"],
        "train and val share images": ["task=depth", f"train={shapes}", f"val={shapes}"],
        "the same images": [f"train={photos}", f"val={photos}/"],
        "holds no pairs": ["task=depth", f"train={photos}", "holdout=0.5"],
        "images/3.png": ["task=segmentation", f"train={lonely}", "holdout=0.5"],
        "set depth_unit=": ["task=depth", f"train={shapes}", "holdout=0.5", "depth_unit=1"],
    }
    for message, overrides in cases.items():
        assert main(command(model, tmp_path / "out", *overrides)) == 2
        assert message in capsys.readouterr().err


def test_8_bit_depths_span_the_range_and_unreadable_training_images_are_listed(model, clothes, tmp_path):
    for split, stored in {"train": np.uint8(102), "val": np.uint16(4000)}.items():
        (tmp_path / split).mkdir()
        Image.new("RGB", (32, 32)).save(tmp_path / split / "1.jpg")
        Image.fromarray(np.full((32, 32), stored)).save(tmp_path / split / "1.png")
    sets = f"train={tmp_path / 'train'}", f"val={tmp_path / 'val'}", "steps=30", "step_batch=1", "lr=0.01"
    assert evaluate(model, tmp_path / "depth", "task=depth", *sets)["RMSE"] < 1
    sets = f"train={clothes / 'val'}", f"val={clothes / 'train'}", "steps=1", "max_val=8"
    assert "broken.jpg" in evaluate(model, tmp_path / "linear", "task=linear", *sets)["data"]["unreadable"][0]


@pytest.mark.slow
def test_dense_probes_on_a_released_model_beat_those_on_random_weights(tmp_path):
    released = released_model()
    transformers.Dinov2Model(transformers.AutoConfig.from_pretrained(released)).save_pretrained(tmp_path / "random")
    overrides = (
        f"train={draw_shapes(tmp_path / 'shapes', 48)}",
        "holdout=0.25",
        "image_size=112",
        "steps=40",
        "step_batch=4",
        "lr=0.01",
    )
    (miou, rmse), (random_miou, random_rmse) = (
        [
            evaluate(model, tmp_path / f"{task}-{Path(model).name}", f"task={task}", *overrides)[score]
            for task, score in (("segmentation", "mIoU"), ("depth", "RMSE"))
        ]
        for model in (released, tmp_path / "random")
    )
    print(f"mIoU {miou:.1f} against {random_miou:.1f}; RMSE {rmse:.2f} against {random_rmse:.2f}")
    assert miou > random_miou + 20 and rmse < 0.75 * random_rmse

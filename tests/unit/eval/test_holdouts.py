"""What a holdout keeps whole, where it stops, and that a doubt about a run's score does not stop the run."""

import io
import json
import shutil
import tarfile

import numpy as np
import pytest

from dinotrain import UserError
from dinotrain.cli.entry import main
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.folders.splits import splits_among_classes
from dinotrain.data.metadata.patients import patient_columns
from dinotrain.data.metadata.tensors import gather_metadata
from dinotrain.data.sources.opening import open_data, open_source
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.leakage import find_overlap
from dinotrain.eval.datasets.splits import paired_sets
from dinotrain.eval.online_sets import build_evaluation
from dinotrain.eval.probes.online_segmentation import OnlineSegmentation
from dinotrain.objectives.group_losses import Metadata
from dinotrain.train.start.run_data import open_despite_table
from tests.support import field_files as files
from tests.support.run_outputs import records
from tests.support.shapes import draw_shapes
from tests.support.toy import toy_config


def write_images(root, names):
    for name, pixels in zip(names, files.noise((len(names), 8, 8, 3)), strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(files.png(pixels))


def listed(root, rows):
    """A row is an image's label and its patient."""
    write_images(root, [f"{number}.png" for number in range(len(rows))])
    lines = [f"{number}.png,{label},{patient}" for number, (label, patient) in enumerate(rows)]
    (root / "list.csv").write_text("\n".join(["path,label,patient", *lines]))
    return root / "list.csv"


def images_of(path, **settings):
    return LabelledImages.some_of(open_source(str(path), "train", SourceConfig(**settings)))


def evaluation_of(*overrides):
    config = toy_config("dinov3_vits16", "eval.holdout=0.3", *overrides)
    return build_evaluation(config, open_data(config))


@pytest.mark.parametrize("rows", [["ap", "bq", "cr"] * 3, ["ap", "bq", "br", "bs"] * 3])
def test_one_patient_for_a_class_stops_a_score_and_no_run(tmp_path, rows):
    path = listed(tmp_path, rows)
    with pytest.raises(UserError, match=r"images of a class.*same patient.*data\.group=image"):
        images_of(path).split(3)
    assert len(images_of(path, group="image").split(3)[1]) == 3
    found = evaluation_of(f"data.path={path}")
    assert found.knn is None and "same patient" in found.notices[0]


@pytest.mark.parametrize("count", [1, 6, 11])
def test_a_class_keeps_a_group_to_learn_from(tmp_path, count):
    train, val = images_of(listed(tmp_path, ["ap", "aq", "br", "bs", "bt", "cu"] * 2)).split(count)
    assert (set(train.labels), set(val.labels)) == ({0, 1, 2}, {0, 1})


def test_a_few_copies_and_a_class_of_one_image_leave_a_run_its_score(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    shutil.copyfile(data / "red/0.jpg", data / "red/again.jpg")
    write_images(data, ["rare/0.png"])
    found = evaluation_of(f"data.path={data}")
    assert found.knn and not found.notices


def test_one_picture_under_every_label_is_split_like_any_images(tmp_path):
    for number in range(10):
        path = tmp_path / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(files.png(files.noise((8, 8, 3))))
    train, val = images_of(tmp_path).hold_out(4, SourceConfig())
    assert (len(train), len(val)) == (6, 4)


def write_shard(path, numbers, about):
    """Eight patients take turns."""
    members = {}
    for number in numbers:
        members[f"{number}.json"] = json.dumps({"label": number % 2} | about(number % 8)).encode()
        members[f"{number}.png"] = files.png(files.noise((8, 8, 3), seed=number))
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize(
    "about",
    [
        lambda patient: {"patient_id": f"P{patient}"},
        lambda patient: {"slide_id": None, "meta": {"Subject": patient}},
        lambda patient: {"patient": {"id": patient, "age": 50}},
    ],
)
def test_the_patients_in_a_shards_json_stay_whole(tmp_path, about):
    write_shard(tmp_path / "a.tar", range(16), about)
    write_shard(tmp_path / "b.tar", range(16, 32), about)

    def shared(settings):
        sides = images_of(tmp_path).hold_out(12, settings)
        train, val = ({int(side.source.key(index)[:-4]) % 8 for index in side.indices} for side in sides)
        return train & val

    assert not shared(SourceConfig()) and shared(SourceConfig(group="image"))
    assert find_overlap(images_of(tmp_path / "a.tar"), images_of(tmp_path / "b.tar"), SourceConfig()).is_of_groups


def test_a_pack_of_shards_keeps_the_patients_of_their_json(tmp_path):
    write_shard(tmp_path / "a.tar", range(32), lambda patient: {"patient": f"P{patient}"})
    assert main(["pack", f"data.path={tmp_path / 'a.tar'}", f"out={tmp_path / 'packed'}", "workers=1"]) == 0
    groups = open_source(str(tmp_path / "packed"), "data.path").groups()
    assert np.bincount(groups.codes).tolist() == [4] * 8
    assert not any(name.startswith("P") for name in groups.values)


def test_samples_without_a_patient_do_not_overlap(tmp_path):
    write_shard(tmp_path / "a.tar", range(4), lambda patient: {"patient": patient or None})
    write_shard(tmp_path / "b.tar", range(4, 9), lambda patient: {"patient": patient or None})
    assert not find_overlap(images_of(tmp_path / "a.tar"), images_of(tmp_path / "b.tar"), SourceConfig())


@pytest.mark.parametrize("name", ["clip{}/{}.png", "patient00{}_{}.png", "heart{}_slice_{}.png", "in_table_{}{}.png"])
def test_a_dense_holdout_keeps_videos_volumes_and_patients_whole(tmp_path, name):
    owners = {name.format(owner, part): owner for owner in range(4) for part in range(4)}
    for folder in ("images", "masks"):
        write_images(tmp_path / folder, list(owners))
    table = tmp_path / "table.csv"
    table.write_text("file,patient\n" + "".join(f"{file},P{owner}\n" for file, owner in owners.items()))

    def shared(**data):
        sides = paired_sets(
            EvalSettings(task="segmentation", train=str(tmp_path), holdout=0.3, data=SourceConfig(**data))
        )
        train, val = ({owners[str(pair.image.relative_to(tmp_path / "images"))] for pair in side} for side in sides)
        return train & val

    assert not shared(table=str(table) if "table" in name else None)
    assert shared(group="image")


def test_the_folders_of_splits_are_no_groups_of_a_runs_dense_score(tmp_path):
    draw_shapes(tmp_path / "all", 8, 16)
    for number, image in enumerate(sorted(tmp_path.glob("all/images/*"))):
        for folder in ("images", "masks"):
            moved = tmp_path / "set" / folder / ("training" if number else "validation") / image.name
            moved.parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "all" / folder / image.name).rename(moved)
    assert len(OnlineSegmentation.of(str(tmp_path / "set"), toy_config("dinov3_vits16")).val) == 2


def test_the_names_of_patients_and_splits():
    patients = ["PatientID (anon)", "nih_patient_id", "patient_hash", "SeriesInstanceUID", "video_id"]
    assert patient_columns([*patients, "patient_age", "volume", "inpatient"]) == patients
    assert splits_among_classes(["TrainImages", "TestImages", "TestTube"]) == ["TestImages", "TrainImages"]


@pytest.mark.parametrize(("label", "cause"), [("?", "no class"), ("0,1", "more cells")])
def test_a_doubtful_label_in_a_list_stops_only_what_uses_labels(tmp_path, label, cause):
    path = listed(tmp_path, [(label, "p"), "0q", "1r", "0s", "1t"])
    found = evaluation_of(f"data.path={path}")
    assert len(found.data) == 5 and found.knn is None and cause in found.notices[0]
    for use in (
        lambda: images_of(path),
        lambda: evaluation_of(f"data.path={path}", "data.balance=label"),
        lambda: Metadata(gather_metadata(found.data, [0]))["label"],
    ):
        with pytest.raises(UserError, match=cause):
            use()


def test_rounded_patient_ids_cost_a_run_only_its_score(tmp_path):
    path = listed(tmp_path, [("a", "1.23457E+11"), "aq", "br", "bs"])
    assert "scientific notation" in evaluation_of(f"data.path={path}").notices[0]


def test_a_run_resumes_without_a_table_that_only_its_score_used(train, photos, tmp_path):
    table = tmp_path / "table.csv"
    rows = [f"{path.relative_to(photos)},{number % 2}" for number, path in enumerate(sorted(photos.glob("*/*.jpg")))]
    table.write_text("\n".join(["file,kind", *rows]))
    overrides = f"data.table={table}", "data.label=kind", "eval.holdout=0.3", "run.steps=2"
    train("run", *overrides, "run.stop_at=1")
    table.write_text(table.read_text()[:-1] + "?")
    run = train("run", *overrides)
    scores = records(run / "eval.jsonl")
    assert "knn" in scores[0] and "knn" not in scores[-1] and scores[-1]["step"] == 2
    assert "its table cannot be trusted" in (run / "train.log").read_text()


def test_a_balanced_run_shows_which_column_joined_its_table(tmp_path):
    write_images(tmp_path / "data", ["a.png", "b.png"])
    (tmp_path / "table.csv").write_text("file,twin,site\na.png,b.png,x\nb.png,a.png,y")
    overrides = f"data.path={tmp_path / 'data'}", f"data.table={tmp_path / 'table.csv'}", "data.balance=site"
    stored = open_data(toy_config("dinov3_vits16", *overrides, "data.table_key=twin")).fingerprint
    config = toy_config("dinov3_vits16", *overrides)
    source = open_despite_table(config, config, lambda one: one.fingerprint == stored)
    assert np.array_equal(source.column("site").codes, [1, 0]) and "could name the images" in source.label_doubt
    with pytest.raises(UserError, match="could name the images"):
        open_despite_table(config, config, lambda one: False)


@pytest.mark.parametrize("pattern", ["{label}/scan{whole}_slice{part}.png", "{label}/patient{whole}/{part}.png"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_holdout_keeps_whole_what_the_names_of_plain_images_state(tmp_path, pattern, is_packed):
    wholes = {
        pattern.format(label="ab"[whole % 2], whole=whole, part=part): whole for whole in range(8) for part in range(4)
    }
    path = tmp_path / "images"
    write_images(path, list(wholes))
    if is_packed:
        assert not main(["pack", f"data.path={path}", f"out={tmp_path / 'pack'}", "workers=1"])
        path = tmp_path / "pack"

    def shared(**settings):
        sides = images_of(path, **settings).hold_out(8, SourceConfig(**settings))
        train, val = ({wholes[side.source.key(index)] for index in side.indices.tolist()} for side in sides)
        return train & val

    assert not shared()
    assert shared(group="image")


def test_a_name_that_a_whole_class_shares_does_not_group(tmp_path):
    write_images(tmp_path, [f"{name}/{name}_{n}.png" for name in ("pizza_slice", "picture_frame") for n in range(8)])
    images = images_of(tmp_path).with_detected_groups(SourceConfig())
    assert len(set(images.group_codes().tolist())) == 16


def test_the_labels_in_a_shards_json_are_read_like_a_tables(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number, label in enumerate(["1", "1.0", "NA", "0"]):
            fields = {"png": files.png(files.noise((8, 8, 3))), "json": json.dumps({"label": label}).encode()}
            for suffix, data in fields.items():
                entry = tarfile.TarInfo(f"{number}.{suffix}")
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
    source = open_source(str(tmp_path), "train")
    assert source.classes == ["0", "1"]
    assert source.labels(range(4)).tolist() == [1, 1, -1, 0]

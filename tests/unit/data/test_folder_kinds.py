"""Only images become images, and a folder of several kinds is never settled by their numbers."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

from dinotrain import UserError
from dinotrain.cli.entry import main
from dinotrain.config.schema.data import FolderConfig, SourceConfig, TilesConfig
from dinotrain.data.folders.splits import splits_among_classes, splits_among_files
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.selection_folder import write_selection
from dinotrain.report.pictures.drawing import picture_path, save_picture
from tests.support import field_files as files
from tests.support.field_files import noise


def write(root, names, masks=""):
    """Photographs and scans of noise, and masks of two values."""
    for name in [*names.split(), *masks.split()]:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".nii.gz"):
            files.write_nifti(path, noise((4, 4, 1), np.int16), np.eye(4))
        elif name.endswith(".svs"):
            files.write_slide(path, noise((64, 64, 3)))
        elif name.endswith(".dcm") or "." not in path.name:
            files.write_dicom(path, noise((6, 5), np.int16))
        elif name in masks.split():
            Image.fromarray(np.tri(16, dtype=np.uint8)).save(path)
        else:
            Image.fromarray(noise((16, 16, 3))).save(path)


def opened(path, **folder):
    settings = SourceConfig(tiles=TilesConfig(size=32), folder=FolderConfig(**folder))
    return open_source(str(path), "data.path", settings)


def files_of(source):
    return source.column("file").values


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/a.jpg images/b.jpg", "masks/a.png masks/other.png"),
        ("train/images/a.jpg", "train/labels/a.png"),
        ("segmentation/images/a.jpg", "segmentation/annotations/trimaps/a.png"),
        ("JPEGImages/1.jpg", "SegmentationClass/1.png SegmentationObject/1.png"),
        ("leftImg8bit/ulm/1_leftImg8bit.png", "gtFine/ulm/1_gtFine_labelIds.png"),
        ("a.jpg", "masks/a.png"),
        ("cat/1.jpg dog/1.jpg", "masks/cat/1.png"),
        ("cat/1.png cat/2.png", "cat/1_mask.png cat/1_mask_2.png cat/2-seg.png"),
        ("rgb_1.jpg", "sync_depth_1.png"),
        ("case/image.png", "case/mask.png"),
        ("7_sat.jpg", "7_mask.png"),
        ("1.jpg 2.jpg", "1.png 2.png"),
        ("ct/1.png", "lung_masks/1.png"),
        ("a.jpg", "a_thumb.jpg thumbnails/a.jpg"),
        ("imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz"),
        ("p/p_flair.nii.gz p/p_t1.nii.gz", "p/p_seg.nii.gz"),
        ("volume-0.nii.gz", "segmentation-0.nii.gz"),
        ("s/ct.nii.gz", "s/segmentations/liver.nii.gz s/segmentations/spleen.nii.gz"),
        ("a.svs", "a.png a_thumbnail.png a.svs.jpg previews/a.jpg"),
        ("DICOM/IM1", "IHE_PDI/1.jpg IHE_PDI/2.jpg"),
        ("p/1.dcm", "p/1.jpg p/mask.nii.gz"),
    ],
)
def test_what_accompanies_images_is_left_out_and_named(tmp_path, images, masks):
    write(tmp_path, images, masks)
    source = opened(tmp_path)
    assert files_of(source) == sorted(images.split())
    assert any("data.folder.masks=keep" in notice for notice in source.notices) and source.corrections


@pytest.mark.parametrize(
    "images",
    [
        "with_mask/1.jpg without_mask/1.jpg",
        "mask/1.jpg no_mask/1.jpg",
        "mask/a.jpg hat/b.jpg",
        "cap/1.jpg hat/1.jpg ski_mask/1.jpg",
        "label_0/1.jpg label_1/1.jpg",
        "a_label_0.jpg b_label_1.jpg",
        "face_mask.jpg hat.jpg",
        "a.jpg a.png",
        "masks/a.png masks/b.png",
        "banner/1.jpg segment/1.jpg",
    ],
)
def test_images_that_only_have_such_a_name_stay(tmp_path, images):
    write(tmp_path, images)
    source = opened(tmp_path)
    assert files_of(source) == sorted(images.split()) and not source.corrections


def test_a_doubt_about_masks_is_settled_by_a_setting(tmp_path):
    write(tmp_path, "face/1.jpg mask/1.jpg")
    Image.fromarray(noise((16, 16))).save(tmp_path / "mask/1.jpg")
    with pytest.raises(UserError, match=r"such as mask/1\.jpg.*data\.folder\.masks=keep"):
        opened(tmp_path)
    assert opened(tmp_path, masks="keep").classes == ["face", "mask"]
    assert opened(tmp_path, masks="drop").classes == ["face"]
    (tmp_path / "mask/1.jpg").rename(tmp_path / "mask/2.jpg")
    assert len(opened(tmp_path)) == 2 and len(opened(tmp_path, masks="drop")) == 1


def test_several_kinds_are_refused_until_a_setting_or_a_pattern_chooses(tmp_path):
    write(tmp_path, "scans/a.dcm scans/b.dcm photos/1.jpg")
    with pytest.raises(UserError, match=r"data\.folder\.kind=dicom\|images"):
        opened(tmp_path)
    assert files_of(opened(tmp_path, kind="images")) == files_of(opened(tmp_path / "**/*.jpg")) == ["photos/1.jpg"]
    assert len(opened(tmp_path, kind="dicom")) == 2
    with pytest.raises(UserError, match="holds only images"):
        opened(tmp_path / "photos", kind="dicom")


def test_a_table_beside_images_is_no_other_kind(tmp_path):
    write(tmp_path, "1.jpg")
    pq.write_table(pa.table({"name": ["1.jpg"]}), tmp_path / "metadata.parquet")
    assert files_of(opened(tmp_path)) == ["1.jpg"]


def test_one_scene_among_many_small_tiffs_is_noticed(tmp_path):
    for number in range(300):
        tifffile.imwrite(tmp_path / f"{number}.tif", noise((4, 4)))
    files.write_scene(tmp_path / "7a.tif", noise((2, 64, 64)))
    with pytest.raises(UserError, match=r"data\.folder\.kind=images\|scenes"):
        opened(tmp_path)
    assert len(opened(tmp_path, kind="images")) == 301


def test_stored_work_on_a_folder_that_has_become_unclear_goes_on(tmp_path, train):
    write(tmp_path / "data", " ".join(f"{number}.jpg" for number in range(16)))
    data = tmp_path / "data"
    train("run", f"data.path={data}", "run.stop_at=1")
    write_selection(tmp_path / "chosen", str(data), opened(data), np.array([0, 1]))
    write(data, "scan.dcm")
    assert (train("run", f"data.path={data}", "run.stop_at=2") / "checkpoints/step_00000002").exists()
    assert len(opened(tmp_path / "chosen")) == 2


def test_our_own_outputs_are_no_images(tmp_path):
    write(tmp_path, "photos/a.jpg run/pictures/step_1/pca.png")
    (tmp_path / "run/run.json").write_text(json.dumps({"format": 1}))
    (tmp_path / "features").mkdir()
    for kind in ("cls", "keys"):
        np.save(tmp_path / f"features/{kind}-000000.npy", np.zeros((4, 4)))
    for name in ("overview.png", "photos/batch.png"):
        save_picture(Image.new("RGB", (8, 8)), tmp_path / name)
    assert files_of(opened(tmp_path)) == files_of(opened(tmp_path / "**/*")) == ["photos/a.jpg"]
    for path in ("features", "run", "run/pictures/step_1"):
        with pytest.raises(UserError, match="that dinotrain wrote"):
            opened(tmp_path / path)


def test_a_users_own_run_json_hides_no_images(tmp_path):
    write(tmp_path, "plate/a.jpg")
    (tmp_path / "plate/run.json").write_text(json.dumps({"microscope": "A"}))
    assert len(opened(tmp_path)) == len(opened(tmp_path / "plate")) == 1


def test_a_picture_is_not_written_where_it_would_pass_for_an_image(tmp_path):
    with pytest.raises(UserError, match="would become one of the images"):
        picture_path(str(tmp_path / "cats/look.png"), str(tmp_path))


def test_splits_are_told_from_classes():
    for names in ("test train", "Training Validation", "train2017 val2014", "seg_test seg_train", "test val"):
        assert splits_among_classes(names.split()) == names.split()
    assert not splits_among_classes(["bullet_train", "test_tube", "train", "contest"])
    assert splits_among_files(["split_train_x.h5", "split_valid_x.h5"]) == ["train", "valid"]


def test_a_folder_of_splits_trains_and_is_never_scored(tmp_path, train, capsys):
    write(tmp_path / "data", " ".join(f"{split}/a/{n}.jpg" for split in ("train", "test") for n in range(8)))
    run = train("run", f"data.path={tmp_path / 'data'}", "eval.holdout=0.3", "run.steps=1")
    assert "knn" not in (run / "eval.jsonl").read_text()
    assert main(["eval", f"model={run}", f"train={tmp_path / 'data'}", "holdout=0.3", f"out={tmp_path / 'out'}"])
    assert "holds the splits test and train, which are no classes" in capsys.readouterr().err

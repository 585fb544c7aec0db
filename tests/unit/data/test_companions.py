"""A name alone neither drops images nor refuses a folder, and masks of many layouts are no images."""

import numpy as np
import pytest
from PIL import Image

from dinotrain import UserError
from dinotrain.config.schema.data import FolderConfig, SourceConfig
from dinotrain.data.folders.companion_names import images_among
from dinotrain.data.sources.opening import open_source
from tests.support import field_files as files
from tests.support.field_files import noise

FLAT = np.tri(32, dtype=np.uint8)
PIXELS = {
    "photo": noise((32, 32, 3)),
    "small": noise((16, 16, 3)),
    "grey": noise((32, 32)),
    "flat": FLAT * np.uint8(255),
    "classes": noise((32, 32)) % 7,
    "cartoon": np.tri(48, dtype=np.uint8)[..., None] * np.array([200, 30, 90], np.uint8),
    "soft": FLAT * noise((32, 32)).astype(np.float32) / 256,
}


def write(root, spec):
    """From words like `flat:masks/a.png`. A name alone is a photograph, or a scan."""
    names = []
    for word in spec.split():
        kind, _, name = word.rpartition(":")
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith((".nii", ".dcm")):
            values = PIXELS[kind] if kind else noise((32, 32), np.int16)
            if name.endswith(".nii"):
                files.write_nifti(path, values[..., None], np.eye(4))
            else:
                files.write_dicom(path, values.astype(np.int16))
        else:
            Image.fromarray(PIXELS[kind or "photo"]).save(path)
        names.append(name)
    return sorted(names)


def files_of(path, **folder):
    return open_source(str(path), "data.path", SourceConfig(folder=FolderConfig(**folder))).column("file").values


@pytest.mark.parametrize(
    "images",
    [
        "face/1.jpg mask/1.jpg",
        "ann/1.jpg bob/1.jpg",
        "face/1.jpg face/2.jpg face/3.jpg mask/1.jpg grey:mask/2.jpg mask/3.jpg",
        "index/1.jpg palm/1.jpg thumb/1.jpg",
        "WithMask/1.png WithoutMask/1.png",
        "cartoon:cat/1.png cartoon:hat/1.png cartoon:mask/1.png",
        "cartoon:cat/a.png cartoon:label/b.png",
        "cartoon:hat.png cartoon:ski_mask.png",
        "1.jpg cartoon:1.png",
        "grey:input/1.png grey:target/1.png",
        "photo/1.jpg flat:sketch/1.png",
        "images/1.jpg others/1.jpg",
        "control/a.nii mask/b.nii",
        "control/a.nii mask/a.nii",
        "segmentation/images/a.nii segmentation/images/b.nii",
        "hand/1.dcm thumb/2.dcm",
        "mask_worn/1.jpg mask_incorrect/1.jpg face/1.jpg",
        "grey:label_0/1.png flat:label_1/1.png",
    ],
)
def test_images_stay(tmp_path, images):
    wanted = write(tmp_path, images)
    assert files_of(tmp_path) == wanted


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/1.jpg", "grey:masks/1.jpg"),
        ("images/1.png", "flat:targets/1.png"),
        ("images/21_training.tif", "flat:1st_manual/21_manual1.gif flat:mask/21_training_mask.gif"),
        ("ISIC_1.jpg", "flat:ISIC_1_segmentation.png flat:ISIC_1_superpixels.png"),
        ("train/1.png", "classes:trainannot/1.png"),
        ("train/a.jpg", "flat:train_masks/a_mask.gif"),
        ("Images/a.jpg", "flat:GroundTruth/a.png"),
        ("cat/caseA.png", "flat:cat/caseAMask.png"),
        ("1.tif", "classes:1.png"),
        ("B04_1.tif", "classes:SCL/B04_1.tif"),
        ("cat/a.jpg dog/b.jpg", "small:thumbs/a.jpg small:thumbs/b.jpg"),
        ("roi/a.png", "flat:masks/a.png"),
        ("p/PATIENT_DICOM/1.dcm", "flat:p/MASKS_DICOM/1.dcm"),
        ("images/a.nii", "soft:masks/a.nii"),
        ("segmentation/images/a.nii", "flat:segmentation/labels/a.nii"),
        ("p/1.dcm", "flat:p/mask.nii"),
        ("p/1.dcm", "p/1_label.jpg"),
        ("images/a.png", "masks/a.png"),
        ("ct/a.png", "flat:mask_liver/a.png flat:Segmentation_Masks_v2/a.png"),
        ("a.png", "flat:a_mask_liver.png flat:a_gtFine_color.png"),
        ("a.jpg", "flat:a.jpg.png"),
    ],
)
def test_masks_go(tmp_path, images, masks):
    wanted = write(tmp_path, images)
    write(tmp_path, masks)
    assert files_of(tmp_path) == wanted


@pytest.mark.parametrize(
    ("images", "doubtful"),
    [
        ("cat/a.jpg dog/b.jpg", "cartoon:mask/c.png"),
        ("hat/1.jpg", "cartoon:mask/1.png"),
        ("cat/cat_1.jpg", "cartoon:cat/mask_1.png"),
        ("anna.jpg", "anna_mask.jpg"),
        ("picture_frame/a.jpg", "ski_mask/b.jpg"),
        ("images/1.png", "flat:roads/1.png"),
        ("soft:control/a.nii", "soft:mask/b.nii"),
    ],
)
def test_what_may_be_either_is_asked_about(tmp_path, images, doubtful):
    certain = write(tmp_path, images)
    others = write(tmp_path, doubtful)
    with pytest.raises(UserError, match=r"data\.folder\.masks=keep"):
        files_of(tmp_path)
    assert files_of(tmp_path, masks="drop") == certain
    assert files_of(tmp_path, masks="keep") == sorted(certain + others)


def test_arrays_and_columns_go_by_the_same_words():
    names = ["segmentation/images/x", "brainmask", "groundTruth", "labels/nuclei", "preview", "depth", "instances"]
    assert images_among(names) == ["segmentation/images/x"]
    assert images_among(["roi", "seg"]) == ["roi"]
    assert images_among(["label_0/x", "target_image", "no_mask"]) == ["label_0/x", "target_image", "no_mask"]

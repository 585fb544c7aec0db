import os
from importlib.resources import files

import numpy as np
import pytest
import torch
from PIL import Image

from dinotrain import UserError
from dinotrain.data.decode import UnreadableImage, decode
from dinotrain.data.order import stream_indices
from dinotrain.data.sources import UNLABELLED, open_source

RAMP = np.linspace(0, 255, 16 * 24).reshape(16, 24).astype(np.uint8)
CLEAN = torch.from_numpy(RAMP).expand(3, -1, -1)


def save(path, value=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), value).save(path, format="PNG")


def test_a_folder_is_read_in_path_order_with_its_first_level_as_classes(tmp_path):
    names = ["cat/deep/a.b.PNG", "cat/x y.jpg", "loose.png", "été/" + os.fsdecode(b"\xff.jpeg")]
    for value, name in reversed(list(enumerate(names))):
        save(tmp_path / name, value)
    for stray in ("cat/._x y.jpg", ".cache/z.png", "__MACOSX/cat/z.png", "cat/notes.txt"):
        save(tmp_path / stray, 99)
    (tmp_path / "cat/up").symlink_to(tmp_path)
    source = open_source(str(tmp_path), "data.path")
    assert [int(source.read(index, 3).max()) for index in range(len(source))] == [0, 1, 2, 3]
    assert source.classes == ["cat", "été"]
    assert source.labels.tolist() == [0, 0, UNLABELLED, 1]


def test_linked_folders_are_followed_and_a_moved_folder_keeps_its_fingerprint(tmp_path, photos):
    for name in ("red", "green", "blue"):
        (tmp_path / name).symlink_to(photos / name)
    fingerprint = open_source(str(photos), "data.path").fingerprint
    assert open_source(str(tmp_path), "data.path").fingerprint == fingerprint
    save(tmp_path / "new.png")
    assert open_source(str(tmp_path), "data.path").fingerprint != fingerprint


def test_wrong_paths_say_what_was_looked_for(tmp_path):
    (tmp_path / "notes.txt").touch()
    cases = {
        tmp_path / "nowhere": "does not exist",
        tmp_path / "notes.txt": "is not a folder",
        tmp_path: r"no images.*\.jpg",
    }
    for path, message in cases.items():
        with pytest.raises(UserError, match=message):
            open_source(str(path), "data.path")


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("L", "PNG"),
        ("P", "PNG"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("CMYK", "TIFF"),
        ("RGB", "BMP"),
        ("RGB", "JPEG"),
        ("I;16", "PNG"),
    ],
)
def test_each_form_gives_the_pixels_of_its_clean_twin(tmp_path, mode, kind):
    image = Image.fromarray(RAMP.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(RAMP).convert(mode)
    image.save(tmp_path / "image.jpg", format=kind, quality=98)
    for channels in (1, 3):
        torch.testing.assert_close(decode(tmp_path / "image.jpg", channels), CLEAN[:channels], atol=2, rtol=0)


def save_turned(path, orientation):
    exif = Image.Exif()
    exif.update({0x0112: orientation, 0x010F: "maker", 0x011A: 72.0})
    Image.fromarray(RAMP).save(path, exif=exif)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(tmp_path, orientation, suffix):
    save_turned(tmp_path / f"turned.{suffix}", orientation)
    upright = {
        2: RAMP[:, ::-1],
        3: RAMP[::-1, ::-1],
        4: RAMP[::-1],
        5: RAMP.T,
        6: RAMP.T[:, ::-1],
        7: RAMP.T[::-1, ::-1],
        8: RAMP.T[::-1],
    }
    wanted = torch.from_numpy(upright.get(orientation, RAMP).copy())
    torch.testing.assert_close(decode(tmp_path / f"turned.{suffix}", 1)[0], wanted, atol=3, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_damage_to_the_exif_block_loses_the_image(tmp_path):
    save_turned(tmp_path / "turned.jpg", 6)
    whole = (tmp_path / "turned.jpg").read_bytes()
    first = whole.index(b"Exif") + 6
    for place in range(first, first + 50):
        for value in (0, 1, 2, 5, 255):
            (tmp_path / "odd.jpg").write_bytes(whole[:place] + bytes([value]) + whole[place + 1 :])
            assert decode(tmp_path / "odd.jpg", 1).numel() == RAMP.size


def test_broken_files_are_named(tmp_path, photos):
    whole = (photos / "red/0.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) - 200])
    (tmp_path / "empty.jpg").touch()
    Image.fromarray(RAMP.astype(np.float32)).save(tmp_path / "float.tif")
    for name in ("cut.jpg", "empty.jpg", "float.tif", "gone.jpg"):
        with pytest.raises(UnreadableImage, match=name):
            decode(tmp_path / name, 3)


def test_the_sample_is_small_and_credited():
    assert [len(open_source(f"sample:{split}", "data.path")) for split in ("train", "test")] == [6000, 2000]
    sample = files("dinotrain.data") / "sample"
    assert len((sample / "fashion_mnist.npz").read_bytes()) <= 4_000_000
    assert "Zalando Research" in (sample / "LICENSE.txt").read_text()


@pytest.mark.parametrize("images", [1, 2, 7, 64, 65, 1000])
def test_every_pass_holds_every_image_once_wherever_it_is_read_from(images):
    stream = stream_indices(3, images, 0, 4 * images)
    assert (np.sort(stream.reshape(4, images)) == np.arange(images)).all()
    assert (stream_indices(3, images, images // 2, 3 * images) == stream[images // 2 :][: 3 * images]).all()


def test_passes_and_seeds_are_shuffled_independently():
    orders = [np.arange(5000), *stream_indices(0, 5000, 0, 10_000).reshape(2, -1), stream_indices(1, 5000, 0, 5000)]
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.05
    assert abs(np.corrcoef(orders[1][1:], orders[1][:-1])[0, 1]) < 0.05


def test_a_late_position_of_a_huge_stream_needs_no_table():
    indices = stream_indices(0, 1_700_000_000, 4096 * 1_000_000, 4096)
    assert len(set(indices)) == 4096 and 0 <= indices.min() <= indices.max() < 1_700_000_000

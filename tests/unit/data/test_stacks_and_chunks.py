"""The planes of TIFF stacks are images, and a complete Zarr store keeps the images that have blank chunks."""

import io

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from dinotrain import UserError
from dinotrain.config.schema.data import FolderConfig, SourceConfig
from dinotrain.data.sources.opening import open_source
from tests.support.array_reading import groups, opened, unreadable
from tests.support.field_files import noise
from tests.support.source_contents import pixels


@pytest.mark.parametrize(
    ("axes", "shape", "options"),
    [
        ("ZYX", (3, 8, 9), {"imagej": True}),
        ("TYX", (5, 8, 9), {"imagej": True, "truncate": True, "byteorder": ">"}),
        ("TZCYX", (2, 3, 2, 8, 9), {"imagej": True}),
        ("CZYX", (2, 3, 8, 9), {"ome": True, "compression": "zlib"}),
        ("TYXS", (2, 8, 9, 3), {"ome": True, "photometric": "rgb"}),
        ("ZSYX", (2, 3, 8, 9), {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_each_plane_of_a_stack_is_an_image(tmp_path, axes, shape, options):
    stack = noise(shape, np.uint8 if "S" in axes else np.uint16)
    for name in ("a.tif", "b.tif"):
        tifffile.imwrite(tmp_path / name, stack, metadata={"axes": axes}, **{"photometric": "minisblack", **options})
    order = [axes.index(axis) for axis in "TZYXCS" if axis in axes]
    planes = sum(axis in "TZ" for axis in axes)
    count = int(np.prod(stack.transpose(order).shape[:planes]))
    wanted = stack.transpose(order).reshape(count, 8, 9, -1)
    assert (pixels(opened(tmp_path / "a.tif")).reshape(wanted.shape) == wanted).all()
    assert groups(opened(tmp_path)) == [0] * count + [1] * count


def test_each_position_of_an_ome_tiff_is_an_image_and_its_thumbnail_none(tmp_path):
    positions = noise((3, 2, 8, 8))
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        for position in positions:
            file.write(position, photometric="minisblack", metadata={"axes": "CYX"})
        file.write(noise((4, 4)))
    source = opened(tmp_path)
    assert [tifffile.imread(io.BytesIO(source.fetch(index))).tolist() for index in range(len(source))] == (
        positions.transpose(0, 2, 3, 1).tolist()
    )


def test_channels_and_unnamed_pages_stay_one_image(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise((5, 8, 8)), imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite(tmp_path / "b.tif", noise((5, 8, 8)))
    assert list(opened(tmp_path).keys()) == ["a.tif", "b.tif"]


def test_a_stack_in_a_list_or_among_other_formats_is_asked_about(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise((5, 8, 8)), imagej=True, metadata={"axes": "ZYX"})
    Image.fromarray(noise((8, 8))).save(tmp_path / "b.png")
    (tmp_path / "list.txt").write_text("a.tif\nb.png\n")
    for path in (tmp_path, tmp_path / "list.txt"):
        with pytest.raises(UserError, match=r"a\.tif holds several depths.*data\.folder\.kind=images"):
            opened(path)
        assert len(open_source(str(path), "data.path", SourceConfig(folder=FolderConfig(kind="images")))) == 2


def test_a_run_that_took_planes_for_channels_goes_on(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise((5, 8, 8)), imagej=True, metadata={"axes": "ZYX"})
    assert list(opened(tmp_path).open_by_first_rules().keys()) == ["a.tif"]


def store(path, blank):
    pictures = noise((8, 16, 16, 3)) | 1
    pictures[blank] = 0
    zarr.create_array(path, data=pictures, chunks=(1, 8, 8, 3))
    return pictures


@pytest.mark.parametrize("blank", [np.s_[:, 8:], np.s_[2, 5:], np.s_[3:5, :10, :10]])
def test_padding_and_background_lose_no_image(tmp_path, blank):
    pictures = store(path := tmp_path / "a.zarr", blank)
    assert (pixels(opened(path)) == pictures).all() and not opened(path).corrections
    assert unreadable(opened(path, sparse=False))


def test_an_image_that_ends_at_a_missing_chunk_is_asked_about(tmp_path):
    pictures = store(path := tmp_path / "a.zarr", np.s_[5, 8:, 8:])
    with pytest.raises(UserError, match=r"cannot tell whether .*#5 is whole.*sparse=true.*sparse=false"):
        opened(path)
    assert (pixels(opened(path, sparse=True)) == pictures).all()
    assert unreadable(opened(path, sparse=False)) == [5]


def test_an_image_without_any_chunk_is_unreadable(tmp_path):
    store(path := tmp_path / "a.zarr", np.s_[6:])
    assert unreadable(opened(path)) == [6, 7]

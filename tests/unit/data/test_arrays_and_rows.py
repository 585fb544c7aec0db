"""HDF5, Zarr, Parquet, Arrow and WebDataset give what they state: images, labels, and what belongs together."""

import json
import shutil
import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from dinotrain import UnreadableImage, UserError
from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.sources.opening import open_source
from tests.support.array_reading import groups, opened, unreadable
from tests.support.field_files import noise, png, write_hdf5, write_zarr
from tests.support.shards import ours
from tests.support.shards import write as write_tar
from tests.support.source_contents import classes, pixels

PICTURES = noise((6, 8, 8, 3))
CELLS = [{"bytes": png(picture), "path": None} for picture in PICTURES]


@pytest.mark.parametrize("shape", [(13, 16, 16), (16, 16, 13), (20, 20, 200), (200, 20, 20), (1100, 6, 40)])
def test_three_unnamed_axes_are_asked_about(tmp_path, shape):
    path = write_hdf5(tmp_path / "a.h5", cube=noise(shape), wavelength=np.arange(shape[0]))
    with pytest.raises(UserError, match=r"ambiguous; give data\.arrays\.axes="):
        opened(path)
    assert len(opened(path, axes="CHW")) == 1


def test_labels_names_or_the_count_settle_three_axes(tmp_path):
    array = noise((5, 8, 18))
    assert (pixels(opened(write_hdf5(tmp_path / "a.h5", x=array, y=np.arange(5))))[..., 0] == array).all()
    assert len(opened(write_hdf5(tmp_path / "b.h5", x=noise((1100, 6, 6))))) == 1100
    bands = opened(write_zarr(tmp_path / "c.zarr", array, dimension_names=["wavelength", "lat", "lon"]))
    assert (pixels(bands) == array.transpose(1, 2, 0)).all()


def test_planes_stay_with_their_volume(tmp_path):
    volumes = noise((3, 2, 8, 8))
    named = write_zarr(tmp_path / "a.zarr", volumes, dimension_names=["sample", "z", "y", "x"])
    labelled = write_hdf5(tmp_path / "b.h5", x=volumes, y=np.array([4, 5, 4]))
    for source in (opened(named), opened(labelled, axes="NZHW"), opened(labelled, axes="NNHW")):
        assert groups(source) == [0, 0, 1, 1, 2, 2]
    assert classes(source) == list("445544") and opened(labelled).groups() is None
    assert groups(opened(labelled, axes="TCHW")) == [0, 0, 0]


def test_each_of_several_files_is_a_group_unless_they_are_labelled_shards(tmp_path):
    for name in "ab":
        write_hdf5(tmp_path / f"{name}.h5", x=PICTURES[:2], y=np.array([0, 1]))
    assert opened(tmp_path).groups() is None
    for label, name in enumerate("ab"):
        write_hdf5(tmp_path / f"{name}.h5", x=PICTURES[:2], y=np.array([label, label]))
    assert groups(opened(tmp_path)) == [0, 0, 1, 1]


def test_masks_are_no_images_unless_they_are_named(tmp_path):
    masks = PICTURES[..., :1] // 100
    both = write_hdf5(tmp_path / "a.h5", raw=PICTURES, seg_map=masks, **{"labels/nuclei": masks})
    alone = write_hdf5(tmp_path / "b.h5", mask=masks)
    assert (pixels(opened(both)) == PICTURES).all() and not opened(both).corrections
    assert (pixels(source := opened(tmp_path)) == PICTURES).all() and source.corrections
    with pytest.raises(UserError, match="only masks"):
        opened(alone)
    assert (pixels(opened(alone, name="mask")) == masks).all()


def add_image(group, seed, version, name=None):
    array = noise((1, 2, 2, 8, 8), seed=seed)
    group["0"], group["1"] = array, array[..., ::2, ::2]
    levels = {"axes": [{"name": one} for one in "tczyx"], "datasets": [{"path": "0"}, {"path": "1"}], "name": name}
    describe(group, version, multiscales=[levels])
    labels = group.create_group("labels").create_group("cells")
    labels["0"] = array[:, :1]
    describe(labels, version, multiscales=[levels], **{"image-label": {}})
    return array[0].transpose(1, 2, 3, 0)


def describe(group, version, **about):
    group.attrs.update({"ome": about} if version == 3 else about)


@pytest.mark.parametrize("version", [2, 3])
def test_a_plate_gives_its_fields_by_well(tmp_path, version):
    plate = zarr.open_group(path := tmp_path / "p.zarr", mode="w", zarr_format=version)
    describe(plate, version, plate={"wells": [{"path": "A/1"}, {"path": "B/2"}]}, **{"bioformats2raw.layout": 3})
    wanted = []
    for name in ("A/1", "B/2"):
        describe(well := plate.create_group(name), version, well={"images": [{"path": "0"}, {"path": "1"}]})
        for field in "01":
            wanted += list(add_image(well.create_group(field), len(wanted), version))
    source = opened(path)
    assert (pixels(source) == wanted).all() and groups(source) == [0] * 4 + [1] * 4
    assert source.column("well").values == ["A1", "B2"]
    assert len(opened(path / "A/1")) == 4 and groups(opened(path / "A/1/0")) == [0, 0]
    with pytest.raises(UserError, match="only masks"):
        opened(path / "A/1/0/labels/cells")
    shutil.rmtree(path / "B/2/1")
    with pytest.raises(UserError, match="lists B/2/1, which is missing"):
        opened(path)


def test_a_converted_slide_gives_its_series_without_the_photograph_of_its_label(tmp_path):
    store = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2, attributes={"bioformats2raw.layout": 3})
    names = ["scene 1", "label image", "scene 2", "macro image"]
    series = [add_image(store.create_group(str(number)), number, 2, name) for number, name in enumerate(names)]
    source = opened(tmp_path / "a.zarr")
    assert (pixels(source) == np.concatenate(series[::2])).all() and groups(source) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("options", "lost", "wanted"),
    [
        ({"chunks": (1, 8, 8, 3)}, "c/2/0/0/0", [2]),
        ({"chunks": (2, 4, 8, 1), "zarr_format": 2, "fill_value": 7}, "1.1.0.2", [2, 3]),
        ({"chunks": (1, 8, 8, 3), "shards": (3, 8, 8, 3)}, "c/1/0/0/0", [3, 4, 5]),
    ],
)
def test_images_in_missing_zarr_chunks_are_unreadable(tmp_path, options, lost, wanted):
    zarr.create_array(path := tmp_path / "a.zarr", data=PICTURES, **options)
    assert not unreadable(opened(path)) and not opened(path).corrections
    (path / lost).unlink()
    assert unreadable(opened(path, sparse=False)) == wanted and opened(path, sparse=False).corrections
    assert (pixels(opened(path, sparse=True)) == zarr.open_array(path)[:]).all()


def test_hdf5_images_that_were_never_written_are_unreadable_and_black_ones_are_not(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", PICTURES.shape, "u1", chunks=(1, 8, 8, 3))
        array[:3], array[3] = PICTURES[:3], 0
    assert unreadable(opened(path)) == [4, 5]
    with h5py.File(path := tmp_path / "b.h5", "w") as file:
        file["x"] = np.zeros_like(PICTURES)
    assert not unreadable(opened(path))


def test_an_arrays_scale_and_fill_value_are_applied(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = np.array([[[[10], [-9999]], [[30], [20]]]], np.int16)
        file["x"].attrs.update(scale_factor=0.5, add_offset=1, _FillValue=[-9999])
    assert pixels(opened(path, axes="NHWC")).ravel().tolist() == [6, 11, 16, 11]


def test_hdf5_filters_are_loaded_or_named(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=PICTURES // 100, **hdf5plugin.Zstd())
    program = "import sys; from dinotrain.data.sources.opening import open_source;"
    program += "open_source(sys.argv[1], 'train').fetch(0)"
    subprocess.run([sys.executable, "-c", program, path], check=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", PICTURES.shape, "u1", compression=40_000, allow_unknown_filter=True)
    with pytest.raises(UserError, match="HDF5 filter 40000"):
        opened(path)


def write_rows(path, features=None, **columns):
    path.parent.mkdir(exist_ok=True)
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features or {}}})})
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=2)
    else:
        with pa.ipc.new_stream(str(path), table.schema) as file:
            file.write_table(table, 2)
    return path


@pytest.mark.parametrize("kind", ["h5", "parquet"])
def test_missing_labels_are_missing_and_whole_numbers_agree(tmp_path, kind):
    for name, labels in (("a", np.array([0, 1, -1])), ("b", np.array([1.0, np.nan, -1.0]))):
        if kind == "h5":
            write_hdf5(tmp_path / f"{name}.h5", x=PICTURES[:3], label=labels)
        else:
            write_rows(tmp_path / f"{name}.parquet", image=CELLS[:3], label=labels)
    assert classes(opened(tmp_path)) == ["0", "1", None, "1", None, None]


def test_minus_one_is_a_class_only_on_a_scale_or_opposite_one(tmp_path):
    vectors = {"y": [-1, 1, 1], "grade": [-2, -1, 0], "dose": [-1, 0, 5]}
    path = write_hdf5(tmp_path / "a.h5", x=PICTURES[:3], **vectors)
    assert classes(opened(path)) == ["-1", "1", "1"] and "-1" in opened(path).column("dose").values
    for name, wanted in (("grade", ["-2", "-1", "0"]), ("dose", [None, "0", "5"])):
        assert classes(open_source(str(path), "data.path", SourceConfig(label=name))) == wanted


def test_each_table_names_its_own_classes(tmp_path):
    for name, names in (("a", ["cat", "dog"]), ("b", ["dog", "emu"])):
        features = {"label": {"_type": "ClassLabel", "names": names}}
        write_rows(tmp_path / f"{name}.parquet", features, image=CELLS[:4], label=[0, 1, -1, None])
    assert classes(source := opened(tmp_path)) == ["cat", "dog", None, None, "dog", "emu", None, None]
    assert source.corrections
    write_rows(tmp_path / "c.parquet", image=CELLS[:1], label=[0])
    with pytest.raises(UserError, match=r"c\.parquet does not name the classes"):
        opened(tmp_path)


@pytest.mark.parametrize(("name", "cache_gib"), [("a.parquet", 1), ("a.parquet", 0), ("a.arrow", 0)])
@pytest.mark.parametrize("cells", [CELLS, [cell["bytes"] for cell in CELLS]], ids=["structs", "bytes"])
def test_lists_of_images_share_their_rows_label_and_group(tmp_path, name, cache_gib, cells):
    lists = [cells[:2], cells[2:3], None, [], cells[3:]]
    source = opened(write_rows(tmp_path / name, photos=lists, label=list("abcde")), cache_gib)
    assert (pixels(source) == PICTURES).all()
    assert classes(source) == list("aabeee") and groups(source) == [0, 0, 1, 2, 2, 2]
    assert source.classes == list("abe")


def test_masks_and_sounds_beside_the_images_are_passed_over(tmp_path):
    path = tmp_path / "a.parquet"
    write_rows(path, {"voice": {"_type": "Audio"}}, label=CELLS[::-1], voice=CELLS[::-1], pixel_values=CELLS)
    assert (pixels(opened(path)) == PICTURES).all()
    with pytest.raises(UserError, match="to take mask for images"):
        opened(write_rows(path, mask=CELLS))


def test_a_relative_path_starts_at_the_table_or_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_rows(tmp_path / "tables/a.parquet", image=[{"bytes": None, "path": "pictures/a.png"}])
    with pytest.raises(UnreadableImage, match=r"pictures/a\.png is not in"):
        opened(path).fetch(0)
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/a.png").write_bytes(CELLS[0]["bytes"])
    assert opened(path).fetch(0) == CELLS[0]["bytes"]
    shutil.copytree(tmp_path / "pictures", tmp_path / "tables/pictures")
    with pytest.raises(UserError, match="which could be"):
        opened(path).fetch(0)
    shutil.rmtree(tmp_path / "pictures")
    assert opened(path).fetch(0) == CELLS[0]["bytes"]


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"png": b"image", "png.json": b'{"label": 1.0}'}, "1"),
        ({"input.png": b"image", "meta.json": b'{"label": "cat"}'}, "cat"),
        ({"input.png": b"image", "gt.png": b"mask", "output.cls": b"3", "json": b"{}"}, "3"),
        ({"source.png": b"image", "target.png": b"other", "a.cls": b"1", "b.cls": b"2"}, None),
        ({"png": b"image", "mask.png": b"mask", "mask.json": b'{"label": 5}'}, None),
        ({"png": b"image", "cls": b"-1"}, None),
    ],
)
def test_fields_of_two_parts(tmp_path, fields, wanted):
    members = [(f"s{number}.{field}", data) for number in range(2) for field, data in fields.items()]
    found, _ = ours(write_tar(tmp_path / "0.tar", members))
    assert found == [(b"image", wanted)] * 2


def test_a_shard_of_masks_holds_no_images(tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        ours(write_tar(tmp_path / "0.tar", [("a.mask.png", b"1"), ("b.mask.png", b"2")]))


def test_photographs_of_masks_are_images(tmp_path):
    members = [("a.with_mask.jpg", b"1"), ("2020.01.02_mask.png", b"2")]
    assert [image for image, _ in ours(write_tar(tmp_path / "0.tar", members))[0]] == [b"1", b"2"]

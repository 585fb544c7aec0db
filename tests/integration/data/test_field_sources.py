"""Each field's own files give the pixels that its own library gives, and serve every command."""

import pickle
import shutil
import subprocess
import sys
from collections import Counter

import nibabel
import numpy as np
import openslide
import pyarrow as pa
import pydicom
import pytest
import rasterio
import zarr
from PIL import Image

import dinotrain
from benchmarks.quality.soak import stored_state
from dinotrain import UnreadableImage, UserError
from dinotrain.cli.entry import main
from dinotrain.data.sources.opening import open_data
from dinotrain.errors import DataOutage
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.resolve.training import load_config
from tests.support import field_files as files
from tests.support.field_files import noise
from tests.support.processes import torchrun
from tests.support.run_outputs import losses
from tests.support.source_contents import classes, pixels
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR

KINDS = ["parquet", "arrow", "hdf5", "zarr", "slides", "scenes", "dicom", "nifti"]


def opened(path, *overrides):
    return open_data(load_config(["recipe=dinov3_vits16", f"data.path={path}", *overrides]))


def refusal_of(path, *overrides):
    with pytest.raises(UserError) as caught:
        opened(path, *overrides)
    return str(caught.value)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    return files.every_kind(tmp_path_factory.mktemp("kinds"))


def test_parquet_and_arrow_give_their_images_labels_and_columns(tmp_path, cache):
    images = noise((12, 9, 7, 3))
    paths = [files.write_parquet(tmp_path / "a.parquet", images), files.write_arrow(tmp_path / "b.arrow", images)]
    paths.append(files.write_arrow(tmp_path / "c.feather", images, pa.ipc.new_file))
    for path, overrides in [(paths[0], ["data.cache_gib=0"]), *((path, []) for path in paths)]:
        source = pickle.loads(pickle.dumps(opened(path, *overrides)))
        assert (pixels(source) == images).all() and classes(source) == ["zebra", "ant"] * 6
        assert source.key(7) == f"{path.name}#7" and bool(list(cache.glob("rows/*/*"))) != bool(overrides)
    assert classes(opened(paths[0], "data.label=site"))[3:5] == ["site0", "site1"]
    assert "no column 'cite'" in (line := refusal_of(paths[0], "data.label=cite")) and "site" in line
    files.write_parquet(paths[0], images[::-1])  # what was kept of the old file is not used
    assert (pixels(opened(tmp_path / "*.parquet")) == images[::-1]).all()


@pytest.mark.parametrize("shape", [(5, 8, 6, 3), (5, 3, 8, 6), (5, 7, 9, 9), (5, 9, 9, 7)])
def test_arrays_have_their_channels_first_or_last(tmp_path, shape):
    array = noise(shape, np.uint16, top=60_000)
    wanted = np.moveaxis(array, 1 + np.argmin(shape[1:]), 3)
    labels = np.arange(5).reshape(5, 1, 1, 1) % 2
    hdf5 = files.write_hdf5(tmp_path / "a.h5", x=array, y=labels)
    for path in (
        hdf5,
        files.write_zarr(tmp_path / "a.zarr", array),
        files.write_zarr(tmp_path / "b", array, zarr_format=2),
    ):
        assert (pixels(opened(path)) == wanted).all()
    assert classes(opened(hdf5)) == list("01010")


def test_an_unclear_array_is_asked_about(tmp_path):
    array = noise((4, 6, 7, 8))
    path = files.write_hdf5(tmp_path / "a.h5", cells=array, nuclei=array)
    assert "cells, nuclei with data.arrays.name=" in refusal_of(path)
    assert "ambiguous; give data.arrays.axes=" in refusal_of(path, "data.arrays.name=cells")
    assert (
        pixels(opened(path, "data.arrays.name=cells", "data.arrays.axes=HWCN")) == array.transpose(3, 0, 1, 2)
    ).all()
    named = files.write_zarr(tmp_path / "a.zarr", array, dimension_names=["t", "c", "y", "x"])
    assert (pixels(opened(named)) == array.transpose(0, 2, 3, 1)).all()


def test_a_slide_is_tiled_at_a_scale_and_without_its_glass(tmp_path):
    image = noise((256, 400, 3))
    image[:, :128], image[128:, 128:170] = 240, 240
    slide = openslide.OpenSlide(path := files.write_slide(tmp_path / "slides/tumour/a.svs", image))
    source = opened(tmp_path / "slides", "data.tiles.size=64")
    assert len(source) == 14 and source.key(0) == "tumour/a.svs#x128_y0" and source.classes == ["tumour"]
    assert (pixels(source)[1] == np.asarray(slide.read_region((192, 0), 0, (64, 64)))[..., :3]).all()
    for scale in ("microns=1", "magnification=10"):
        coarse = opened(path, "data.tiles.size=32", f"data.tiles.{scale}")
        assert [coarse.key(n).partition("#")[2] for n in range(4)] == ["x128_y0", "x256_y0", "x128_y128", "x256_y128"]
        assert (pixels(coarse)[3] == np.asarray(slide.read_region((256, 128), 1, (32, 32)))[..., :3]).all()
    between = opened(path, "data.tiles.size=32", "data.tiles.microns=0.5", "data.tiles.min_foreground=0")
    region = slide.read_region((128, 0), 0, (64, 64)).convert("RGB").resize((32, 32), Image.Resampling.LANCZOS)
    assert len(between) == 24 and (pixels(between)[2] == np.asarray(region)).all()
    files.write_slide(tmp_path / "unscaled.svs", image, microns=None)
    assert "unscaled.svs does not state its scale" in refusal_of(tmp_path / "unscaled.svs", "data.tiles.microns=0.5")
    (tmp_path / "slides/b.svs").write_bytes(path.read_bytes()[:100])
    assert f"cannot read {tmp_path / 'slides/b.svs'}" in refusal_of(tmp_path / "slides")


def test_a_scene_is_tiled_without_its_no_data(tmp_path):
    bands = noise((6, 70, 100), np.int16, top=9000)
    bands[:, :32, :40] = -9999
    path = files.write_scene(tmp_path / "a.tif", bands, nodata=-9999)
    found = pixels(source := opened(tmp_path, "data.tiles.size=32"))
    assert len(source) == 5 and source.key(1) == "a.tif#x64_y0"
    with rasterio.open(path) as scene:
        assert (found[4] == scene.read(window=((32, 64), (64, 96))).transpose(1, 2, 0)).all()
    assert (found[0, :, 8:] == bands[:, :32, 40:64].transpose(1, 2, 0)).all() and found.min() > 0
    assert len(opened(tmp_path)) == 1 and "no effect" in opened(tmp_path, "data.tiles.size=64").notices[0]


@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_dicom_frames_are_rescaled_and_windowed_as_by_pydicom(tmp_path, kind, function):
    tags = {"RescaleSlope": 2, "RescaleIntercept": -100, "WindowCenter": [120, 0], "WindowWidth": [200, 9]}
    path = files.write_dicom(tmp_path / "IM01", noise((3, 6, 5), np.uint16), kind, VOILUTFunction=function, **tags)
    scan = pydicom.dcmread(path)
    rescaled = pydicom.pixels.apply_modality_lut(scan.pixel_array, scan)
    wanted = (pydicom.pixels.apply_windowing(rescaled, scan) + 100) / (2 * 65535)
    flipped = (lambda values: 1 - values) if kind == "MONOCHROME1" else np.asarray
    assert np.allclose(pixels(opened(tmp_path))[..., 0], flipped(wanted), atol=1e-6)
    own = pixels(opened(tmp_path, "data.scans.window=[50.5,101]"))[..., 0]
    assert np.allclose(own, flipped((rescaled / 100).clip(0, 1)), atol=1e-6)


def test_dicom_tags_are_columns_and_a_cut_file_is_one_bad_image(tmp_path):
    for number, modality in enumerate(["CT", "MR", "MR"]):
        files.write_dicom(
            tmp_path / f"{number}.dcm", noise((6, 5), np.int16), Modality=modality, PatientID="AAB"[number]
        )
    (tmp_path / "2.dcm").write_bytes((tmp_path / "2.dcm").read_bytes()[:-9])
    source = opened(tmp_path, "data.label=Modality")
    assert classes(source) == ["CT", "MR", "MR"] and source.groups().codes.tolist() == [0, 0, 1]
    with pytest.raises(UnreadableImage):
        source.fetch(2)
    (tmp_path / "1.dcm").unlink()
    with pytest.raises(DataOutage):
        source.fetch(1)


@pytest.mark.parametrize(("plane", "axis"), [("axial", 2), ("coronal", 1), ("sagittal", 0)])
def test_nifti_slices_are_nibabels_however_the_volume_is_stored(tmp_path, plane, axis):
    affine = np.array([[0, 0, -1, 0], [1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
    path = files.write_nifti(tmp_path / "a.nii.gz", noise((5, 6, 7, 2), np.int16), affine)
    upright = nibabel.as_closest_canonical(nibabel.load(path)).get_fdata() / 200
    wanted = [np.rot90(upright[..., time].take(n, axis)) for time in range(2) for n in range(upright.shape[axis])]
    assert np.allclose(pixels(opened(path, f"data.scans.plane={plane}", "data.scans.window=[100,200]"))[..., 0], wanted)


@pytest.mark.parametrize(
    ("kind", "module", "extra"),
    [
        ("parquet", "pyarrow", "parquet"),
        ("hdf5", "h5py", "hdf5"),
        ("zarr", "zarr", "zarr"),
        ("scenes", "rasterio", "geo"),
        ("slides", "openslide", "slides"),
        ("dicom", "pydicom", "dicom"),
        ("nifti", "nibabel", "nifti"),
    ],
)
def test_a_missing_extra_is_named(kinds, monkeypatch, kind, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'dinotrain[{extra}]'" in refusal_of(kinds[kind], "data.tiles.size=32")


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_is_exact_and_every_command_reads_it(kinds, train, tmp_path, kind):
    data = [f"data.path={kinds[kind]}", "data.tiles.size=32"]
    whole = train("whole", *data, *AT_PEAK_LR, "run.steps=4")
    train("parts", *data, *AT_PEAK_LR, "run.steps=4", "run.stop_at=2", "data.workers=2")
    assert_same(stored_state(train("parts", *data, *AT_PEAK_LR, "run.steps=4")), stored_state(whole))
    source = opened(kinds[kind], data[1])
    features = dinotrain.embed(*data, model=whole, out=tmp_path / "features")
    assert np.load(features / "keys-000000.npy").tolist() == [source.key(n) for n in range(24)]
    assert main(["pack", *data, f"out={tmp_path / 'packed'}", "workers=1"]) == 0
    packed = opened(tmp_path / "packed")
    assert sorted(map(packed.fetch, range(24))) == sorted(map(source.fetch, range(24)))
    assert main(["curate", *data, f"model={whole}", "size=8", "duplicates.remove=false", f"out={tmp_path / 'c'}"]) == 0
    assert set(map(opened(tmp_path / "c").fetch, range(8))) < set(map(source.fetch, range(24)))


def test_reading_any_source_imports_no_torch(kinds, photos):
    program = """
import sys
from dinotrain.config.schema.data import SourceConfig, TilesConfig
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.read_ahead import read_image
from dinotrain.data.sources.opening import open_source

for path in sys.argv[1:]:
    source = open_source(path, "data.path", SourceConfig(tiles=TilesConfig(size=32)))
    assert read_image(source, 0, Decoding()).ndim == 3
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, *kinds.values(), photos, "sample:test"], check=True)


def test_two_ranks_agree_with_one_on_every_kind(kinds, train, overrides_for, tmp_path):
    (mixture := tmp_path / "mix.yaml").write_text(
        "sources:\n" + "".join(f"  {k}: {{path: {p}}}\n" for k, p in kinds.items())
    )
    data = f"data.path={mixture}", "data.tiles.size=32", "data.balance=file", "data.workers=1", *AT_PEAK_LR
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("two", *data))
    assert np.allclose(losses(tmp_path / "two"), losses(train("one", *data)), atol=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "file,Label,age\nred/0.jpg,ill,1.5\nblue/0.jpg,well,2\n",
        "\ufeffage; Label; file\r\n1,5; ill; red\\0.jpg\r\n\r\n2; well; .\\blue\\0.jpg\r\n",
        '\tLabel\tname\tage\n0\t"ill"\tred/0\t1.5\n1\twell\tblue/0\t2\t\n',
    ],
)
def test_a_table_as_people_save_it_gives_labels_and_numbers(photos, tmp_path, text):
    (table := tmp_path / "t.csv").write_bytes(text.encode())
    source = opened(photos, f"data.table={table}")
    labelled = {source.key(n): (name, source.metadata(n)["age"]) for n, name in enumerate(classes(source)) if name}
    assert labelled == {"red/0.jpg": ("ill", 1.5), "blue/0.jpg": ("well", 2)} and "22 images" in source.notices[-1]


def test_a_table_that_does_not_fit_is_named(kinds, tmp_path):
    table, overrides = tmp_path / "t.csv", ["data.tiles.size=32", f"data.table={tmp_path / 't.csv'}"]
    for text, message in {
        "slide,label\nx,a\n": "names images of",
        "slide,label\n0.svs,a\n0.svs,b\n": "differing rows for '0.svs'",
        "slide,label,label\n0.svs,a,b\n": "several columns called 'label'",
        "no,slide,label\n0,1,a\n1,0,b\n": "both 'no' and 'slide'",
        "slide,label\n0.svs,a,b\n": "more cells than its header",
    }.items():
        table.write_text(text)
        assert message in refusal_of(kinds["slides"], *overrides)
    table.write_text("slide,grade\n0.svs,a\n1.svs,b\n")
    assert "no column 'patient'" in refusal_of(kinds["slides"], *overrides, "data.group=patient")
    assert classes(opened(kinds["slides"], *overrides, "data.label=grade")) == ["a"] * 12 + ["b"] * 12


def test_balancing_draws_each_value_equally_and_each_of_its_images_in_turn(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    for file in sorted(data.glob("red/*"))[2:]:
        file.unlink()
    source = opened(data, "data.balance=label")
    drawn = source.stream(3, 0, 48)
    assert Counter(Counter(drawn.tolist()).values()) == {2: 16, 8: 2}
    assert (np.concatenate([source.stream(3, first, 4) for first in range(0, 48, 4)]) == drawn).all()
    assert source.fingerprint != opened(data).fingerprint


def test_tables_name_images_by_any_end_of_their_path_by_a_tag_or_by_their_order(photos, kinds, tmp_path):
    table = tmp_path / "t.csv"
    for name in (photos / "red/1.jpg", f"{photos.name}/red/1.jpg"):
        table.write_text(f"path,label\n{name},ill\n")
        assert classes(opened(photos, f"data.table={table}")).index("ill") == 17
    files.write_dicom(tmp_path / "scans/a.dcm", noise((6, 5), np.int16), PatientID="P7")
    table.write_text("PatientID,label\nP1,well\nP7,ill\n")
    assert classes(opened(tmp_path / "scans", f"data.table={table}")) == ["ill"]
    table.write_text("label\n" + "a\nNA\n" * 12)
    assert classes(opened(kinds["zarr"], f"data.table={table}", "data.table_key=row")) == ["a", None] * 12


def test_folders_as_their_makers_lay_them_out(photos, tmp_path):
    array = noise((2, 3, 4, 6, 5))
    group = zarr.open_group(tmp_path / "ome.zarr", mode="w", zarr_format=2)
    group["0"], group["1"] = array, array[..., ::2, ::2]
    group.attrs["multiscales"] = [
        {"axes": [{"name": one} for one in "tczyx"], "datasets": [{"path": "0"}, {"path": "1"}]}
    ]
    assert (pixels(opened(tmp_path / "ome.zarr")) == array.transpose(0, 2, 3, 4, 1).reshape(8, 6, 5, 3)).all()
    (tmp_path / "pcam").mkdir()
    files.write_hdf5(tmp_path / "pcam/train_x.h5", x=noise((3, 6, 5, 3)))
    files.write_hdf5(tmp_path / "pcam/train_y.h5", y=np.array([1, 0, 1]).reshape(3, 1, 1, 1))
    assert classes(opened(tmp_path / "pcam")) == list("101")
    for name in ("disc/IM1", "disc/1.2.840.7"):
        files.write_dicom(tmp_path / name, noise((6, 5), np.int16))
    shutil.copy(photos / "red/0.jpg", tmp_path / "disc/logo.jpg")
    assert opened(tmp_path / "disc").key(1) == "IM1#0"
    (tmp_path / "notes").mkdir()
    shutil.copy(photos / "red/0.jpg", tmp_path / "notes")
    for name in "ab":
        files.write_hdf5(tmp_path / f"notes/{name}.h5", sizes=np.arange(4))
    assert opened(tmp_path / "notes").key(0) == "0.jpg"


def test_slides_stay_whole_with_a_blank_group_a_wider_pool_and_in_a_pack(tmp_path):
    for number in range(6):
        files.write_slide(tmp_path / f"slides/s{number}.svs", noise((64, 64, 3), seed=number))
    (table := tmp_path / "t.csv").write_text("slide,patient,label\ns0,p,a\ns1,p,a\ns2,q,a\ns3,q,a\ns4,,a\ns5,,a\n")
    overrides = "data.tiles.size=32", f"data.table={table}"
    assert (
        main(["pack", f"data.path={tmp_path / 'slides'}", *overrides, "data.group=patient", f"out={tmp_path / 'p'}"])
        == 0
    )
    slides = tmp_path / "slides"
    for source, pool in (
        (opened(slides, *overrides, "data.group=patient"), None),
        (opened(slides, *overrides), "patient"),
        (opened(tmp_path / "p"), None),
    ):
        images = LabelledImages.some_of(source)
        assert sorted(Counter(images.group_codes(pool).tolist()).values()) == [4, 4, 8, 8]
        train, val = ({source.key(index)[:2] for index in side.indices} for side in images.split(10, pool))
        assert not train & val and all({*pair} <= train or {*pair} <= val for pair in (("s0", "s1"), ("s2", "s3")))

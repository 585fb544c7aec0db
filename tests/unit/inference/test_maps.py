"""Maps of the predictions for the tiles of slides and scenes."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.transform import GCPTransformer, RPCTransformer

from dinotrain.config.schema.data import SourceConfig, TilesConfig
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.selection_folder import write_selection
from dinotrain.errors import DataOutage, UserError
from dinotrain.inference.maps import tiled_files
from dinotrain.inference.maps.writing import MapLayer, write_maps
from tests.support.field_files import noise, write_scene, write_slide

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

SIZE = 20  # no multiple of 16, so tiles straddle the TIFF's blocks
NUMBERS = MapLayer(["number"], np.dtype("float32"), np.nan, is_dense=False)
LABELS = MapLayer(["label", "probability"], np.dtype("float32"), np.nan, is_dense=False, classes=["fat", "tumör"])
MASKS = MapLayer(["mask"], np.dtype("uint8"), 255, is_dense=True)
DEPTHS = MapLayer(["depth"], np.dtype("uint16"), 0, is_dense=True)
NORTH_UP = rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)


def settings(size=SIZE, **tiles):
    return SourceConfig(tiles=TilesConfig(size=size, **tiles))


def opened(path, **tiles):
    return open_source(str(path), "data.path", settings(**tiles))


def own_index(index):
    return np.full((1, 1, 1), index, np.float32)


def corner(source, index):
    """A tile's left and top edge, from its key."""
    left, top = source.key(index).rpartition("#x")[2].split("_y")
    return int(left), int(top)


def cut_from(values, source, side):
    """Predicts each tile's top left `side` × `side` values."""

    def read(index):
        left, top = corner(source, index)
        return values[top : top + side, left : left + side, None]

    return read


def placed_scene(path, values, **place):
    height, width = values.shape
    with rasterio.open(path, "w", "GTiff", width, height, 1, dtype=values.dtype, **place) as file:
        file.write(values, 1)
    return path


def description(path):
    with tifffile.TiffFile(path) as file:
        return json.loads(file.pages.first.description)


def names_in(folder, pattern="*"):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob(pattern) if path.is_file())


@pytest.mark.parametrize("layer", [NUMBERS, DEPTHS], ids=["per tile", "dense"])
@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:32631", NORTH_UP),
        ("EPSG:32631", rasterio.Affine(8, 6, 5e5, 3, -4, 5e6)),
        ("+proj=ob_tran +o_proj=longlat +o_lat_p=40 +lon_0=10 +R=6371000", rasterio.Affine(0.01, 0, 3, 0, -0.01, 5)),
    ],
    ids=["north up", "rotated", "crs in a sidecar"],
)
def test_a_map_and_its_scene_agree_at_the_same_coordinates(layer, crs, transform, tmp_path):
    values = noise((3, 5), np.uint16, top=60_000).repeat(SIZE, 0).repeat(SIZE, 1)
    path = placed_scene(tmp_path / "a.tif", np.pad(values, [(0, 7), (0, 13)]), crs=crs, transform=transform)
    source = opened(path)
    assert write_maps(source, tmp_path / "maps", layer, cut_from(values, source, SIZE if layer.is_dense else 1)) == 1
    rows, columns = np.random.default_rng(0).integers(0, values.shape, (100, 2)).T
    points = list(zip(*rasterio.transform.xy(transform, rows, columns), strict=True))
    with rasterio.open(path) as scene, rasterio.open(tmp_path / "maps/a.tif.tif") as result:
        assert result.crs and result.crs == scene.crs
        assert result.shape == (scene.shape if layer.is_dense else (3, 5))
        np.testing.assert_array_equal(list(result.sample(points)), list(scene.sample(points)))


@pytest.mark.parametrize("size", [SIZE, 270])
def test_a_dense_map_has_the_scenes_grid_and_no_data_where_nothing_was_predicted(size, tmp_path):
    values = noise((555, 830))
    values[:size, size : 2 * size] = 0  # background
    source = opened(write_scene(tmp_path / "a.tif", values[None], nodata=0), size=size)
    read = cut_from(values, source, size)
    write_maps(source, tmp_path / "maps", MASKS, lambda index: read(index) if index else None)
    expected = values.copy()
    expected[:size, : 2 * size] = 255
    expected[555 // size * size :] = 255
    expected[:, 830 // size * size :] = 255
    with rasterio.open(tmp_path / "maps/a.tif.tif") as result:
        np.testing.assert_array_equal(result.read(1), expected)
        assert (result.transform, result.nodata, result.descriptions) == (NORTH_UP, 255, ("mask",))
        assert result.profile["tiled"] and result.profile["compress"] == "deflate"
    assert names_in(tmp_path / "maps") == ["a.tif.tif"]


@pytest.mark.parametrize("crs", ["EPSG:4326", rasterio.CRS()], ids=["with a crs", "without"])
def test_control_points_are_scaled(crs, tmp_path):
    corners = [(0, 0), (0, 100), (60, 0), (60, 100)]
    points = [
        GroundControlPoint(row, column, 5 + column / 100, 50 - row / 100 + column / 500) for row, column in corners
    ]
    path = placed_scene(tmp_path / "a.tif", noise((60, 100)), gcps=points, crs=crs)
    write_maps(opened(path), tmp_path / "maps", NUMBERS, own_index)
    with rasterio.open(path) as scene, rasterio.open(tmp_path / "maps/a.tif.tif") as result:
        assert result.gcps[1] == scene.gcps[1]
        with GCPTransformer(scene.gcps[0]) as in_scene, GCPTransformer(result.gcps[0]) as in_map:
            assert in_map.xy(2, 3, offset="ul") == pytest.approx(in_scene.xy(2 * SIZE, 3 * SIZE, offset="ul"))


def test_rational_polynomials_are_scaled(tmp_path):
    one, longitude, latitude = np.eye(20)[:3]
    ground = {"height_off": 0, "height_scale": 1, "lat_off": 50, "lat_scale": 0.1, "long_off": 5, "long_scale": 0.1}
    lines = {"line_off": 30, "line_scale": 30, "line_num_coeff": list(-latitude), "line_den_coeff": list(one)}
    samples = {"samp_off": 50, "samp_scale": 50, "samp_num_coeff": list(longitude), "samp_den_coeff": list(one)}
    path = placed_scene(tmp_path / "a.tif", noise((60, 100)), rpcs=RPC(**ground, **lines, **samples))
    write_maps(opened(path), tmp_path / "maps", NUMBERS, own_index)
    with (
        rasterio.open(path) as scene,
        rasterio.open(tmp_path / "maps/a.tif.tif") as result,
        RPCTransformer(scene.rpcs) as in_scene,
        RPCTransformer(result.rpcs) as in_map,
    ):
        expected = np.array(in_scene.rowcol(5.03, 49.98, op=float)) / SIZE
        assert in_map.rowcol(5.03, 49.98, op=float) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 1), (70, 2)])
@pytest.mark.parametrize("bands", [["a"], ["a & <b>", "größe", '"c"']])
def test_a_tiff_without_coordinates_gets_a_map_without_them(shape, bands, tmp_path):
    path = placed_scene(tmp_path / "a.tif", noise((shape[0] * SIZE, shape[1] * SIZE)))
    source = open_source(str(path), "data.path", replace(settings(), folder=replace(settings().folder, kind="scenes")))
    values = noise((len(bands), *shape), np.float32)
    layer = replace(NUMBERS, bands=bands)
    write_maps(source, tmp_path / "maps", layer, lambda index: values.reshape(len(bands), -1).T[None, None, index])
    with rasterio.open(tmp_path / "maps/a.tif.tif") as result:
        np.testing.assert_array_equal(result.read(), values)
        assert result.crs is None and result.transform.is_identity
        assert list(result.descriptions) == bands and np.isnan(result.nodata)
    assert description(tmp_path / "maps/a.tif.tif")["downsample"] == SIZE


def test_a_slides_map_records_its_scale_and_classes_and_has_a_preview(tmp_path):
    pixels = noise((130, 170, 3))
    pixels[:40, :40] = 255  # glass
    source = opened(write_slide(tmp_path / "a.svs", pixels), microns=0.5)
    write_maps(source, tmp_path / "maps", LABELS, lambda index: np.array([[[index % 2, index / 16]]]))
    path = tmp_path / "maps/a.svs.tif"
    numbers = np.array([np.nan, *range(11)]).reshape(3, 4)
    np.testing.assert_array_equal(tifffile.imread(path), np.stack([numbers % 2, numbers / 16], axis=2))
    stated = {"bands": LABELS.bands, "classes": LABELS.classes, "downsample": 40, "microns_per_pixel": 10}
    assert description(path) == {"format": 1, **stated}
    with tifffile.TiffFile(path) as file:
        assert file.pages.first.get_resolution("micrometer") == pytest.approx((0.1, 0.1))

    preview = np.asarray(Image.open(tmp_path / "maps/a.svs.png"))
    glass, fat, tumour, more_fat = preview[0, ::128].tolist()
    assert glass[3] == 0 and fat[3] == 255 and fat == more_fat != tumour


@pytest.mark.parametrize(("scanned", "asked", "span"), [(0.25, 0.375, 30), (None, None, SIZE)])
def test_a_dense_map_of_a_slide_has_the_scale_of_its_tiles(scanned, asked, span, tmp_path):
    source = opened(write_slide(tmp_path / "a.svs", noise((100, 135, 3)), scanned), microns=asked)
    write_maps(source, tmp_path / "maps", MASKS, lambda index: np.full((SIZE, SIZE, 1), index))
    result = tifffile.imread(tmp_path / "maps/a.svs.tif")
    facts = description(tmp_path / "maps/a.svs.tif")
    assert result.shape == (100 * SIZE // span, 135 * SIZE // span) and (result[:, -1] == 255).all()
    assert (facts["downsample"], facts["microns_per_pixel"]) == (span / SIZE, asked)
    for index in range(len(source)):
        left, top = (round(pixel / facts["downsample"]) for pixel in corner(source, index))
        assert (result[top : top + SIZE, left : left + SIZE] == index).all()


@pytest.mark.parametrize("value", [None, np.ones((1, 1, 1))], ids=["unreadable", "constant"])
def test_a_preview_needs_no_range_of_values(value, tmp_path):
    write_maps(opened(write_scene(tmp_path / "a.tif", noise((1, 40, 40)))), tmp_path / "maps", NUMBERS, lambda _: value)
    assert Image.open(tmp_path / "maps/a.tif.png").getpixel((0, 0))[3] == (0 if value is None else 255)


def test_a_mixture_of_selections_and_photos_is_read_once_and_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(tiled_files, "_IMAGES_AT_ONCE", 4)
    for name in ("one/a.tif", "one/b.tif", "one/deep/c.tif", "two/a.tif"):
        write_scene(tmp_path / name, noise((1, 40, 60)))
    (tmp_path / "photos").mkdir()
    Image.fromarray(noise((30, 30, 3))).save(tmp_path / "photos/a.png")
    write_selection(tmp_path / "few", str(tmp_path / "one"), opened(tmp_path / "one"), np.array([1, 5, 14]), settings())
    (tmp_path / "mix.yaml").write_text("sources: {p: {path: photos}, x: {path: few}, y: {path: two}}")
    source = opened(tmp_path / "mix.yaml")
    asked = []

    def read(index):
        asked.append(index)
        return own_index(index)

    assert write_maps(source, tmp_path / "maps", NUMBERS, read) == 3
    assert asked == list(range(1, 10))
    expected = {
        "x/a.tif.tif": [[np.nan, 1, np.nan], [np.nan, np.nan, 2]],
        "x/deep/c.tif.tif": [[np.nan, np.nan, 3], [np.nan, np.nan, np.nan]],
        "y/a.tif.tif": [[4, 5, 6], [7, 8, 9]],
    }
    assert names_in(tmp_path / "maps", "*.tif") == list(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(tifffile.imread(tmp_path / "maps" / name), values)

    photos = opened(tmp_path / "photos")
    assert write_maps(photos, tmp_path / "none", NUMBERS, read) == 0
    assert not (tmp_path / "none").exists()


def test_tiles_with_a_metadata_table_get_maps(tmp_path):
    write_scene(tmp_path / "scenes/a.tif", noise((1, 20, 40)))
    (tmp_path / "table.csv").write_text("file,site\na.tif,north\n")
    source = open_source(str(tmp_path / "scenes"), "data.path", replace(settings(), table=str(tmp_path / "table.csv")))
    assert write_maps(source, tmp_path / "maps", NUMBERS, own_index) == 1
    assert tifffile.imread(tmp_path / "maps/a.tif.tif").tolist() == [[0, 1]]


def test_maps_stay_in_their_folder_and_never_share_a_name(tmp_path):
    write_scene(tmp_path / "scenes/a.tif", noise((1, 20, 40)))
    parts = {name: {"path": "scenes"} for name in ("..", "__", "/b", "B")}
    (tmp_path / "mix.yaml").write_text(json.dumps({"sources": parts}))
    assert write_maps(opened(tmp_path / "mix.yaml"), tmp_path / "out/maps", NUMBERS, own_index) == 4
    expected = ["maps/B/a.tif_2.tif", "maps/__/a.tif.tif", "maps/__/a.tif_2.tif", "maps/b/a.tif.tif"]
    assert names_in(tmp_path / "out", "*.tif") == expected


def test_an_interrupted_write_keeps_the_earlier_map(tmp_path):
    source = opened(write_scene(tmp_path / "a.tif", noise((1, 600, 20))))
    write_maps(source, tmp_path / "maps", MASKS, lambda _: np.ones((SIZE, SIZE, 1)))

    def read(index):
        if index == len(source) - 1:
            raise KeyboardInterrupt
        return np.zeros((SIZE, SIZE, 1))

    with pytest.raises(KeyboardInterrupt):
        write_maps(source, tmp_path / "maps", MASKS, read)
    assert names_in(tmp_path / "maps") == ["a.tif.tif"] and tifffile.imread(tmp_path / "maps/a.tif.tif").all()


def test_a_scene_that_was_damaged_or_removed_meanwhile_is_named(tmp_path):
    source = opened(path := write_scene(tmp_path / "a.tif", noise((1, 20, 40))))
    path.write_bytes(b"damaged")
    with pytest.raises(UserError, match=r"cannot read the coordinates of .*a\.tif"):
        write_maps(source, tmp_path / "maps", NUMBERS, own_index)
    path.unlink()
    with pytest.raises(DataOutage, match=r"a\.tif"):
        write_maps(source, tmp_path / "maps", NUMBERS, own_index)


def test_a_dense_map_is_never_in_memory_whole(tmp_path):
    place = {"crs": "EPSG:32631", "transform": NORTH_UP, "tiled": True, "sparse_ok": True}
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", 1000, 20_000, 1, dtype="uint8", **place).close()
    source = opened(tmp_path / "a.tif", size=250)
    tracemalloc.start()
    write_maps(source, tmp_path / "maps", MASKS, lambda _: np.ones((250, 250, 1), np.uint8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 20_000 / 5

"""A GeoTIFF gives what its tags state, the same whole, in tiles and in a pack."""

import subprocess
import sys

import numpy as np
import pytest
import rasterio
import tifffile
from rasterio.enums import ColorInterp

from dinotrain import UnreadableImage, UserError
from dinotrain.cli.entry import main
from dinotrain.config.schema.data import SourceConfig, TilesConfig
from dinotrain.data.decode.images import decode
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.formats.scenes.source import SceneSource
from dinotrain.data.sources.opening import open_source
from dinotrain.eval.datasets.pairs import Pair
from tests.support.field_files import noise

SIDE = 32
VISIBLE = np.tile(np.arange(SIDE) >= 8, (SIDE, 1))
PALETTE = {number: (number, 255 - number, number // 2, 255) for number in range(256)}


def write(path, bands, alpha=None, scale=None, mask=None, palette=None, overviews=False, **options):
    path.parent.mkdir(exist_ok=True)
    place = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
    with rasterio.open(path, "w", "GTiff", *bands.shape[::-1], dtype=bands.dtype, **place, **options) as file:
        if alpha is not None:
            kinds = [ColorInterp.gray] + [ColorInterp.undefined] * (len(bands) - 1)
            kinds[alpha] = ColorInterp.alpha
            file.colorinterp = kinds
        if palette:
            file.write_colormap(1, palette)
        file.write(bands)
        if scale:
            file.scales, file.offsets = [scale[0]] * len(bands), [scale[1]] * len(bands)
        if overviews:
            file.build_overviews([2])
        if mask is not None:
            file.write_mask(mask)
    return path


def tiles(path, **settings):
    return SceneSource(path.parent, [path.name], SourceConfig(tiles=TilesConfig(size=SIDE, **settings)))


def both_ways(path, channels):
    """[C, H, W] of a file that is one tile large."""
    whole = decode(path.read_bytes(), Decoding(channels))
    assert np.array_equal(decode(tiles(path).fetch(0), Decoding(channels)), whole)
    return whole.transpose(2, 0, 1)


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_tags_gives_the_stated_values_and_means_in_the_gaps(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(["uint8", "uint16", "int16", "float32"]))
    count = int(rng.choice([1, 2, 5]))
    bands = noise((count, SIDE, SIDE), dtype, seed)
    scale = (0.002, -0.1) if rng.random() < 0.5 else None
    wanted = bands * scale[0] + scale[1] if scale else bands.astype(float)
    options = {"interleave": rng.choice(["pixel", "band"]), "overviews": rng.random() < 0.3, "scale": scale}
    is_known = np.ones((SIDE, SIDE), bool)
    if rng.random() < 0.5:
        options["nodata"] = -9999 if dtype.kind != "u" else 0
        bands[:, :3], is_known[:3] = options["nodata"], False
    if dtype.kind == "f" and rng.random() < 0.5:
        bands[:, 3:5], is_known[3:5] = np.nan, False
    if rng.random() < 0.5:
        options["mask"] = VISIBLE
        is_known &= VISIBLE
    if rng.random() < 0.5:
        options["alpha"] = int(rng.integers(count + 1))
        bands = np.insert(bands, options["alpha"], 100, axis=0)
        bands[options["alpha"], :, -2:] = 0
        is_known[:, -2:] = False
    found = both_ways(write(tmp_path / "a.tif", bands, **options), count).astype(float)
    if not scale and dtype.name in ("uint16", "int16"):
        found = (found * np.iinfo(dtype).max).round()
    means = wanted[:, is_known].mean(1, keepdims=True)
    assert np.allclose(found[:, is_known], wanted[:, is_known], atol=1e-5)
    assert np.allclose(found[:, ~is_known], means, atol=1e-3 if scale or dtype.kind == "f" else 1)


def test_a_fourth_band_hides_pixels_unless_it_is_asked_for(tmp_path):
    bands = noise((4, SIDE, SIDE))
    bands[3, ~VISIBLE] = 0
    path = write(tmp_path / "a.tif", bands)
    assert (both_ways(path, 4) == bands).all()
    colours = both_ways(path, 3)
    assert (colours[:, VISIBLE] == bands[:3, VISIBLE]).all() and np.ptp(colours[:, ~VISIBLE], axis=1).max() == 0


def test_palettes_few_bits_and_other_colour_spaces(tmp_path):
    numbers = noise((1, SIDE, SIDE))
    path = write(tmp_path / "a.tif", numbers, palette=PALETTE)
    assert (both_ways(path, 3) == np.concatenate([numbers, 255 - numbers, numbers // 2])).all()
    assert tiles(path).corrections == ["their palette was ignored"]
    assert (both_ways(write(path, numbers % 16, nbits=4), 1) == numbers % 16 * 17).all()
    assert (both_ways(write(path, numbers % 2, nbits=1), 1) == numbers % 2 * 255).all()
    assert (both_ways(write(path, numbers, photometric="miniswhite"), 1) == 255 - numbers).all()
    write(path, noise((4, SIDE, SIDE)), photometric="cmyk")
    whole, tile = (decode(data, Decoding()).astype(int) for data in (path.read_bytes(), tiles(path).fetch(0)))
    assert np.abs(whole - tile).max() <= 1


@pytest.mark.parametrize("gap", ["nan", "nan beside a tag", "tagged nan", "alpha", "mask"])
def test_empty_tiles_are_left_out_unless_all_are_asked_for(tmp_path, gap):
    bands = noise((5, SIDE, 4 * SIDE), np.float32)
    is_known = np.tile(np.arange(4 * SIDE) >= 2 * SIDE, (SIDE, 1))
    options = {"nodata": {"nan beside a tag": -9999, "tagged nan": np.nan}.get(gap)}
    if gap == "alpha":
        bands[4], options["alpha"] = is_known, 4
    elif gap == "mask":
        options["mask"] = is_known
    else:
        bands[:, ~is_known] = np.nan
    source = tiles(path := write(tmp_path / "a.tif", bands, **options))
    assert list(source.keys()) == ["a.tif#x64_y0", "a.tif#x96_y0"]
    assert bool(source.corrections) == (gap not in ("tagged nan", "mask"))
    if not gap.startswith("nan"):
        channels = 4 if gap == "alpha" else 5
        assert not decode(tiles(path, min_foreground=0).fetch(0), Decoding(channels)).any()


def test_a_whole_image_without_data_is_unreadable(tmp_path):
    path = write(tmp_path / "a.tif", np.zeros((3, SIDE, SIDE), np.uint8), nodata=0)
    with pytest.raises(UnreadableImage, match="only no-data"):
        decode(path.read_bytes(), Decoding())


@pytest.mark.parametrize("size", [None, SIDE // 2])
def test_types_may_differ_only_where_each_file_states_its_scale(tmp_path, size):
    numbers = noise((2, SIDE, SIDE), np.uint16)
    settings = SourceConfig(tiles=TilesConfig(size=size))
    write(tmp_path / "a.tif", numbers, scale=(0.001, 0))
    write(tmp_path / "b.tif", numbers.astype(np.int16) + 1000, scale=(0.001, -1))
    write(tmp_path / "c.tif", numbers.astype(np.float32) / 1000)
    source = open_source(str(tmp_path), "data.path", settings)
    first, *others = (decode(source.fetch(n * len(source) // 3), Decoding(2)) for n in range(3))
    assert np.allclose(others, first, atol=1e-6) and "scale and offset" in source.corrections[0]
    write(tmp_path / "d.tif", numbers)
    with pytest.raises(UserError, match=r"d\.tif holds uint16"):
        open_source(str(tmp_path), "data.path", settings)


@pytest.mark.parametrize("overrides", [[], ["shorter_side=8"], ["data.tiles.size=16"]], ids=str)
def test_a_pack_keeps_the_scale(tmp_path, overrides):
    write(tmp_path / "scenes/a.tif", np.full((2, SIDE, SIDE), 3000, np.uint16), scale=(1e-4, -0.1), mask=VISIBLE)
    assert main(["pack", f"data.path={tmp_path / 'scenes'}", f"out={tmp_path / 'p'}", "workers=1", *overrides]) == 0
    assert np.allclose(decode(open_source(str(tmp_path / "p"), "data.path").fetch(0), Decoding(2)), 0.2)


def test_a_sidecar_counts_for_tiles_and_is_refused_for_whole_images(tmp_path):
    numbers = noise((1, SIDE, SIDE), np.uint16)
    path = write(tmp_path / "a.tif", numbers)
    notes = '<PAMDataset><PAMRasterBand band="1">{}</PAMRasterBand></PAMDataset>'
    (tmp_path / "a.tif.aux.xml").write_text(notes.format("<Description>red</Description>"))
    assert not open_source(str(tmp_path), "data.path").corrections
    (tmp_path / "a.tif.aux.xml").write_text(notes.format("<Scale>2</Scale>"))
    assert (decode(tiles(path).fetch(0), Decoding(1))[..., 0] == 2 * numbers[0]).all()
    with pytest.raises(UserError, match=r"aux\.xml holds the scale"):
        open_source(str(tmp_path), "data.path")


def test_a_targets_gaps_and_palette_invent_no_values(tmp_path):
    numbers = noise((1, SIDE, SIDE))
    numbers[:, ~VISIBLE] = 255
    for options in ({}, {"palette": PALETTE}):
        path = write(tmp_path / "a.tif", numbers, nodata=255, **options)
        assert (Pair(path, path).read_target(10_000) == numbers[0]).all()
    depths = Pair(path, write(path, numbers, nodata=255, scale=(0.5, 0))).read_target(10_000)
    assert np.isnan(depths[~VISIBLE]).all() and (depths[VISIBLE] == numbers[0, VISIBLE] / 2).all()


def test_whole_images_need_no_rasterio(tmp_path):
    write(tmp_path / "a.tif", noise((2, SIDE, SIDE), np.uint16), scale=(0.5, 0), mask=VISIBLE)
    tifffile.imwrite(tmp_path / "b.tif", noise((SIDE, SIDE, 2), np.float32), planarconfig="contig")
    program = """
import sys
sys.modules["rasterio"] = None
from dinotrain.data.decode.images import decode
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.sources.opening import open_source

source = open_source(sys.argv[1], "data.path")
assert decode(source.fetch(0), Decoding(2)).max() < 100 < decode(source.fetch(1), Decoding(2)).max()
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)

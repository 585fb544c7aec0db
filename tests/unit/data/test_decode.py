import io
import sys
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from dinotrain.data.augment.crops import as_tensor, random_region
from dinotrain.data.batches import training_decoding
from dinotrain.data.decode import images as decoder
from dinotrain.data.decode import pillow
from dinotrain.data.decode.pillow import limits_lifted
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.sources.opening import open_source
from dinotrain.errors import UnreadableImage
from tests.support.source_contents import contents
from tests.support.toy import toy_config

RAMP = np.linspace(0, 255, 16 * 24).reshape(16, 24).astype(np.uint8)
CLEAN = torch.from_numpy(RAMP).expand(3, -1, -1)
BANDS = np.random.default_rng(0).integers(0, 65536, (16, 24, 8)).astype(np.uint16)


def decode(path, channels, **limits):
    return as_tensor(decoder.decode(path.read_bytes(), Decoding(channels, **limits)))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *((mode, "PNG") for mode in ("L", "P", "RGBA", "LA")),
        *((mode, "TIFF") for mode in ("L", "P", "RGB", "RGBA", "LA", "CMYK")),
        *((mode, "JPEG") for mode in ("L", "RGB", "CMYK")),
        *(("RGB", "BMP"), ("RGBA", "WEBP"), ("L", "GIF"), ("RGB", "PPM")),
    ],
)
def test_each_form_gives_the_pixels_of_its_clean_twin(tmp_path, mode, kind):
    Image.fromarray(RAMP).convert(mode).save(
        tmp_path / "image.jpg", format=kind, **{"quality": 98} if kind in ("JPEG", "WEBP") else {}
    )
    for channels in (1, 3):
        torch.testing.assert_close(decode(tmp_path / "image.jpg", channels), CLEAN[:channels], atol=2, rtol=0)


WRITERS = {
    "npy": lambda path, bands: np.save(path, bands),
    "npy, bands first": lambda path, bands: np.save(path, bands.transpose(2, 0, 1)),
    "npy, big-endian": lambda path, bands: np.save(path, bands.astype(bands.dtype.newbyteorder(">"))),
    "npy, Fortran order": lambda path, bands: np.save(path, np.asfortranarray(bands)),
    "tiff, interleaved": lambda path, bands: tifffile.imwrite(path, bands, planarconfig="contig", compression="lzw"),
    "tiff, planar": lambda path, bands: tifffile.imwrite(path, bands.transpose(2, 0, 1), planarconfig="separate"),
    "tiff, pages": lambda path, bands: tifffile.imwrite(path, bands.transpose(2, 0, 1), metadata=None, bigtiff=True),
    "tiff, ImageJ": lambda path, bands: tifffile.imwrite(path, bands.transpose(2, 0, 1), imagej=True),
    "tiff, no options": lambda path, bands: tifffile.imwrite(path, bands),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(("dtype", "scale"), [(np.uint16, 65535), (np.float32, 1), (np.uint8, 1)])
def test_many_bands_keep_every_value(tmp_path, writer, dtype, scale):
    WRITERS[writer](tmp_path / "tile.npy", bands := BANDS.astype(dtype))
    assert np.array_equal(np.round(decode(tmp_path / "tile.npy", 8).permute(1, 2, 0).numpy() * scale), bands)
    with pytest.raises(UnreadableImage, match=r"8 channels, and model\.channels=3"):
        decode(tmp_path / "tile.npy", 3)


@pytest.mark.parametrize(("stored", "channels"), [(1, 1), (1, 3), (2, 1), (3, 3), (4, 3), (4, 4)])
@pytest.mark.parametrize("kind", ["png", "tiff"])
def test_16_bit_pictures_are_not_clipped_or_rounded(tmp_path, kind, stored, channels):
    bands = np.ascontiguousarray(BANDS[..., :stored]).squeeze()
    if kind == "png":
        (tmp_path / "deep").write_bytes(imagecodecs.png_encode(bands))
    else:
        tifffile.imwrite(tmp_path / "deep", bands, extrasamples=["unassalpha"] if stored in (2, 4) else None)
    wanted = np.broadcast_to(BANDS[..., : min(stored, channels)], (16, 24, channels))
    assert np.array_equal(np.round(decode(tmp_path / "deep", channels).permute(1, 2, 0).numpy() * 65535), wanted)


def test_missing_floats_take_their_channels_mean_and_a_wrong_range_is_named(tmp_path):
    values = np.array([[1, -9999], [np.nan, 5]], dtype=np.float32)
    tifffile.imwrite(tmp_path / "gaps.tif", values, extratags=[(42113, "s", 0, "-9999")])
    assert decode(tmp_path / "gaps.tif", 1).tolist() == [[[1, 3], [3, 5]]]
    with pytest.raises(UnreadableImage, match="from 1 to 5"):
        decode(tmp_path / "gaps.tif", 1, unit_range=True)


@pytest.mark.parametrize("kind", ["jpg", "png", "tif", "bands.tif", "npy"])
def test_too_many_pixels_are_refused_before_decoding(tmp_path, kind):
    path = tmp_path / f"large.{kind}"
    if kind == "npy":
        np.save(path, np.zeros((2000, 2000), np.uint8))
    elif kind == "bands.tif":
        tifffile.imwrite(path, np.zeros((1000, 1000, 16), np.uint8), planarconfig="contig", compression="zlib")
    else:
        Image.new("RGB", (2000, 2000)).save(path)
    data = path.read_bytes()
    tracemalloc.start()
    with pytest.raises(UnreadableImage, match=r"over data\.max_pixels=3999999"):
        decoder.decode(data, Decoding(max_pixels=3_999_999))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000
    assert decode(path, 16 if kind == "bands.tif" else 3, max_pixels=4_000_000).max() == 0


def test_a_large_jpeg_is_decoded_only_as_large_as_its_smallest_crop_needs(tmp_path):
    Image.fromarray(RAMP).resize((4000, 3000)).save(tmp_path / "large.jpg")
    config, rng = toy_config("dinov3_vitl16", "crops.global_size=224", "crops.local_size=96"), np.random.default_rng(0)
    image = as_tensor(decoder.decode((tmp_path / "large.jpg").read_bytes(), training_decoding(config)))
    assert image.shape == (3, 750, 1000)
    assert min(min(random_region(image, config.crops.local_area, rng).shape[1:]) for _ in range(500)) >= 96
    whole = torch.nn.functional.avg_pool2d(decode(tmp_path / "large.jpg", 3).float(), 4)
    torch.testing.assert_close(image.float(), whole, atol=2, rtol=0)


def noisy_jpeg(size, **options):
    file, pixels = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file, "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize("size", [(1, 1), (9, 17), (375, 500)])
@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"keep_rgb": True}], ids=str
)
def test_a_plain_jpeg_goes_past_pillow_and_has_its_pixels(size, options):
    data = noisy_jpeg(size, **options)
    with Image.open(io.BytesIO(data)) as image:
        assert np.array_equal(pillow._direct_jpeg(image, data), image)
        assert np.array_equal(decoder.decode(data, Decoding()), image)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("progressive", [False, True])
def test_a_damaged_jpeg_is_unreadable_just_where_pillow_fails(progressive):
    whole, refused = noisy_jpeg((20, 20), progressive=progressive), 0
    cut = [whole[:end] + tail for end in range(len(whole)) for tail in (b"", b"\xff\xd9")]
    for data in cut + [whole[:place] + b"\x03" + whole[place + 1 :] for place in range(len(whole))]:
        try:
            wanted = np.array(Image.open(io.BytesIO(data)))
        except OSError:
            refused += 1
            with pytest.raises(UnreadableImage):
                decoder.decode(data, Decoding())
        else:
            assert np.array_equal(decoder.decode(data, Decoding()), wanted)
    assert len(whole) < refused < 3 * len(whole)


def test_jpegs_are_read_without_imagecodecs(monkeypatch, request):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    pillow._has_imagecodecs.cache_clear()
    request.addfinalizer(pillow._has_imagecodecs.cache_clear)
    data = noisy_jpeg((9, 17))
    assert np.array_equal(decoder.decode(data, Decoding()), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_colour_jpeg_is_turned_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = noisy_jpeg((9, 17), exif=exif)
    assert np.array_equal(decoder.decode(data, Decoding()), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_a_jpeg_with_several_pictures_gives_the_first():
    first, second = (Image.open(io.BytesIO(noisy_jpeg(size))) for size in ((24, 17), (9, 8)))
    first.save(file := io.BytesIO(), "MPO", save_all=True, append_images=[second])
    assert np.array_equal(decoder.decode(file.getvalue(), Decoding()), Image.open(file))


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


def test_broken_files_are_unreadable_and_no_array_is_unpickled(photos):
    objects, cut = io.BytesIO(), io.BytesIO()
    np.save(objects, np.array([[print]], dtype=object))
    np.save(cut, BANDS)
    cases = {
        (photos / "red/0.jpg").read_bytes()[:-200]: "truncated",
        b"": "empty",
        b"<html>Not found</html>": "not an image",
        b"II*\0garbage": ".",
        objects.getvalue(): "array of object",
        cut.getvalue()[:-10]: "smaller",
    }
    for data, message in cases.items():
        with pytest.raises(UnreadableImage, match=message):
            decoder.decode(data, Decoding())


def test_rasters_as_gis_and_microscopes_write_them(tmp_path):
    path = tmp_path / "tile.tif"
    for gap, dtype, tag in ((-9999, np.int16, "-9999"), (np.finfo(np.float32).min, np.float32, "-3.40282e+38")):
        tifffile.imwrite(path, np.array([[10, gap, 30]], dtype), extratags=[(42113, "s", 0, tag)])
        assert (decode(path, 1)[0, 0] / decode(path, 1)[0, 0, 0]).tolist() == pytest.approx([1, 2, 3])
    tifffile.imwrite(path, BANDS[..., :4], photometric="rgb", extrasamples=["unspecified"])
    assert decoder.read_stored(path.read_bytes(), Decoding()).channels == 4 and len(decode(path, 3)) == 3
    tifffile.imwrite(path, ~BANDS[..., 0], photometric="miniswhite")
    assert np.array_equal((65535 * decode(path, 1)[0]).round(), BANDS[..., 0])
    for band in range(5):
        tifffile.imwrite(path, BANDS[..., band], append=band > 0)
    assert np.array_equal((65535 * decode(path, 5)).round().permute(1, 2, 0), BANDS[..., :5])
    for shape in ((6, 6, 20), (20, 6, 6), (5, 6, 20)):
        np.save(tmp_path / "cube.npy", np.zeros(shape))
        assert len(decode(tmp_path / "cube.npy", 20)) == 20


COLOURS = BANDS[..., :3].astype(np.uint8)


@pytest.mark.parametrize(
    "compression", ["none", "lzw", "zlib", "packbits", "lzma", "zstd", "png", "jpeg2000", "jpegxl"]
)
@pytest.mark.parametrize("options", [{}, {"bigtiff": True, "byteorder": ">"}, {"tile": (16, 16)}], ids=str)
def test_an_8_bit_tiff_in_any_compression_has_tifffiles_pixels(tmp_path, compression, options):
    for pixels in (COLOURS, COLOURS[..., 0]):
        tifffile.imwrite(path := tmp_path / "image.tif", pixels, compression=compression, **options)
        found = decoder.read_stored(path.read_bytes(), Decoding()).values
        assert np.array_equal(found.squeeze(), tifffile.imread(path))


@pytest.mark.parametrize("description", ['{"shape": [3, 99, 99]}', "ImageJ=1.5\nimages=9\nslices=9", "<?xml <OME"])
def test_a_tiffs_stale_or_broken_description_loses_nothing(tmp_path, description):
    Image.fromarray(COLOURS).save(tmp_path / "image.tif", description=description, tiffinfo={42113: "none"})
    assert np.array_equal(decode(tmp_path / "image.tif", 3).permute(1, 2, 0), COLOURS)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *((f"a.{suffix}", "RGB", {}) for suffix in ("avif", "jp2", "j2k", "qoi", "tga", "pcx", "sgi", "dds")),
        ("a.tif", "1", {"compression": "group4"}),
        ("a.tif", "YCbCr", {"compression": "jpeg"}),
        ("a.pbm", "1", {}),
        ("a.png", "RGB", {"icc_profile": bytes(3 << 20)}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_pillow_reads_is_found_and_has_its_pixels(tmp_path, name, mode, options):
    Image.fromarray(COLOURS).convert(mode).save(tmp_path / name, **options)
    ((_, _, found),) = contents(open_source(str(tmp_path), "data.path"))
    with limits_lifted():
        assert np.array_equal(found, Image.open(tmp_path / name).convert("RGB"))


def test_16_bit_colour_ppm_and_jpeg_2000_keep_every_value(tmp_path):
    deep = np.ascontiguousarray(BANDS[..., :3])
    files = b"P6\n# a note\n24 16\n65535\n" + deep.astype(">u2").tobytes(), imagecodecs.jpeg2k_encode(deep, level=0)
    for data in files:
        assert np.array_equal((65535 * decoder.decode(data, Decoding())).round(), deep)


def test_tiffs_that_are_truncated_premultiplied_or_scanned(tmp_path):
    path, rgba = tmp_path / "image.tif", BANDS[..., :4].astype(np.uint8) // 8 * 8
    for options in ({"imagej": True}, {"photometric": "minisblack"}):
        tifffile.imwrite(path, COLOURS.transpose(2, 0, 1), truncate=True, **options)
        assert np.array_equal(decode(path, 3).permute(1, 2, 0), COLOURS)
    for write in (
        lambda: tifffile.imwrite(path, rgba, extrasamples=["unassalpha"], extratags=[(42113, "s", 0, "0")]),
        lambda: tifffile.imwrite(path, rgba, extrasamples=["assocalpha"]),
        lambda: (page := Image.fromarray(RAMP).convert("1")).save(path, save_all=True, append_images=[page]),
    ):
        write()
        assert np.array_equal(decode(path, 3).permute(1, 2, 0), Image.open(path).convert("RGB"))

"""Each block of a file is decoded about once, memory and the cache stay bounded, and the fast ways change no byte."""

import gc
import io
import itertools
import os
import re
import resource
import shutil
import stat
import threading

import h5py
import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rasterio
import tifffile
import zarr
from nibabel.arrayproxy import ArrayProxy

from dinotrain import UnreadableImage
from dinotrain.config.fields import from_dict
from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.decode.images import read_stored
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.decode.plain_tiff import encode_tiff
from dinotrain.data.formats import memory_cache as blocks
from dinotrain.data.formats.disk_cache import CacheBlock, DiskCache
from dinotrain.data.formats.scans import nifti as volumes
from dinotrain.data.formats.scenes.source import SceneSource
from dinotrain.data.read_ahead import ReadAhead
from dinotrain.data.sources import dataset
from dinotrain.data.sources.keys import Names
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.sample import SampleSource
from dinotrain.utils.cache import CacheRoom, cache_folder
from tests.support import field_files as files
from tests.support.field_files import noise


def opened(path, **settings):
    return open_source(str(path), "data.path", from_dict(SourceConfig, settings))


def read_whole(path, **settings):
    source = opened(path, **settings)
    for index in range(len(source)):
        source.fetch(index)
    return source


def values(source, index):
    return read_stored(source.fetch(index), Decoding()).values


def shuffled(count):
    return np.random.default_rng(0).permutation(count).tolist()


def kept_bytes(cache):
    return sum(path.stat().st_size for path in cache.glob("*/*/*-*-*-*"))


def disk_cache(folder, blocks, limit_gib=1):
    kept = DiskCache("rows", folder, limit_gib)
    kept.add_file("a", [], "", blocks)
    kept.tidy()
    return kept


def results_of(monkeypatch, owner, name):
    """The list that gets what each call of that method returns."""
    results = []
    method = getattr(owner, name)

    def recording(*arguments, **options):
        results.append(method(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(owner, name, recording)
    return results


@pytest.fixture
def no_memory(monkeypatch):
    """As with data that is far larger than the memory for blocks."""
    monkeypatch.setattr(blocks, "MEMORY_BYTES", 0)


@pytest.fixture
def decoded_rows(monkeypatch):
    counts = []
    iter_batches = pq.ParquetFile.iter_batches

    def counting(*arguments, **options):
        for batch in iter_batches(*arguments, **options):
            counts.append(len(batch))
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counting)
    return counts


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i2", "f4"])
@pytest.mark.parametrize("channels", [1, 3, 4, 7])
def test_an_array_becomes_the_file_that_its_library_writes(monkeypatch, dtype, channels):
    kind = "rgb" if channels == 3 else "minisblack"
    layout = {"planarconfig": "contig"} if channels > 1 else {}
    read = []
    for seed in range(2):
        pixels = noise((channels, 6, 5), dtype, seed).transpose(1, 2, 0)
        tifffile.imwrite(tiff := io.BytesIO(), pixels.squeeze(), photometric=kind, metadata=None, **layout)
        np.save(npy := io.BytesIO(), np.ascontiguousarray(pixels))
        assert encode_tiff(pixels) == tiff.getvalue() and dataset.as_file(pixels, "a test") == npy.getvalue()
        read.append(read_stored(tiff.getvalue(), Decoding()))
        assert (read[-1].values == pixels).all() and read[-1].values.dtype.isnative
        monkeypatch.setattr(tifffile, "TiffFile", None)  # the second file of a shape is not parsed
    assert read[0][1:] == read[1][1:] == (".tif", False, 1, channels == 3, None)
    with pytest.raises(UnreadableImage, match="max_pixels"):
        read_stored(tiff.getvalue(), Decoding(max_pixels=29))


def test_a_tiff_of_the_same_length_with_another_header_is_parsed():
    pixels = noise((6, 5, 1))
    read_stored(encode_tiff(pixels), Decoding())
    tifffile.imwrite(inverted := io.BytesIO(), pixels[..., 0], photometric="miniswhite", metadata=None)
    assert len(inverted.getvalue()) == len(encode_tiff(pixels))
    assert (read_stored(inverted.getvalue(), Decoding()).values == 255 - pixels).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dictionary_pagesize_limit": 100},  # later pages do without the dictionary
        {"use_dictionary": False, "compression": "zstd", "write_page_checksum": True},
        {"data_page_version": "2.0"},
    ],
)
def test_parquet_beyond_the_cache_decodes_only_a_rows_page(tmp_path, no_memory, decoded_rows, options):
    wanted = [b"image %d" % number for number in range(200)]
    table = pa.table({"image": [{"bytes": data, "path": None} for data in wanted]})
    pq.write_table(table, path := tmp_path / "a.parquet", data_page_size=1, write_batch_size=20, **options)
    source = opened(path, cache_gib=0)
    for order, most_rows in ((range(200), 2 * 200), (shuffled(200), 20 * 200)):
        decoded_rows.clear()
        assert [source.fetch(index) for index in order] == [wanted[index] for index in order]
        assert 0 < sum(decoded_rows) <= most_rows * 1.1


@pytest.mark.parametrize("cache_gib", [0, 1])
def test_parquet_cells_with_a_path_or_nothing_need_no_scan_of_their_group(tmp_path, decoded_rows, cache_gib):
    (tmp_path / "a.png").write_bytes(b"from the path")
    cells = [{"bytes": b"own", "path": "a.png"}, {"bytes": None, "path": "a.png"}, None] * 100
    pq.write_table(pa.table({"image": cells}), path := tmp_path / "a.parquet")
    source = opened(path, cache_gib=cache_gib)
    assert [source.fetch(index) for index in range(300) if index % 3 < 2] == [b"own", b"from the path"] * 100
    with pytest.raises(UnreadableImage, match="its cell is empty"):
        source.fetch(299)
    assert sum(decoded_rows) < 4 * 300


def test_a_damaged_parquet_page_leaves_the_pages_before_it_readable(tmp_path):
    table = pa.table({"image": [b"image %03d" % number for number in range(60)]})
    plain = {"use_dictionary": False, "compression": "none", "write_statistics": False}
    pq.write_table(table, path := tmp_path / "a.parquet", data_page_size=1, write_batch_size=20, **plain)
    before, last, after = path.read_bytes().partition(b"image 039")
    path.write_bytes(before + last + b"\xff" * 8 + after[8:])
    source = opened(path, cache_gib=0)
    assert source.fetch(39) == last
    with pytest.raises((UnreadableImage, OSError)):
        source.fetch(40)


def test_the_cache_is_private_and_stays_within_its_limit_when_a_file_is_written_again(tmp_path, cache):
    path = tmp_path / "a.parquet"
    other = files.write_parquet(tmp_path / "b.parquet", noise((5, 9, 7, 3)))
    read_whole(other)
    (of_other,) = cache.glob("rows/*/*-0")
    for count in (12, 13, 14):
        read_whole(files.write_parquet(path, noise((count, 9, 7, 3))))
        assert len(list(cache.glob("rows/*/*-[0-9]"))) == 1 + 3
    assert "data.cache_gib=" in opened(path, cache_gib=0).notices[0]
    assert len(list(cache.glob("rows/*/*-[0-9]"))) == 1 + 3  # a job with a larger limit may be using them
    assert stat.S_IMODE(of_other.parent.stat().st_mode) == 0o700


def test_a_former_cache_becomes_private_and_loses_only_what_dinotrain_wrote(tmp_path):
    folder = cache_folder("rows", str(tmp_path))
    folder.mkdir(parents=True)
    folder.chmod(0o755)
    block = "0123456789abcdef01234567-3"
    killed = "-".join(["0123456789abcdef"] * 3) + "-0.ab12.partial"
    useless = {block, f"{block}.lock", f".{block}.partial", killed}
    for name in (*useless, "my-own-notes"):
        (folder / name).write_text("old")
    opened(files.write_parquet(tmp_path / "a.parquet", noise((5, 9, 7, 3))))
    assert {path.name for path in folder.iterdir()} & {*useless, "my-own-notes"} == {"my-own-notes"}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_two_writers_of_a_block_publish_no_half_when_the_cache_is_deleted(tmp_path, cache):
    first, second = (disk_cache(tmp_path, [CacheBlock(2, 6)]) for _ in range(2))
    seen = []

    def interrupted():
        yield b"one"
        seen.extend(cache.glob("rows/*/*.partial"))
        shutil.rmtree(cache / "rows")
        assert second.item(0, 0, 0, undisturbed) == b"one"
        yield b"two"

    def undisturbed():
        seen.extend(cache.glob("rows/*/*.partial"))
        yield b"one"
        seen.extend(cache.glob("rows/*/*.partial"))
        yield b"two"

    assert first.item(0, 0, 1, interrupted) == b"two"
    assert len(set(seen)) == 2 and not list(cache.glob("rows/*/*.partial"))


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: bytes(24) + data[24:]])
def test_a_short_or_unfinished_block_is_written_again(tmp_path, cache, damage):
    kept = disk_cache(tmp_path, [CacheBlock(2, 6)], limit_gib=30 / 2**30)
    kept.item(0, 0, 0, lambda: [b"one", b"two"])
    (path,) = cache.glob("rows/*/*-0")
    path.write_bytes(damage(path.read_bytes()))
    assert kept.item(0, 0, 1, lambda: [b"one", b"two"]) == b"two"


def test_all_ways_of_reading_a_folder_share_one_limit(tmp_path, cache):
    (tmp_path / "data").mkdir()
    (tmp_path / "link").symlink_to("data")
    files.write_nifti(tmp_path / "data/a.nii.gz", noise((20, 20, 20), np.int16))
    for spelling in ("data", "link", "data/../data"):
        assert not read_whole(tmp_path / spelling, cache_gib=20_000 / 2**30).notices
    assert 16_000 < (once := kept_bytes(cache)) < 20_000
    coronal = {"scans": {"plane": "coronal"}}
    (notice,) = read_whole(tmp_path / "data", cache_gib=20_000 / 2**30, **coronal).notices
    assert kept_bytes(cache) == once and str(cache) in notice
    enough = float(re.search(r"gib=([\d.]+)", notice)[1])
    assert not read_whole(tmp_path / "data", cache_gib=enough, **coronal).notices
    assert kept_bytes(cache) == 2 * once


def test_parquet_that_stores_equal_images_once_stays_within_the_limit(tmp_path, cache):
    pq.write_table(pa.table({"image": [bytes(1000)] * 200}), path := tmp_path / "a.parquet", row_group_size=20)
    source = opened(path, cache_gib=50_000 / 2**30)
    assert all(source.fetch(index) == bytes(1000) for index in shuffled(200))
    assert 40_000 < kept_bytes(cache) <= 50_000


def test_blocks_that_are_being_written_count_towards_the_limit(tmp_path, cache):
    first, second = (DiskCache("rows", tmp_path, 1500 / 2**30) for _ in range(2))
    first.add_file("a", [], "", [CacheBlock(1, 1000)])
    second.add_file("b", [], "", [CacheBlock(1, 1000)])

    def while_another_writes():
        assert second.item(0, 0, 0, lambda: [bytes(1000)]) is None
        yield bytes(900)

    assert first.item(0, 0, 0, while_another_writes) == bytes(900)
    assert kept_bytes(cache) == 916
    third = disk_cache(tmp_path, [CacheBlock(1, 3), CacheBlock(1, 568)], limit_gib=1500 / 2**30)
    assert third.item(0, 1, 0, lambda: [bytes(568)]) == bytes(568)  # in the room that the first gave back


def test_keeping_a_block_does_not_list_the_folder(tmp_path, monkeypatch):
    kept = disk_cache(tmp_path, [CacheBlock(1, 3)] * 10)
    listings = results_of(monkeypatch, CacheRoom, "_sizes")
    assert all(kept.item(0, block, 0, lambda: [b"one"]) == b"one" for block in range(10))
    assert len(listings) == 1


@pytest.mark.parametrize(("gib", "stated"), [(10.4, "11"), (123, "130"), (0.0301, "0.031")])
def test_the_needed_cache_is_rounded_up(tmp_path, gib, stated):
    (notice,) = disk_cache(tmp_path, [CacheBlock(1, int(gib * 2**30))], limit_gib=0).notices()
    assert f"data.cache_gib={stated}," in notice


def test_files_of_one_size_and_mtime_that_swap_names_are_read_anew(tmp_path):
    paths = [files.write_nifti(tmp_path / f"{seed}.nii", noise((8, 8, 8), np.int16, seed)) for seed in range(2)]
    for path in paths:
        os.utime(path, (1e9, 1e9))
    of_second = opened(tmp_path, scans={"plane": "sagittal"}).fetch(8)
    paths[0].rename(tmp_path / "spare")
    paths[1].rename(paths[0])
    (tmp_path / "spare").rename(paths[1])
    assert opened(tmp_path, scans={"plane": "sagittal"}).fetch(0) == of_second


def test_a_disk_that_fills_up_only_slows_reading(tmp_path, cache):
    images = noise((12, 9, 7, 3))
    path = files.write_parquet(tmp_path / "a.parquet", images)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        source = opened(path)
        read = [values(source, index) for index in range(12)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert np.array_equal(read, images) and not kept_bytes(cache)


def test_a_cache_that_cannot_be_written_only_slows_reading(tmp_path, cache):
    (cache / "rows").write_text("not a folder")
    images = noise((12, 9, 7, 3))
    source = opened(files.write_parquet(tmp_path / "a.parquet", images))
    assert all((values(source, index) == images[index]).all() for index in shuffled(12))


def test_memory_keeps_the_last_blocks_within_its_limit(monkeypatch):
    monkeypatch.setattr(blocks, "MEMORY_BYTES", 3_500_000)
    owner = object()
    decoded = []

    def read(number):
        blocks.in_memory((owner, number), lambda: decoded.append(number) or np.empty(1_000_000, np.uint8))

    for number in (0, 1, 2, 0, 3, 0, 2, 1):
        read(number)
    assert decoded == [0, 1, 2, 3, 1]


@pytest.mark.parametrize("cache_gib", [0, 1])
@pytest.mark.parametrize(("plane", "axis"), [("axial", 2), ("coronal", 1), ("sagittal", 0)])
def test_a_compressed_volume_is_read_once_for_each_slab(tmp_path, monkeypatch, no_memory, plane, axis, cache_gib):
    image = nibabel.Nifti1Image(noise((12, 12, 12, 2), np.int16), np.eye(4))
    image.header.set_slope_inter(0.5, 3)
    nibabel.save(image, path := tmp_path / "a.nii.gz")
    wanted = nibabel.load(path).get_fdata() / 200
    monkeypatch.setattr(volumes, "MEMORY_BYTES", 7 * 12 * 12 * 2)  # two slabs for each time
    monkeypatch.setattr(volumes, "_READ_BYTES", 5 * 12 * 12 * 2)
    source = opened(path, cache_gib=cache_gib, scans={"plane": plane, "window": [100, 200]})
    reads = results_of(monkeypatch, ArrayProxy, "__getitem__")
    for index in shuffled(24) if cache_gib else range(24):
        assert np.allclose(values(source, index)[..., 0], np.rot90(wanted[..., index // 12].take(index % 12, axis)))
    assert sum(part.size for part in reads) <= 2 * wanted.size


def test_volumes_beyond_the_cache_keep_their_streams_open(tmp_path, monkeypatch, no_memory):
    for number in range(12):
        files.write_nifti(tmp_path / f"{number}.nii.gz", noise((4, 4, 4, 3), np.int16))
    source = opened(tmp_path, cache_gib=0)
    streams = results_of(monkeypatch, volumes._Volume, "voxels")
    for index in shuffled(len(source)):
        source.fetch(index)
    assert len(streams) == 12


def test_the_slices_before_a_cut_in_a_volume_are_read(tmp_path):
    path = files.write_nifti(tmp_path / "a.nii", noise((30, 30, 30), np.int16))
    whole = opened(path, scans={"plane": "axial"}).fetch(0)
    path.write_bytes(path.read_bytes()[:30_000])
    assert opened(path, scans={"plane": "axial"}).fetch(0) == whole
    with pytest.raises(UnreadableImage):
        opened(path, scans={"plane": "sagittal"}).fetch(0)


def test_chunks_of_many_images_are_not_decoded_for_each(tmp_path, monkeypatch, no_memory):
    images = noise((50, 8, 6, 3))
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=images, chunks=(20, 4, 3, 1), compression="gzip")
    source = opened(path)
    reads = results_of(monkeypatch, h5py.Dataset, "__getitem__")
    assert all((values(source, index) == images[index]).all() for index in range(50))
    assert 0 < len(reads) <= 2 * 3
    assert all((values(source, index) == images[index]).all() for index in shuffled(50))


@pytest.mark.parametrize(
    ("axes", "shape", "chunks", "dtype"),
    [
        ("NHWC", (50, 80, 60, 3), (20, 40, 30, 1), "u1"),
        ("NHW", (50, 90, 80), (20, 45, 80), ">u2"),
        ("NCNHW", (5, 2, 10, 80, 60), (2, 1, 4, 80, 60), "f4"),
    ],
)
def test_shuffled_chunks_of_many_images_are_decoded_once(tmp_path, monkeypatch, no_memory, axes, shape, chunks, dtype):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=noise(shape, dtype), chunks=chunks, compression="lzf")
    without = opened(path, cache_gib=0, arrays={"axes": axes})
    assert "slow to read at random without data.cache_gib=" in without.notices[0]
    wanted = [without.fetch(index) for index in range(50)]
    reads = results_of(monkeypatch, h5py.Dataset, "__getitem__")
    source = opened(path, arrays={"axes": axes})
    assert all(source.fetch(index) == wanted[index] for index in shuffled(50))
    assert sum(part.size for part in reads) == np.prod(shape) and not source.notices


def test_zarr_is_kept_until_one_of_its_chunks_changes(tmp_path, monkeypatch, no_memory):
    images = noise((40, 80, 60, 3))
    array = zarr.create_array(path := tmp_path / "a.zarr", data=images, chunks=(20, 40, 60, 3))
    reads = results_of(monkeypatch, zarr.Array, "__getitem__")
    source = opened(path)
    assert all((values(source, index) == images[index]).all() for index in shuffled(40))
    assert len(reads) == 2
    array[25] = images[0]
    assert (values(opened(path), 25) == images[0]).all()


def test_a_tiled_scene_needs_no_cache(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", noise((128, 256), np.uint16), tile=(128, 128))
    source = opened(path, cache_gib=0, tiles={"size": 32})
    assert len(source) == 32 and not source.notices


def test_a_striped_scene_is_decoded_once_and_again_when_its_mask_changes(tmp_path, monkeypatch):
    bands = noise((3, 64, 320))
    path = files.write_scene(tmp_path / "a.tif", bands)
    reads = results_of(monkeypatch, SceneSource, "_tile")
    source = opened(path, tiles={"size": 32})
    tiles = bands.reshape(3, 2, 32, 10, 32).transpose(1, 3, 2, 4, 0).reshape(20, 32, 32, 3)
    assert all((values(source, index) == tiles[index]).all() for index in shuffled(20) * 2)
    assert len(reads) == 20
    with rasterio.open(path) as scene:
        profile = scene.profile | {"count": 1}
    with rasterio.open(tmp_path / "a.tif.msk", "w", **profile) as mask:
        mask.write(np.tile(np.arange(320) > 0, (1, 64, 1)).astype(np.uint8) * 255)
        mask.update_tags(**{f"INTERNAL_MASK_FLAGS_{band}": 2 for band in (1, 2, 3)})
    masked = values(opened(path, tiles={"size": 32}), 0)
    assert (masked[:, 0] == tiles[0, :, 1:].mean((0, 1)).astype(np.uint8)).all()


def test_a_serial_source_is_read_ahead_in_order_and_one_bad_image_spoils_no_other():
    class Recording(SampleSource):
        def fetch(self, index):
            fetched.append((index, threading.current_thread()))
            if index == 3:
                raise UnreadableImage("damaged")
            return super().fetch(index)

    fetched = []
    reader = ReadAhead(Recording("test"))
    batches = [list(range(start, start + 21)) for start in (0, 21, 42)]
    images = []
    for batch, upcoming in itertools.pairwise([*batches, []]):
        images += reader.images(batch, Decoding(), upcoming)
    assert [index for index, _ in fetched] == list(range(63))
    (thread,) = {thread for _, thread in fetched}
    assert thread is not threading.current_thread()
    assert [index for index, image in enumerate(images) if isinstance(image, UnreadableImage)] == [3]
    del reader
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


def test_many_names_come_out_as_they_went_in():
    names = ["", *(f"é/{number:040d}\udcff.jpg" for number in range(50_000)), ""]
    assert list(Names(names)) == names


def test_a_scenes_foreground_follows_the_mask_beside_it_and_is_private(tmp_path, cache):
    bands = noise((3, 32, 128)) + 1
    path = files.write_scene(tmp_path / "a.tif", bands)
    tiles = bands.reshape(3, 32, 4, 32).transpose(2, 1, 3, 0)
    with rasterio.open(path) as scene:
        profile = scene.profile | {"count": 1}
    for hidden in (0, 3):
        with rasterio.open(tmp_path / "a.tif.msk", "w", **profile) as mask:
            mask.write(np.tile(np.arange(128) // 32 != hidden, (1, 32, 1)).astype(np.uint8) * 255)
            mask.update_tags(**{f"INTERNAL_MASK_FLAGS_{band}": 2 for band in (1, 2, 3)})
        source = opened(path, tiles={"size": 32})
        assert np.array_equal([values(source, index) for index in range(len(source))], np.delete(tiles, hidden, 0))
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in cache.glob("tiles/*")} == {0o700}


def test_a_reading_that_needs_no_blocks_leaves_those_of_another(tmp_path, cache):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=noise((2, 8, 256, 256)), chunks=(1, 8, 256, 256), compression="lzf")
    opened(path, arrays={"axes": "NNHW"}).fetch(0)
    before = kept_bytes(cache)
    opened(path, arrays={"axes": "NCHW"})
    assert kept_bytes(cache) == before > 0

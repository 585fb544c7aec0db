"""Slides in DICOM and OME-TIFF are tiled like any other, and a scale that cannot be true is refused."""

import numpy as np
import pydicom
import pytest
import tifffile

from dinotrain import UserError
from tests.support.field_files import noise, write_dicom
from tests.support.scan_reading import groups, image, keys, opened

TISSUE = noise((128, 192, 3))


def write_ome(path, pixels, axes, about=None, label_first=False, **options):
    """With a second level whose pixels tell it from the first."""
    about = {"axes": axes, "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25} | (about or {})
    options = {"photometric": "rgb" if "S" in axes else "minisblack", "tile": (48, 48)} | options
    halved = tuple(slice(None, None, 2 if axis in "YX" else 1) for axis in axes)
    with tifffile.TiffWriter(path, ome=True) as file:
        if label_first:
            file.write(noise((256, 256, 3), seed=1), tile=(64, 64), metadata={"Name": "label image"})
        file.write(pixels, subifds=1, metadata=about, **options)
        file.write(pixels[halved], subfiletype=1, **options)
    return path


def write_aperio(path, stated):
    tifffile.imwrite(path, TISSUE, tile=(64, 64), description=f"Aperio Image Library\n{stated}", metadata=None)
    return path


def write_dicom_slide(folder, name, patient):
    for part, kind, step in (("a", "LABEL", 2), ("b", "VOLUME", 2), ("c", "VOLUME", 1), ("d", "OVERVIEW", 2)):
        pixels = TISSUE[::step, :128:step]
        count = len(pixels) // 64
        measures = pydicom.Dataset()
        shared = pydicom.Dataset()
        measures.PixelSpacing = [0.00025 * step] * 2
        shared.PixelMeasuresSequence = [measures]
        write_dicom(
            folder / f"{name}{part}.dcm",
            pixels.reshape(count, 64, count, 64, 3).swapaxes(1, 2).reshape(-1, 64, 64, 3),
            "RGB",
            SOPClassUID=pydicom.uid.VLWholeSlideMicroscopyImageStorage,
            SeriesInstanceUID=f"1.{name}",
            PatientID=patient,
            ImageType=["ORIGINAL", "PRIMARY", kind, "NONE"],
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixColumns=len(pixels),
            TotalPixelMatrixRows=len(pixels),
            SharedFunctionalGroupsSequence=[shared],
        )


def test_dicom_slides_are_tiled_once_each_and_grouped_by_patient(tmp_path):
    for name, patient in enumerate("ppq", 1):
        write_dicom_slide(tmp_path, name, patient)
    source = opened(tmp_path, size=64, microns=0.5)
    assert keys(source) == ["1c.dcm#x0_y0", "2c.dcm#x0_y0", "3c.dcm#x0_y0"]
    assert (image(source) == TISSUE[::2, :128:2]).all()
    assert groups(source) == [0, 0, 1] and source.corrections
    with pytest.raises(UserError, match="its label"):
        opened(tmp_path / "1a.dcm")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "jpeg2000", "compressionargs": {"reversible": True}},
        {"tile": None},
        {"tile": None, "compression": "zlib", "rowsperstrip": 20},
        {"label_first": True},
        {"about": {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}},
    ],
)
def test_an_ome_tiff_is_tiled_at_the_scale_in_its_xml(tmp_path, options):
    path = write_ome(tmp_path / "a.ome.tif", TISSUE, "YXS", **options)
    assert (image(opened(path, size=64), 5) == TISSUE[64:, 128:]).all()
    source = opened(path, size=32, microns=0.5)
    assert keys(source)[4] == "a.ome.tif#x64_y64" and (image(source, 4) == TISSUE[64::2, 64:128:2]).all()


@pytest.mark.parametrize(
    ("axes", "options"), [("CYX", {}), ("CYX", {"tile": None}), ("SYX", {"planarconfig": "separate"})]
)
def test_channels_stored_apart_come_together_without_the_glass(tmp_path, axes, options):
    pixels = TISSUE.copy()
    pixels[:, :64] = 240
    source = opened(write_ome(tmp_path / "a.ome.tif", pixels.transpose(2, 0, 1), axes, **options), size=64)
    assert len(source) == 4 and (image(source, 3) == TISSUE[64:, 128:]).all()


def test_jpeg_tiles_are_decoded_after_the_file_was_closed(tmp_path):
    path = write_ome(tmp_path / "a.ome.tif", TISSUE, "YXS", compression="jpeg")
    assert (image(opened(path, size=64, microns=0.25), 5) == tifffile.imread(path)[64:, 128:]).all()


def test_faint_fluorescence_is_foreground_and_keeps_its_values(tmp_path):
    channels = noise((5, 128, 192), np.uint16) // 20
    channels[:, :, :64] = 0
    path = write_ome(tmp_path / "a.ome.tif", channels, "CYX", compression="zlib")
    source = opened(path, size=64)
    assert len(source) == 4 and (image(source) == channels[:, :64, 64:128].transpose(1, 2, 0)).all()
    between = image(opened(path, size=48, microns=1 / 3))
    assert between.shape == (48, 48, 5) and abs(between.mean() - channels[:, :64, 64:128].mean()) < 0.1


def test_further_depths_and_regions_are_not_dropped_in_silence(tmp_path):
    with pytest.raises(UserError, match="several depths"):
        opened(write_ome(tmp_path / "a.ome.tif", np.stack([TISSUE] * 2), "ZYXS"), size=32)
    with tifffile.TiffWriter(tmp_path / "b.ome.tif") as file:
        for region in (TISSUE, TISSUE[:96]):
            file.write(region, tile=(64, 64), metadata={"PhysicalSizeX": 0.25})
    with pytest.raises(UserError, match="several scanned regions"):
        opened(tmp_path / "b.ome.tif", size=32)


@pytest.mark.parametrize(
    ("stated", "asked", "message"),
    [
        ("|AppMag = 40", {"microns": 0.5}, "data.tiles.magnification=20 "),
        ("|AppMag = 20|MPP = 0.24", {"magnification": 10}, "data.tiles.trust_microns=true"),
        ("|AppMag = 20|MPP = 0.24", {"microns": 0.5}, "data.tiles.trust_microns=true"),
        ("|AppMag = 40|MPP = 1", {"microns": 1}, "both 40× and 1 µm"),
        ("|MPP = 0.00025", {"microns": 0.5}, "no slide's scale"),
        ("|MPP = 5", {"microns": 0.5}, "enlarged 10 times"),
        ("|MPP = 10.5833", {"microns": 8}, "2400 dpi"),
    ],
)
def test_a_scale_in_doubt_is_refused(tmp_path, stated, asked, message):
    with pytest.raises(UserError, match=message):
        opened(write_aperio(tmp_path / "a.svs", stated), size=32, **asked)


@pytest.mark.parametrize(
    ("stated", "asked"),
    [
        ("|AppMag = 40", {"magnification": 20}),
        ("|AppMag = 20|MPP = 0.25", {"microns": 0.5, "trust_microns": True}),
        ("|AppMag = 20|MPP = 0.25", {"magnification": 20, "trust_microns": True}),
        ("|AppMag = 40|MPP = 0.16", {"microns": 0.32}),
        ("|AppMag = 40|MPP = 0.22", {"magnification": 20}),
        ("|MPP = 16", {"microns": 32}),
    ],
)
def test_a_scale_beyond_doubt_is_used(tmp_path, stated, asked):
    source = opened(write_aperio(tmp_path / "a.svs", stated), size=32, **asked)
    assert len(source) == 6 and not source.corrections

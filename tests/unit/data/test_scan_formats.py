"""DICOM and NIfTI files mean what their formats say, and only their scans become images."""

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid

from dinotrain import UnreadableImage, UserError
from tests.support.field_files import noise, write_dicom, write_nifti
from tests.support.scan_reading import groups, image, keys, opened

RAMP = np.arange(600, dtype=np.uint16).reshape(20, 30)


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def lookup_table(entries, first=0, bits=16):
    table = item()
    table.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    table.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return [table]


def rewritten(path, *elements):
    scan = pydicom.dcmread(path)
    for element in elements:
        scan.add_new(*element)
    scan.save_as(path)
    return path


def compressed(path, syntax, frames):
    scan = pydicom.dcmread(path)
    scan.file_meta.TransferSyntaxUID = syntax
    scan.PixelData = pydicom.encaps.encapsulate(frames)
    scan["PixelData"].VR = "OB"
    scan["PixelData"].is_undefined_length = True
    scan.save_as(path)
    return path


def ball(spacing):
    x, y, z = np.meshgrid(*(np.arange(-18, 18, step) + step / 2 for step in spacing), indexing="ij")
    return (x**2 + y**2 + z**2 < 15**2).astype(np.uint8)


SHOWN_AS_A_RAMP = {
    "narrow window": {"RescaleSlope": 0.001, "RescaleIntercept": 0, "WindowCenter": 0.2995, "WindowWidth": 0.599},
    "window of 1": {"RescaleSlope": "0.00166945", "RescaleIntercept": 0, "WindowCenter": 0.5, "WindowWidth": 1},
    "slope alone": {"RescaleSlope": 10, "WindowCenter": 2995.5, "WindowWidth": 5991},
    "long table of 8 bits": {"VOILUTSequence": lookup_table(np.linspace(0, 255, 600).round(), bits=8)},
    "table from below 0": {
        "RescaleSlope": 1,
        "RescaleIntercept": -100,
        "VOILUTSequence": lookup_table(np.linspace(0, 4095, 600), first=2**16 - 100, bits=12),
    },
    "enhanced table": {
        "SharedFunctionalGroupsSequence": [
            item(FrameVOILUTSequence=[item(VOILUTSequence=lookup_table(np.linspace(0, 65535, 600)))])
        ]
    },
    "fluoroscopy": {
        "SOPClassUID": uid.XRayRadiofluoroscopicImageStorage,
        "ModalityLUTSequence": lookup_table(np.geomspace(1, 60_000, 600)),
    },
}


@pytest.mark.parametrize("case", SHOWN_AS_A_RAMP)
def test_windows_and_tables_keep_the_contrast(tmp_path, case):
    source = opened(write_dicom(tmp_path / "a.dcm", RAMP, **SHOWN_AS_A_RAMP[case]))
    assert np.allclose(image(source)[..., 0], RAMP / 599, atol=0.003)
    assert len(source.corrections) == 1


def test_each_frame_has_its_own_rescale_and_a_modality_table_applies(tmp_path):
    own = [item(PixelValueTransformationSequence=[item(RescaleSlope=slope, RescaleIntercept=0)]) for slope in (1, 2)]
    path = write_dicom(tmp_path / "a.dcm", np.stack([RAMP, RAMP]), PerFrameFunctionalGroupsSequence=own)
    source = opened(path, scans={"window": [600.5, 1201]})
    assert np.allclose(image(source, 1), 2 * image(source, 0)) and not source.corrections
    path = write_dicom(tmp_path / "b.dcm", RAMP, ModalityLUTSequence=lookup_table(np.arange(600)[::-1]))
    assert np.allclose(image(opened(path))[..., 0], 1 - RAMP / 599, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "shape"), [("MONOCHROME1", None), ("MONOCHROME1", "INVERSE"), ("MONOCHROME2", "INVERSE")]
)
def test_padding_is_black_and_outside_the_range_also_when_inverted(tmp_path, kind, shape):
    stored = RAMP.astype(np.int16)
    stored[1, :3] = -3000, -2500, -2000
    path = write_dicom(tmp_path / "a.dcm", stored, kind, PresentationLUTShape=shape)
    rewritten(path, ("PixelPaddingValue", "US", 2**16 - 2000), ("PixelPaddingRangeLimit", "SS", -3000))
    assert np.allclose(image(opened(path))[..., 0], np.where(stored < 0, 0, 1 - RAMP / 599), atol=1e-6)


def test_padding_below_the_window_needs_no_correction(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", RAMP.astype(np.int16), WindowCenter=40, WindowWidth=400)
    before = opened(path).fetch(0)
    source = opened(rewritten(path, ("PixelPaddingValue", "SS", -2000)))
    assert source.fetch(0) == before and not source.corrections


def test_deep_colour_counts_its_stored_bits(tmp_path):
    colour = noise((6, 5, 3), np.uint16, top=1023)
    path = write_dicom(tmp_path / "a.dcm", colour, "RGB", BitsStored=10, HighBit=9)
    assert np.allclose(image(opened(path)), colour / 1023)
    red = np.full((6, 5, 3), [1224, 1357, 4095], np.uint16)
    path = write_dicom(tmp_path / "b.dcm", red, "YBR_FULL", BitsStored=12, HighBit=11)
    assert np.allclose(image(opened(path)), [1, 0, 0], atol=0.002)


@pytest.mark.parametrize(("dtype", "bits"), [("u1", 8), ("<u2", 8), ("<u2", 16)])
def test_a_palette_gives_its_colours(tmp_path, dtype, bits):
    colours = noise((600, 3), dtype, top=2**bits - 1)
    path = write_dicom(tmp_path / "a.dcm", RAMP, "PALETTE COLOR")
    for name, entries in zip(("Red", "Green", "Blue"), colours.T, strict=True):
        descriptor = f"{name}PaletteColorLookupTableDescriptor", "US", [600, 0, bits]
        rewritten(path, descriptor, (f"{name}PaletteColorLookupTableData", "OW", entries.tobytes()))
    found = image(source := opened(path))
    assert (found == colours[RAMP]).all() and found.itemsize == bits // 8
    assert bool(source.corrections) == (bits == 8)


def test_dicom_pixels_become_square(tmp_path):
    assert image(opened(write_dicom(tmp_path / "a.dcm", RAMP, PixelSpacing=[1.5, 0.5]))).shape == (60, 30, 1)
    assert image(opened(write_dicom(tmp_path / "a.dcm", RAMP, PixelSpacing=[0.5, 0.501]))).shape == (20, 30, 1)


@pytest.mark.parametrize("is_implicit", [True, False])
def test_frames_without_a_preamble_are_read(tmp_path, is_implicit):
    whole = opened(write_dicom(tmp_path / "a.dcm", noise((3, 6, 5), np.int16)))
    scan = pydicom.Dataset(pydicom.dcmread(tmp_path / "a.dcm"))
    scan["PixelData"].VR = "OW"
    pydicom.dcmwrite(
        tmp_path / "IM1", item(**{one.keyword: one.value for one in scan}), implicit_vr=is_implicit, little_endian=True
    )
    assert b"DICM" not in (tmp_path / "IM1").read_bytes()
    assert opened(tmp_path / "IM1").fetch(2) == whole.fetch(2)


@pytest.mark.parametrize("claimed", [-1, 40, 2**31 - 1])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_false_frame_count_is_one_bad_image(tmp_path, claimed, is_compressed):
    frames = noise((2, 16, 16))
    for name in ("a.dcm", "b.dcm"):
        write_dicom(tmp_path / name, frames)
        if is_compressed:
            compressed(tmp_path / name, uid.JPEGBaseline8Bit, [imagecodecs.jpeg8_encode(frame) for frame in frames])
    rewritten(tmp_path / "b.dcm", ("NumberOfFrames", "IS", claimed))
    source = opened(tmp_path)
    assert keys(source) == ["a.dcm#0", "a.dcm#1", "b.dcm#0"]
    with pytest.raises(UnreadableImage, match="NumberOfFrames"):
        source.fetch(2)


def test_a_depth_that_pillow_cannot_decode_names_a_decoder(tmp_path):
    if set(pydicom.pixels.get_decoder(uid.JPEGExtended12Bit).available_plugins) != {"pillow"}:
        pytest.skip("a decoder is installed")
    path = write_dicom(tmp_path / "a.dcm", RAMP, BitsStored=12, HighBit=11)
    with pytest.raises(UserError, match="pylibjpeg"):
        opened(compressed(path, uid.JPEGExtended12Bit, [imagecodecs.jpeg8_encode(RAMP, bitspersample=12)]))


def test_only_the_scans_of_a_study_become_images(tmp_path):
    capture = {"SOPClassUID": uid.SecondaryCaptureImageStorage}
    for name, tags in {
        "scans/ct": {"StudyInstanceUID": "1.1"},
        "scans/radiograph": capture | {"StudyInstanceUID": "1.2", "Modality": "CR"},
        "others/viewer": capture | {"StudyInstanceUID": "1.1"},
        "others/report": capture | {"SeriesDescription": "Dose Report"},
        "others/screen": {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
        "others/organs": {"SOPClassUID": uid.SegmentationStorage},
        "others/label": capture | {"Modality": "SM", "ImageType": ["ORIGINAL", "PRIMARY", "LABEL"]},
        "others/dose": {"Modality": "RTDOSE"},
    }.items():
        write_dicom(tmp_path / f"{name}.dcm", RAMP, **tags)
    source = opened(tmp_path)
    assert keys(source) == ["scans/ct.dcm#0", "scans/radiograph.dcm#0"]
    assert source.classes == ["scans"] and source.corrections
    with pytest.raises(UserError, match=r"no scans.*a dose"):
        opened(tmp_path / "others/dose.dcm")


@pytest.mark.parametrize(
    "tags",
    [
        lambda scan, plane: {"SeriesInstanceUID": f"1.{scan}"},
        lambda scan, plane: {"PatientID": "Anonymous", "StudyInstanceUID": f"1.{scan}"},
        lambda scan, plane: {"StudyInstanceUID": f"2.{scan}.{plane}", "SeriesInstanceUID": f"1.{scan}"},
        lambda scan, plane: {"PatientID": f"{scan}-{plane}", "SeriesInstanceUID": f"1.{scan}"},
        lambda scan, plane: {"PatientID": f"p{scan}" if plane else "", "StudyInstanceUID": f"1.{scan}"},
        lambda scan, plane: {"SliceLocation": plane},
        lambda scan, plane: {"Modality": "MR"},
        lambda scan, plane: {"PatientID": "ANON"},
    ],
)
def test_the_planes_of_an_anonymised_scan_are_one_group(tmp_path, tags):
    for scan in range(2):
        for plane in range(3):
            write_dicom(tmp_path / f"{scan}/{plane}.dcm", RAMP, **tags(scan, plane))
    assert groups(opened(tmp_path)) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("plane", ["axial", "coronal", "sagittal"])
def test_a_ball_is_round_however_thick_the_slices_are(tmp_path, plane):
    affine = np.array([[0, 0, 1, 0], [-3, 0, 0, 0], [0, 2, 0, 0], [0, 0, 0, 1.0]])
    source = opened(write_nifti(tmp_path / "a.nii", ball([3, 2, 1]), affine), scans={"plane": plane})
    inside = image(source, len(source) // 2)[..., 0] > 0.5
    assert inside.shape[0] == inside.shape[1] and abs(inside.any(0).sum() - inside.any(1).sum()) <= 2
    assert source.corrections == ["its NIfTI voxel size was ignored"]


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_nifti_colour_and_trailing_axes(tmp_path, suffix):
    colour = noise((5, 6, 4, 3))
    packed = colour.view([(channel, "u1") for channel in "RGB"])[..., 0]
    assert (image(opened(write_nifti(tmp_path / f"a{suffix}", packed)), 2) == np.rot90(colour[:, :, 2])).all()
    vectors = nibabel.Nifti1Image(colour[:, :, :, None], np.eye(4))
    vectors.header["intent_code"] = 2003
    nibabel.save(vectors, tmp_path / f"b{suffix}")
    source = opened(tmp_path / f"b{suffix}")
    assert len(source) == 4 and (image(source, 2) == np.rot90(colour[:, :, 2])).all()
    plain = opened(write_nifti(tmp_path / f"c{suffix}", colour))
    trailing = opened(write_nifti(tmp_path / f"d{suffix}", colour[:, :, :, None, :, None]))
    assert len(trailing) == 12 and trailing.fetch(9) == plain.fetch(9) and not plain.corrections


def test_a_single_slice_is_read_in_its_own_plane_and_complex_values_by_magnitude(tmp_path):
    values = noise((1, 6, 4))
    source = opened(path := write_nifti(tmp_path / "a.nii", values * np.complex64(1j)), scans={"window": [100, 200]})
    assert len(source) == 1 and np.allclose(image(source)[..., 0], np.rot90(values[0]) / 200)
    with pytest.raises(UserError, match="one sagittal slice"):
        opened(path, scans={"plane": "axial"})


@pytest.mark.parametrize(
    ("scans", "labels", "subjects"),
    [
        ("imagesTr/a_1 imagesTr/a_2", "labelsTr/a_1 labelsTr/a_2", [0, 1]),
        ("imagesTr/a_0000 imagesTr/a_0001 imagesTr/b_0000", "labelsTr/a labelsTr/b", [0, 0, 1]),
        ("imagesTr/amos_0000 imagesTr/amos_0001", "labelsTr/amos_0000", [0, 1]),
        ("B1/B1_flair B1/B1_t1ce B2/B2_flair", "B1/B1_seg B2/B2_seg", [0, 0, 1]),
        ("sub-1/anat/sub-1_T1w sub-1/func/sub-1_bold sub-2/anat/sub-2_T1w", "sub-1/sub-1_brainmask", [0, 0, 1]),
        ("s1/ct s2/ct", "s1/liver s2/GTV", [0, 1]),
        ("label_0/a label_1/b", "", [0, 1]),
    ],
)
def test_datasets_give_their_scans_by_subject_and_without_labels(tmp_path, scans, labels, subjects):
    for name in (scans + " " + labels).split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        volume = ball([3, 3, 3]).astype(np.float32) if name in labels.split() else noise((12, 12, 12), np.int16)
        write_nifti(tmp_path / f"{name}.nii.gz", volume)
    source = opened(tmp_path)
    assert keys(source)[::12] == [f"{name}.nii.gz#0" for name in scans.split()]
    assert groups(source)[::12] == subjects and bool(source.corrections) == bool(labels)


def test_an_atlas_is_left_out_if_it_says_so_and_else_asked_about(tmp_path):
    write_nifti(tmp_path / "head.nii", noise((12, 12, 12), np.int16))
    atlas = nibabel.Nifti1Image(noise((3, 4, 4)).repeat(4, 0).repeat(3, 1).repeat(3, 2), np.eye(4))
    nibabel.save(atlas, tmp_path / "aal.nii")
    with pytest.raises(UserError, match=r"may be masks.* such as aal\.nii"):
        opened(tmp_path)
    assert [len(opened(tmp_path, masks=masks)) for masks in ("drop", "keep")] == [12, 24]
    atlas.header.set_intent("label")
    nibabel.save(atlas, tmp_path / "aal.nii")
    assert len(opened(tmp_path)) == len(opened(tmp_path / "aal.nii")) == 12

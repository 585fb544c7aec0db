"""Decides which of a study's DICOM objects are scans, and which files show the same patient."""

import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from dinotrain.data.formats.scans.dicom_files import Header

_STORAGE = "1.2.840.10008.5.1.4.1.1."  # the prefix of every storage class's UID
SLIDE_CLASS = _STORAGE + "77.1.6"
_CAPTURE_CLASSES = {_STORAGE + end for end in ("7", "7.1", "7.2", "7.3", "7.4")}
_OTHER_CLASSES = {
    _STORAGE + "4.2": "a spectrum",
    _STORAGE + "66.4": "a segmentation",
    _STORAGE + "66.7": "a segmentation",
    _STORAGE + "66.8": "a segmentation",
    _STORAGE + "481.2": "a dose",
}
_OTHER_MODALITIES = {
    "SEG": "a segmentation",
    "RTSTRUCT": "a segmentation",
    "RTDOSE": "a dose",
    "DOC": "a document",
    "SR": "a document",
}
_TOMOGRAPHY = ("CT", "MR", "PT")
_SCREEN = re.compile(
    r"screen[ _-]?(save|shot|capture)|dose[ _-]?(report|info|record|summary|screen|sheet)|patient protocol|SOM\d+ PROT",
    re.IGNORECASE,
)
_NO_PATIENT = re.compile(  # what anonymisers write in place of a patient id
    r"anon|anonym(ous|i[sz]ed)?|unknown|none|null|n/?a|removed|redacted|de-?identified|patient[ _]?id|xxx+|[\W_]*",
    re.IGNORECASE,
)


class DicomOrigin(NamedTuple):
    """Where a file comes from, as its header states. Whatever the header does not state is empty."""

    name: str
    patient: str = ""
    study: str = ""
    series: str = ""
    frame_of_reference: str = ""
    is_plane: bool = False  # whether the image is a plane of a volume
    is_capture: bool = False  # whether its class is Secondary Capture
    is_derived: bool = False  # a capture that says it was made from other images, or has text in its pixels

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.name) + "/"


def origin_of(header: Header, name: str) -> DicomOrigin:
    patient = header.text("PatientID")
    has_position = header.has("ImagePositionPatient") or header.has("SliceLocation")
    is_capture = header.get("SOPClassUID") in _CAPTURE_CLASSES
    return DicomOrigin(
        name,
        patient,
        study=header.text("StudyInstanceUID"),
        series=header.text("SeriesInstanceUID"),
        frame_of_reference="" if _is_named(patient) else header.text("FrameOfReferenceUID"),
        is_plane=has_position or header.get("Modality") in _TOMOGRAPHY,
        is_capture=is_capture,
        is_derived=is_capture and _is_derived(header),
    )


def _is_derived(header: Header) -> bool:
    return "SECONDARY" in header.text("ImageType") or header.get("BurnedInAnnotation") == "YES"


def other_object(header: Header) -> str | None:
    """Describe a file that has pixels but declares that it is not a scan. Return None for a scan."""
    storage_class = header.text("SOPClassUID")
    if other := _OTHER_CLASSES.get(storage_class) or _OTHER_MODALITIES.get(header.text("Modality")):
        return other
    if header.get("ConversionType") == "SD":
        return "a document"
    description = header.text("ImageType")
    if header.get("Modality") == "SM" and ("LABEL" in description or "OVERVIEW" in description):
        return "a picture of a slide's label"
    if storage_class in _CAPTURE_CLASSES or "SECONDARY" in description:
        description += " " + header.text("SeriesDescription")
    return "a screen capture" if _SCREEN.search(description) else None


def captures_beside_scans(origins: Sequence[DicomOrigin]) -> set[str]:
    """Return the secondary captures that lie beside a scanner's images, and so are a viewer's screenshots.

    In a study with nothing else, the captures are the scans.
    """
    scanned = {origin.study or origin.folder for origin in origins if not origin.is_capture}
    captures = [origin for origin in origins if origin.is_capture and (origin.study or origin.is_derived)]
    return {origin.name for origin in captures if (origin.study or origin.folder) in scanned}


def patients(origins: Sequence[DicomOrigin]) -> list[str]:
    """Return each file's patient. If the id was anonymised, its study takes that place. A series is never split."""
    patient_by_study = {
        origin.study: origin.patient for origin in origins if origin.study and _is_named(origin.patient)
    }
    names = []
    for origin in origins:
        if _is_named(origin.patient):
            names.append(origin.patient)
        elif uid := origin.study or origin.series or origin.frame_of_reference:
            names.append(patient_by_study.get(uid, uid))
        elif origin.is_plane or origin.patient:
            names.append(origin.folder)
        else:
            names.append(origin.name)
    return _merge_linked(names, origins)


def _is_named(patient: str) -> bool:
    return not _NO_PATIENT.fullmatch(patient)


def _merge_linked(names: list[str], origins: Sequence[DicomOrigin]) -> list[str]:
    """Give one name to all files that are linked by a series or a frame of reference. This is a union-find."""
    parents = {name: name for name in names}

    def root(name: str) -> str:
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    first_names: dict[str, str] = {}  # by UID
    for name, origin in zip(names, origins, strict=True):
        for uid in filter(None, (origin.series, origin.frame_of_reference)):
            first = root(first_names.setdefault(uid, name))
            parents[root(name)] = first
    return [root(name) for name in names]

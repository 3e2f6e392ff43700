"""Telling DICOM files from others, and scans from what lies beside them."""

import os
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from enum import Enum
from pathlib import Path
from typing import Any, Literal

from monai_gen.data.io.stored import damage_named, formats_extra
from monai_gen.errors import UserError

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
CONTOUR_MODALITIES = ("RTSTRUCT", "SEG")
_NOT_OPENED = (".gz", ".nii", ".nrrd", ".mha", ".png", ".json", ".npy", ".safetensors")
_SPECTRA, _CAPTURE = "1.2.840.10008.5.1.4.1.1.4.2", "1.2.840.10008.5.1.4.1.1.7"
_SLICE_CLASSES = ("CT Image", "MR Image", "Positron Emission Tomography Image")
_MOST_CAPTURES = 7
_HIDDEN = (".", "__MACOSX")


class Role(Enum):
    """What a file is to a scan. Of several in one place, only those of the first role are read."""

    SCAN = "scan"
    CAPTURE = "secondary capture"
    UNPLACED = "picture without a position"
    LOCALIZER = "localizer"
    DOSE = "dose grid"
    OTHER = "other"


def visible(folder: Path, but: tuple[str, ...] = ()) -> list[Path]:
    """A folder's entries, without hidden ones, what macOS adds to archives, and those with a suffix in ``but``."""
    with damage_named(folder):
        names = sorted(os.listdir(folder))
    return [folder / name for name in names if not (name.startswith(_HIDDEN) or name.endswith(but))]


def folders_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The folder and all its visible, readable subfolders. Links are followed, but not in circles."""
    if (real := folder.resolve()) not in above and os.access(folder, os.R_OK | os.X_OK):
        yield folder
        with damage_named(folder), os.scandir(folder) as entries:  # It tells files from folders without opening them.
            names = sorted(entry.name for entry in entries if entry.is_symlink() or entry.is_dir())
        for name in names:
            if not name.startswith(_HIDDEN) and (folder / name).is_dir():
                yield from folders_below(folder / name, (*above, real))


def is_dicom_file(path: Path) -> bool:
    """By its suffix, its ``DICM`` mark, or else the tags with which a file without a preamble starts."""
    if (suffix := path.suffix.lower()) in DICOM_SUFFIXES:
        return not path.is_dir()
    if suffix in _NOT_OPENED or not path.is_file():
        return False
    with damage_named(path), path.open("rb") as stream:
        start = stream.read(512)
    return start[128:132] == b"DICM" or (start[:2] in (b"\2\0", b"\x08\0") and b"1.2.840.10008." in start)


def dicom_files(folder: Path) -> list[Path]:
    return [path for path in visible(folder, _NOT_OPENED) if is_dicom_file(path)]


def dicom_damage_named(path: Path) -> AbstractContextManager[None]:
    """pydicom parses a tag when it is used, so any use can fail."""
    errors = formats_extra("pydicom.errors", path)
    parsing = struct.error, AttributeError, IndexError, KeyError, TypeError, StopIteration
    return damage_named(path, errors.InvalidDicomError, errors.BytesLengthException, *parsing)


def read_dicom(path: Path, *, pixels: bool = True) -> Any:
    """A pydicom ``Dataset``."""
    pydicom = formats_extra("pydicom", path)
    with dicom_damage_named(path):
        item = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
        kind = item.get("SOPClassUID") or item.file_meta.get("MediaStorageSOPClassUID")
        if "Rows" not in item and (not kind or "Image Storage" in kind.name):
            raise EOFError("its DICOM header is incomplete")
        if "TransferSyntaxUID" not in item.file_meta:
            implicit, uids = item.original_encoding[0], pydicom.uid
            item.file_meta.TransferSyntaxUID = uids.ImplicitVRLittleEndian if implicit else uids.ExplicitVRLittleEndian
    return item


def first_dicom(scan: Path) -> Path | None:
    files = (file for below in folders_below(scan) for file in visible(below)) if scan.is_dir() else [scan]
    return next((file for file in files if file.name.upper() != "DICOMDIR" and is_dicom_file(file)), None)


def tags_of(path: Path, *keywords: str) -> dict[str, str]:
    """Those of the tags that a file has. A damaged file has none, and its reader will name it."""
    with suppress(UserError), dicom_damage_named(path):
        header = read_dicom(path, pixels=False)
        return {keyword: str(header.get(keyword)) for keyword in keywords if header.get(keyword)}
    return {}


def contour_kind(path: Path) -> Literal["SEG", "RTSTRUCT"] | None:
    """None for any other file, and for a damaged one."""
    if not is_dicom_file(path):
        return None
    pydicom = formats_extra("pydicom", path)
    # Most files are slices, and their first few tags say so.
    with suppress(UserError), dicom_damage_named(path):
        if pydicom.filereader.read_file_meta_info(path).MediaStorageSOPClassUID.name.startswith(_SLICE_CLASSES):
            return None
    modality = tags_of(path, "Modality").get("Modality")
    return "SEG" if modality == "SEG" else "RTSTRUCT" if modality == "RTSTRUCT" else None


def contours_below(folder: Path) -> list[Path]:
    return [path for below in folders_below(folder) for path in visible(below) if contour_kind(path)]


def role_of(item: Any) -> Role:
    if "Rows" not in item or item.get("Modality") in CONTOUR_MODALITIES or item.get("SOPClassUID") == _SPECTRA:
        return Role.OTHER
    if item.get("Modality") == "RTDOSE":
        return Role.DOSE
    if "LOCALIZER" in (item.get("ImageType") or ()):
        return Role.LOCALIZER
    placed = ("ImagePositionPatient", "PerFrameFunctionalGroupsSequence", "DetectorInformationSequence")
    if not any(item.get(keyword) for keyword in placed):
        return Role.UNPLACED
    return Role.CAPTURE if item.get("SOPClassUID") == _CAPTURE else Role.SCAN


def roles_in(folder: Path) -> Iterator[tuple[Path, Role, str]]:
    """Each DICOM file directly in a folder, with its role and series UID, read only when asked for.

    A damaged file counts as a scan, so that its folder is listed and then refused by name.
    """
    for path in visible(folder, _NOT_OPENED):
        try:
            if is_dicom_file(path):
                item = read_dicom(path, pixels=False)
                with dicom_damage_named(path):
                    found = path, role_of(item), str(item.get("SeriesInstanceUID", ""))
                yield found
        except UserError:
            yield path, Role.SCAN, ""


def first_role(folder: Path) -> Role:
    """Of the files directly in a folder. Converters save whole scans as captures, so many of those are a scan."""
    counts = Counter([Role.OTHER])
    for _, role, _ in roles_in(folder):
        counts[role] += 1
        if role is Role.SCAN or counts[Role.CAPTURE] > _MOST_CAPTURES:
            return Role.SCAN
    return next(role for role in Role if role in counts)

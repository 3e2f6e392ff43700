"""A small cohort with a marker in every name, id, column, path, header and tag."""

import csv
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np

from tests.data.dicom_files import series

MARKER = "qzxjw"
# A sample is named after its case, so this one may be in a sample's name.
NAME = f"{MARKER}name"
PATIENTS = 6
_SIDE = 16
_GRID = np.diag([4.0, 4.0, 4.0, 1.0])
_TAGS = [
    "PatientName",
    "PatientID",
    "OtherPatientIDs",
    "AccessionNumber",
    "InstitutionName",
    "ReferringPhysicianName",
    "StudyID",
    "StudyDescription",
    "SeriesDescription",
    "ProtocolName",
    "StationName",
    "ImageComments",
]
# Dates and UIDs take no letters.
NUMBERS = {"PatientBirthDate": "19370419", "StudyDate": "20110823", "StudyInstanceUID": "2.25.86753090211"}


@dataclass(frozen=True)
class Cohort:
    """``table`` lists all cases, and ``two`` the first two: a NIfTI ``scan`` with its ``mask``, and a ``series``.

    ``contrasts`` lists three MR contrasts, of which some are missing, and ``wanted`` has rows of covariates.
    """

    table: Path
    two: Path
    scan: Path
    mask: Path
    series: Path
    contrasts: Path
    wanted: Path


def ct_and_mask(seed):
    """A body with an organ, and a lesion in that."""
    rng, grid = np.random.default_rng(seed), np.indices((_SIDE,) * 3) - (_SIDE - 1) / 2
    body = sum((axis / rng.uniform(6.5, 7.5)) ** 2 for axis in grid) < 1
    radius = np.sqrt(sum((axis - rng.uniform(-1, 1)) ** 2 for axis in grid))
    mask = (radius < rng.uniform(4.5, 5.5)).astype(np.uint8) + (radius < 2)
    return np.where(body, 40 + 100.0 * mask + rng.normal(0, 20, body.shape), -1000).astype(np.int16), mask


def _write_nifti(path, array):
    image = nib.Nifti1Image(array, _GRID)
    for field in ("descrip", "aux_file", "db_name", "intent_name"):
        image.header[field] = f"{MARKER}header"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", f"{MARKER}extension".encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return path


def _write_series(folder, array, number):
    tags = dict.fromkeys(_TAGS, f"{MARKER}tag{number}") | NUMBERS
    tags |= dict.fromkeys(("StudyInstanceUID", "FrameOfReferenceUID"), f"{NUMBERS['StudyInstanceUID']}{number}")
    tags["SeriesInstanceUID"] = tags["StudyInstanceUID"] + ".1"
    return series(folder, array, _GRID, name=MARKER + "slice{:02d}.dcm", RescaleSlope=1, RescaleIntercept=0, **tags)


def _write_table(path, rows):
    with path.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_cohort(folder):
    rows, contrasts = [], []
    for number in range(PATIENTS):
        (scan, mask), own = ct_and_mask(number), folder / f"{MARKER}folder{number}"
        path = own / f"{NAME}{number}"
        files = {
            "image": _write_series(path, scan, number) if number % 2 else _write_nifti(path.with_suffix(".nii"), scan),
            "label": _write_nifti(own / f"{MARKER}masks" / f"{NAME}{number}.nii.gz", mask),
        }
        columns = {key: f"{MARKER}{key}{number}" for key in ("patient", "note", "site", f"{MARKER}column")}
        columns["finding"] = ("clear", "mass")[number % 2]
        rows.append({key: file.relative_to(folder) for key, file in files.items()} | columns)
        contrasts.append(dict(columns))
        for place, name in enumerate(("t1", "t2", "flair")[number == 1 :]):
            file = _write_nifti(own / f"{NAME}{number}_{name}.nii", (scan + 1000) * (1 + place * mask))
            contrasts[-1][name] = file.relative_to(folder)
    tables = _write_table(folder / f"{MARKER}list.csv", rows), _write_table(folder / f"{MARKER}two.csv", rows[:2])
    files = folder / rows[0]["image"], folder / rows[0]["label"], folder / rows[1]["image"]
    listed = _write_table(folder / f"{MARKER}contrasts.csv", contrasts[:3])
    wanted = _write_table(folder / f"{MARKER}wanted.csv", [{"finding": "clear"}, {"finding": "mass"}])
    return Cohort(*tables, *files, listed, wanted)

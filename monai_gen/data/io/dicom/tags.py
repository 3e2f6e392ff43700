"""The tags that every synthetic image has, and those that its kind of scan requires."""

import re
from typing import Any

from monai_gen import __version__

# No scan took place. Where DICOM requires a date, this one keeps a rerun's files the same.
NO_DATE, NO_TIME = "19700101", "000000"
_LONG_STRING = 64


def _empty(keywords: str) -> dict[str, None]:
    """Tags that must be there, and may be unknown."""
    return dict.fromkeys(keywords.split())


SYNTHETIC_TAGS: dict[str, Any] = {
    "SpecificCharacterSet": "ISO_IR 192",
    "SyntheticData": "YES",
    "ImageType": ["DERIVED", "SECONDARY", "OTHER"],
    "Manufacturer": "monai_gen",
    "ManufacturerModelName": "monai_gen",
    "SoftwareVersions": __version__,
    "BurnedInAnnotation": "NO",
    "RescaleIntercept": "0",
    "RescaleType": "US",
    "StudyID": "SYNTHETIC",
    **dict.fromkeys(("StudyDate", "SeriesDate", "ContentDate"), NO_DATE),
    **dict.fromkeys(("StudyTime", "SeriesTime", "ContentTime"), NO_TIME),
    **_empty("PatientBirthDate PatientSex ReferringPhysicianName AccessionNumber PositionReferenceIndicator"),
    **_empty("Laterality"),
}

_MR = {
    "SOPClassUID": "1.2.840.10008.5.1.4.1.1.4",
    "Modality": "MR",
    "ScanningSequence": "RM",
    "SequenceVariant": "NONE",
    **_empty("PatientPosition ScanOptions MRAcquisitionType RepetitionTime EchoTime EchoTrainLength"),
}

KINDS: dict[str, dict[str, Any]] = {
    "ct": {
        "SOPClassUID": "1.2.840.10008.5.1.4.1.1.2",
        "Modality": "CT",
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "RescaleType": "HU",
        **_empty("PatientPosition KVP AcquisitionNumber"),
    },
    "mri": _MR,
    "pet": {
        "SOPClassUID": "1.2.840.10008.5.1.4.1.1.128",
        "Modality": "PT",
        "ImageType": ["DERIVED", "PRIMARY"],  # The PET module allows no other second value.
        "Units": "NONE",
        "SeriesType": ["STATIC", "IMAGE"],
        "CountsSource": "EMISSION",
        "DecayCorrection": "NONE",
        "FrameReferenceTime": "0",
        **_empty("CorrectedImage CollimatorType AcquisitionDate AcquisitionTime ActualFrameDuration"),
        **_empty("RadiopharmaceuticalInformationSequence PatientOrientationCodeSequence"),
        **_empty("PatientGantryRelationshipCodeSequence"),
    },
    # Readers ignore the place and the rescale tags of a secondary capture, so this is stored as MR is.
    "unknown": _MR | {"Modality": "OT"},
}


def long_string(text: str, mark: str = "") -> str:
    """The text within an LO: 64 characters, without controls or backslashes. A changed one ends in ``mark``."""
    allowed = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text).replace("\\", "/").strip()
    if allowed == text and 0 < len(text) <= _LONG_STRING:
        return text
    return (allowed[: _LONG_STRING - len(mark)] + mark).strip()

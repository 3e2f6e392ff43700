"""What a synthetic image took from a real patient, in the words of its header, its DICOM tags and its data set."""

from collections.abc import Iterable

from monai_gen import __version__

# From the least to the most. Samples of earlier releases did not record whether they took an outline.
_WORDS = {
    "nothing": "nothing",
    "mask": "a mask",
    "unrecorded": "a mask or an outline",
    "outline": "an outline",
    "scan": "the scan",
}


def statement(from_patient: str) -> str:
    """One sentence, short enough for a DICOM description."""
    return f"synthetic, taking {_WORDS.get(from_patient, _WORDS['unrecorded'])} from a patient"


def header_text(from_patient: str) -> str:
    """The description in a NIfTI header, which holds 80 characters."""
    return f"{statement(from_patient)}; monai_gen {__version__}"


def most_taken(kinds: Iterable[str]) -> str:
    """The most that any of several samples took."""
    return max((kind if kind in _WORDS else "unrecorded" for kind in kinds), key=list(_WORDS).index, default="nothing")

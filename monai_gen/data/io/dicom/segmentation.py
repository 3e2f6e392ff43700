"""A label map as a DICOM-SEG, built by highdicom."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_gen import __version__
from monai_gen.data.io.dicom.tags import NO_DATE, NO_TIME, long_string
from monai_gen.data.io.stored import formats_extra
from monai_gen.data.volume import present_labels

logger = logging.getLogger(__name__)

_SHORT_TEXT = 1024


def segmentation_of(
    slices: Sequence[Any], label: np.ndarray, names: Mapping[int, str], uids: Sequence[str], *, number: int
) -> Any:
    """A binary segment for each label in the (X, Y, Z) map, on the images ``slices``.

    Such segments are numbered from 1 without gaps, so each one's description has its label's id. ``uids`` are the
    series', the file's and its dimensions', and ``number`` is the series'.
    """
    highdicom = formats_extra("highdicom", "A DICOM-SEG")
    label = label.astype(np.int16, copy=False)
    present = [value for value in present_labels(label[None]) if value]
    # A segmentation must have a segment, though it may be empty.
    values = present or [min(filter(None, names), default=1)]
    numbers = np.zeros(max(values) + 1, np.uint8 if len(values) < 256 else np.uint16)
    numbers[values] = range(1, len(values) + 1)
    item = highdicom.seg.Segmentation(
        source_images=slices,
        pixel_array=np.ascontiguousarray(numbers[label].T),
        segmentation_type="BINARY",
        segment_descriptions=[
            _segment(highdicom, int(numbers[value]), value, names.get(value, f"label {value}")) for value in values
        ],
        series_instance_uid=uids[0],
        series_number=number,
        sop_instance_uid=uids[1],
        instance_number=1,
        manufacturer="monai_gen",
        manufacturer_model_name="monai_gen",
        software_versions=__version__,
        device_serial_number="none",
        content_label="SYNTHETIC",
        series_description="Labels of a synthetic image",
        omit_empty_frames=bool(present),
    )
    item.SyntheticData, item.Laterality = "YES", None
    # Nothing of the clock or of chance, so that a UID always stands for the same bytes.
    del item.ContributingEquipmentSequence
    for dimension in (*item.DimensionOrganizationSequence, *item.DimensionIndexSequence):
        dimension.DimensionOrganizationUID = uids[2]
    item.ContentDate = item.InstanceCreationDate = NO_DATE
    item.ContentTime = item.InstanceCreationTime = NO_TIME
    return item


def _segment(highdicom: Any, number: int, value: int, name: str) -> Any:
    held = long_string(name, mark=f"~{value}")
    if held != name:
        logger.warning("DICOM cannot hold the name %r of label %d, so its segment is called '%s'.", name, value, held)
    tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    segment = highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=held,
        segmented_property_category=tissue,
        segmented_property_type=tissue,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            "monai_gen", highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence"), __version__
        ),
    )
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    segment.SegmentDescription = f"label {value}: {printable}"[:_SHORT_TEXT]
    return segment

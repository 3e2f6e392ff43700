"""The intensities inside labels."""

from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from monai_gen.weights.manifest import IntensityLimit


def intensity_faults(image: np.ndarray, label: np.ndarray, limits: Mapping[str, IntensityLimit]) -> list[str]:
    """A sentence for each organ in the (X, Y, Z) label map whose median is outside its limits."""
    faults = []
    for organ, limit in limits.items():
        values = image[np.isin(label, limit.labels, kind="table")]
        if values.size and not limit.low <= (median := float(np.median(values))) <= limit.high:
            faults.append(f"{organ} has median {median:.0f}, outside {limit.low:g} to {limit.high:g}")
    return faults


def label_medians(image: np.ndarray, label: np.ndarray) -> dict[int, float]:
    """The median intensity inside each label of an (X, Y, Z) map, other than 0."""
    boxes = enumerate(ndimage.find_objects(label), start=1)
    return {value: float(np.median(image[box][label[box] == value])) for value, box in boxes if box is not None}

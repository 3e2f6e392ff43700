"""Whether a generated CT's organs have plausible intensities."""

from collections.abc import Mapping

import numpy as np

from monai_gen.weights.manifest import IntensityLimit


def intensity_faults(image: np.ndarray, label: np.ndarray, limits: Mapping[str, IntensityLimit]) -> list[str]:
    """A sentence for each organ in the (X, Y, Z) label map whose median is outside its limits."""
    faults = []
    for organ, limit in limits.items():
        values = image[np.isin(label, limit.labels, kind="table")]
        if values.size and not limit.low <= (median := float(np.median(values))) <= limit.high:
            faults.append(f"{organ} has median {median:.0f}, outside {limit.low:g} to {limit.high:g}")
    return faults

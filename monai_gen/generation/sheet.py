"""The contact sheet of samples."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL.Image import Image

from monai_gen.data.io import pictures
from monai_gen.data.modality import is_ct
from monai_gen.data.volume import Volume


def sample_sheet(samples: Iterable[tuple[Mapping[str, Any], Mapping[str, Volume]]], names: Mapping[int, str]) -> Image:
    """Each sample, as its record and its volumes by kind, beside the mask or scan that it was given."""
    panels, shown = [], set[int]()
    for record, volumes in samples:
        arrays = {key: volume.to_ras().array[0] for key, volume in volumes.items()}
        spacing = volumes["image"].to_ras().spacing
        centre = pictures.slice_centre(arrays["image"].shape, arrays.get("region", arrays.get("label")))
        if "input" in arrays:
            panels.append(("given", pictures.image_strip(arrays["input"], "unknown", centre, spacing)))
        elif "label" in arrays:
            panels.append(("mask", pictures.label_strip(arrays["label"], centre, spacing)))
            shown |= pictures.labels_in_slices(arrays["label"], centre)
        image = _displayed(arrays["image"], record)
        panels.append((record["name"], pictures.image_strip(image, record["modality"], centre, spacing)))
    return pictures.contact_sheet(panels, columns=4, legend={label: names.get(label, "") for label in shown})


def _displayed(image: np.ndarray, record: Mapping[str, Any]) -> np.ndarray:
    """An MR that keeps its scan's own units is brought to 0-1000."""
    if "from_scan" not in record or is_ct(record["modality"]):
        return image
    return image * (1000 / max(float(np.percentile(image, 99.5)), 1e-12))

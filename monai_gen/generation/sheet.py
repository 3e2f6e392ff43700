"""The contact sheet of samples."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL.Image import Image

from monai_gen.data.intensity import Channel, IntensityRule
from monai_gen.data.io import pictures
from monai_gen.data.volume import Volume
from monai_gen.utils.modalities import is_ct


def sample_sheet(
    samples: Iterable[tuple[Mapping[str, Any], Mapping[str, Volume]]],
    names: Mapping[int, str],
    channels: Sequence[Channel] = (),
) -> Image:
    """Each sample, as its record and its volumes by kind, under its mask's outline and beside any given scan.

    ``channels`` are those of the model's intensity rule.
    """
    panels, shown = [], set[int]()
    rule = IntensityRule(channels=tuple(channels))
    for record, volumes in samples:
        arrays = {key: volume.to_ras().array for key, volume in volumes.items()}
        label, region = (arrays[key][0] if key in arrays else None for key in ("label", "region"))
        spacing = volumes["image"].to_ras().spacing
        centre = pictures.slice_centre(arrays["image"].shape[1:], label if region is None else region)
        if "input" in arrays:
            panels.append(("given", pictures.scaled_strips(arrays["input"], centre, spacing)))
        if label is not None:
            shown |= pictures.labels_in_slices(label, centre)
        own = rule.channels_of(record["modality"], len(arrays["image"]))
        image = np.stack([_displayed(*pair, record) for pair in zip(arrays["image"], own, strict=True)])
        panels.append((record["name"], pictures.channel_strips(image, own, centre, spacing, label)))
    return pictures.contact_sheet(panels, columns=4, legend={label: names.get(label, "") for label in shown})


def _displayed(image: np.ndarray, channel: Channel, record: Mapping[str, Any]) -> np.ndarray:
    """An MR that keeps its scan's own units is brought to 0-1000."""
    if "from_scan" not in record or is_ct(channel.modality) or channel.window:
        return image
    return image * (1000 / max(float(np.percentile(image, 99.5)), 1e-12))

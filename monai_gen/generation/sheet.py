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
        own = rule.channels_of(record["modality"], len(arrays["image"]))
        if (difference := arrays.get("difference")) is not None:
            centre = np.unravel_index(abs(difference).sum(0).argmax(), difference.shape[1:])
            scan = _displayed(arrays["image"] - difference, own, record)
            panels.append(("given", pictures.channel_strips(scan, own, centre, spacing)))
            most = float(abs(difference).max())
            grey = 550 + 550 * difference / (most or 1)
            panels.append((f"difference, up to {most:.3g}", pictures.scaled_strips(grey, centre, spacing)))
        if "input" in arrays:
            panels.append(("given", pictures.scaled_strips(arrays["input"], centre, spacing)))
        if label is not None:
            shown |= pictures.labels_in_slices(label, centre)
        image = _displayed(arrays["image"], own, record)
        panels.append((record["name"], pictures.channel_strips(image, own, centre, spacing, label)))
    columns = 3 if any(caption.startswith("difference, ") for caption, _ in panels) else 4
    return pictures.contact_sheet(panels, columns=columns, legend={label: names.get(label, "") for label in shown})


def _displayed(image: np.ndarray, channels: Sequence[Channel], record: Mapping[str, Any]) -> np.ndarray:
    """An MR that keeps its scan's own units is brought to 0-1000."""

    def shown(values: np.ndarray, channel: Channel) -> np.ndarray:
        if "from_scan" not in record or is_ct(channel.modality) or channel.window:
            return values
        return values * (1000 / max(float(np.percentile(values, 99.5)), 1e-12))

    return np.stack([shown(*pair) for pair in zip(image, channels, strict=True)])

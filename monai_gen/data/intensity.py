"""The intensity rule of each modality."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, model_serializer

from monai_gen.data.hounsfield import why_not_hu
from monai_gen.data.tissue import outer_zeros
from monai_gen.errors import UserError
from monai_gen.utils.modalities import is_ct

_MR_OUTPUT_SCALE = 1000.0


class Channel(BaseModel):
    """One of several contrasts. ``window`` is a fixed range in its own units, such as SUV, that becomes 0-1."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    modality: str
    window: tuple[float, float] | None = None


class IntensityRule(BaseModel):
    """How scans map to about 0-1: CT by a clipped HU window, the rest by each scan's own percentiles.

    The data check fills in the last four attributes from the training scans, unless they are given.

    Attributes:
        channels: each follows its own modality, whatever the case's is.
        shared_scale: groups of channels, by index, that keep their ratios, as colours and phases must.
        zero_background: the modalities whose scans are exactly zero outside their tissue. So are their samples.
        labels_cover_tissue: those of them whose label maps cover all tissue, and so say where the background is.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    ct_window: tuple[float, float] = (-1000.0, 1000.0)
    mr_percentiles: tuple[float, float] = (0.0, 99.5)
    channels: tuple[Channel, ...] = ()
    shared_scale: tuple[tuple[NonNegativeInt, ...], ...] = ()
    zero_background: tuple[str, ...] = ()
    labels_cover_tissue: tuple[str, ...] = ()

    @model_serializer(mode="wrap")
    def _without_unused(self, serialize: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """Caches are named after this, so an attribute that is not used must not show."""
        return {key: value for key, value in serialize(self).items() if value}

    def channels_of(self, modality: str, count: int = 1) -> list[Channel]:
        """What each channel of a scan of this modality is."""
        if len(self.channels) == count:
            return list(self.channels)
        return [Channel(name=modality if count == 1 else f"{modality} {n}", modality=modality) for n in range(count)]

    def _window(self, channel: Channel) -> tuple[float, float] | None:
        return channel.window or (self.ct_window if is_ct(channel.modality) else None)

    def _windows(self, modality: str, count: int) -> list[tuple[float, float] | None]:
        return [self._window(channel) for channel in self.channels_of(modality, count)]

    def without_ct(self, modality: str, count: int) -> list[int]:
        """The channels in which zero can mean that nothing is there. In CT it is water."""
        return [index for index, channel in enumerate(self.channels_of(modality, count)) if not is_ct(channel.modality)]

    def normalize(self, array: np.ndarray, modality: str) -> np.ndarray:
        """Scale a (C, X, Y, Z) scan. An error's message continues a sentence that starts with the file's name."""
        result, channels = np.empty(array.shape, np.float32), self.channels_of(modality, len(array))
        ranges = self._ranges(array, modality)
        for values, scaled, channel, (low, high) in zip(array, result, channels, ranges, strict=True):
            which = f"has the channel {channel.name}, which " * (len(array) > 1)
            if is_ct(channel.modality) and (cause := why_not_hu(values)):
                raise UserError(
                    f"{which}is marked as CT but runs from {values.min():.4g} to {values.max():.4g}, so it is not in "
                    f"HU. {cause}, or set --modality unknown to scale each scan by its own range."
                )
            if high <= low:
                raise UserError(
                    f"{which}is constant between the percentiles {self.mr_percentiles}. Crop it to its content."
                )
            np.divide(values - low, high - low, out=scaled, casting="same_kind")
            if self._window(channel):
                scaled.clip(0, 1, out=scaled)
            elif low < 0 and modality in self.zero_background:
                # Negative voxels would lift the background, to another level in each scan.
                scaled[outer_zeros(values)] = 0
        return result

    def _ranges(self, array: np.ndarray, modality: str) -> list[Any]:
        windows = zip(array, self._windows(modality, len(array)), strict=True)
        ranges = [window or np.percentile(values, self.mr_percentiles) for values, window in windows]
        for group in self.shared_scale:
            if members := [index for index in group if index < len(array)]:
                lows, highs = np.transpose([ranges[index] for index in members])
                for index in members:
                    ranges[index] = min(lows.min(), 0), highs.max()  # Ratios last only while zero stays zero.
        return ranges

    def bounds(self, array: np.ndarray, modality: str) -> tuple[Any, Any]:
        """What 0 and 1 stand for in a (C, X, Y, Z) scan's own units."""
        windows = self._windows(modality, len(array))
        if windows[0] and len(set(windows)) == 1:
            return windows[0]
        low, high = np.transpose(self._ranges(array, modality)).reshape(2, -1, 1, 1, 1)
        return low, high

    def clip(self, array: np.ndarray, modality: str) -> np.ndarray:
        """A decoded (C, X, Y, Z) image within what ``normalize`` can give."""
        windows = self._windows(modality, len(array))
        return np.stack([values.clip(0, 1 if window else None) for values, window in zip(array, windows, strict=True)])

    def restore(self, array: np.ndarray, modality: str) -> np.ndarray:
        """HU for CT, and its own units for a channel with a window. Others have no scale, so 0-1 becomes 0-1000."""
        if len(self.channels) != len(array):
            return _restored(array, self.ct_window if is_ct(modality) else None)
        return np.stack([_restored(*pair) for pair in zip(array, self._windows(modality, len(array)), strict=True)])


def _restored(values: np.ndarray, window: tuple[float, float] | None) -> np.ndarray:
    if window is None:
        return values.clip(0, None) * _MR_OUTPUT_SCALE
    return values.clip(0, 1) * (window[1] - window[0]) + window[0]

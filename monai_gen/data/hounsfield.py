"""Whether a scan's values can be Hounsfield units, judged by where its air and its soft tissue lie."""

from typing import Any

import numpy as np

from monai_gen.data.tissue import thinned

# Scanners pad their round field of view with a value below this, such as -2000 or -3024.
_PADDING_HU = -1100
# A smaller offset cannot be told from lungs around enhanced vessels.
_OFFSETS = np.r_[-2500:-249:10, 250:2501:10]


class _Shares:
    """The share of a scan's voxels from one value to another, for single limits or for arrays of them."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = np.sort(thinned(values), axis=None).astype(float)

    def __call__(self, low: Any, high: Any) -> Any:
        return (self.values.searchsorted(high, "right") - self.values.searchsorted(low)) / len(self.values)


def looks_like_ct(values: np.ndarray) -> bool:
    """Whether an (X, Y, Z) scan has both the air and the soft tissue of a CT in HU."""
    share = _Shares(values)
    return bool(share(-1030, -970) > 0.1 and share(-120, 120) > 0.02)


def why_not_hu(values: np.ndarray) -> str | None:
    """The cause and its fix, or None if an (X, Y, Z) scan may be in HU. It needs no air, and may be padded."""
    share = _Shares(values)
    if np.abs(np.percentile(share.values, [0.5, 99.5])).max() < 15 and np.abs(share.values).max() < 100:
        return "It seems to be normalised. Use the scan as it was before"
    if _is_bytes(share):
        return "It seems to be windowed to 8 bits. Use the scan as it was before"
    if offset := _offset(share):
        return f"Its water seems to lie near {offset} and not at 0. Subtract the offset that it was stored with"
    if _is_stretched(share):
        return "Its values are spread more widely than HU are. Undo the scaling that it was stored with"
    if _lacks_soft_tissue(share):
        return "It has too few of the values of soft tissue. Undo the offset or the scaling that it was stored with"
    return None


def _is_bytes(share: _Shares) -> bool:
    """A window piles values up at its ends, where those of a crop of soft tissue thin out."""
    low, high = share.values[[0, -1]]
    if low < 0 or high > 255:
        # Resampling overshoots both ends a little.
        return bool(low > -15 and 215 < high < 275 and share(low, 5) > 0.2)
    has_air_and_tissue = high - low > 140 and min(share(low, low + 20), share(low + 130, high)) > 0.2
    return bool(share(0, 5) > 0.01 or share(0, 12) > 0.05 or high == 255 or has_air_and_tissue)


def _offset(share: _Shares) -> int:
    """Where soft tissue lies 1000 above air, if that explains the scan better than HU do. Otherwise 0."""
    water, above_padding = _OFFSETS, np.nextafter(share.values[0], np.inf)
    air, soft = share(water - 1050, water - 940), share(water - 150, water + 250)
    between, below_air = share(water - 800, water - 250), share(above_padding, water - 1070)
    fits = (air > 0.02) & (soft > np.maximum(between, 0.05)) & (below_air < air / 20)
    # In HU, padding lies 1000 below air, and soft tissue as far below dense bone.
    has_no_air = share(-1050, -940) < air / 5
    has_fat_below_air = share(-1300, -1070) > share(-150, 250)
    is_lower = (soft > share(-150, 250)) & (has_no_air | has_fat_below_air)
    is_peak = share(water - 150, water + 150) > 2 * share(water + 150, water + 600)  # Bone's values spread widely.
    is_higher = has_no_air & is_peak & (share(np.maximum(water - 150, 250), water + 250) > soft / 2)
    fits &= np.where(water > 0, is_higher, is_lower)
    return int(np.median(water[fits]).round(-2)) if fits.any() else 0


def _is_stretched(share: _Shares) -> bool:
    """Whether air lies far below any padding, or near zero with most tissue above dense bone."""
    low = share.values[0]
    dense = share(1500, np.inf)
    return bool(share(np.nextafter(low, np.inf), -4000) > 0.05 or (low > -100 and dense > max(0.1, share(300, 1500))))


def _lacks_soft_tissue(share: _Shares) -> bool:
    """The lowest value does not count, since it may be padding."""
    low, high = share.values[[0, -1]]
    rest = share(np.nextafter(low, np.inf), high)
    if low < _PADDING_HU and (high < -300 or share(-1300, -1070) > max(share(-150, 250), rest / 5)):
        return True
    if 0 <= low <= 20 and share(0, 20) > 0.05 and share(250, high) > 0.6 * share(20, high):  # As MR is.
        return True
    return bool(not _PADDING_HU <= low < -900 and share(max(800, low), high) > 0.8 * rest > 0)

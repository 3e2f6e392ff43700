"""Modality names, their class codes, and the intensity rule of each."""

import re
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from monai_gen.errors import UserError, suggestion

# MAISI's codes, which new models share. 0 is also the null class of guidance.
MODALITY_CODES = {
    "unknown": 0,
    "ct": 1,
    "ct_wo_contrast": 2,
    "ct_contrast": 3,
    "mri": 8,
    "mri_t1": 9,
    "mri_t2": 10,
    "mri_flair": 11,
    "mri_pd": 12,
    "mri_dwi": 13,
    "mri_adc": 14,
    "mri_ssfp": 15,
    "mri_mra": 16,
    "mri_t1c": 17,
    "mri_swi": 20,
    "mri_t1_skull_stripped": 29,
    "mri_t2_skull_stripped": 30,
    "mri_flair_skull_stripped": 31,
    "mri_swi_skull_stripped": 32,
    "mri_mra_skull_stripped": 33,
}
_SPELLINGS = {"mr": "mri", "t1w": "t1", "t2w": "t2", "t1gd": "t1c", "t1ce": "t1c"}
_MR_OUTPUT_SCALE = 1000.0


def modality_name(text: str) -> str:
    """Our name for a modality as people write it: ``CT``, ``MR``, ``T1w``, ``FLAIR``."""
    name = "_".join(_SPELLINGS.get(word, word) for word in re.findall(r"[a-z0-9]+", text.lower()))
    for candidate in (name, f"mri_{name}"):
        if candidate in MODALITY_CODES:
            return candidate
    raise UserError(
        f"The modality '{text}' is not known.{suggestion(name, MODALITY_CODES)} Set --modality to one of: "
        f"{', '.join(MODALITY_CODES)}. 'unknown' scales any other kind of scan as MR is scaled."
    )


def is_ct(modality: str) -> bool:
    return modality.partition("_")[0] == "ct"


class IntensityRule(BaseModel):
    """How scans map to about 0-1: CT by a clipped HU window, the rest by each channel's own percentiles."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    ct_window: tuple[float, float] = (-1000.0, 1000.0)
    mr_percentiles: tuple[float, float] = (0.0, 99.5)

    def normalize(self, array: np.ndarray, modality: str) -> np.ndarray:
        """Scale a (C, X, Y, Z) scan. An error's message continues a sentence that starts with the file's name."""
        if is_ct(modality):
            if array.min() >= 0 and array.max() <= 255 or array.max() - array.min() < 50:
                raise UserError(
                    f"is marked as CT but runs from {array.min():.4g} to {array.max():.4g}, so it is not in HU. "
                    "Use the unscaled scan, or correct the modality."
                )
            low, high = self.ct_window
            return ((array - low) / (high - low)).clip(0, 1).astype(np.float32, copy=False)
        lows, highs = self.bounds(array, modality)
        if (highs <= lows).any():
            raise UserError(f"is constant between the percentiles {self.mr_percentiles}. Crop it to its content.")
        return ((array - lows) / (highs - lows)).astype(np.float32, copy=False)

    def bounds(self, array: np.ndarray, modality: str) -> tuple[Any, Any]:
        """What 0 and 1 stand for in a (C, X, Y, Z) scan's own units."""
        low, high = (
            self.ct_window
            if is_ct(modality)
            else np.percentile(array, self.mr_percentiles, axis=(1, 2, 3), keepdims=True)
        )
        return low, high

    def restore(self, array: np.ndarray, modality: str) -> np.ndarray:
        """HU for CT. Other scans have no absolute scale, so 0-1 becomes 0-1000."""
        if is_ct(modality):
            low, high = self.ct_window
            return array.clip(0, 1) * (high - low) + low
        return array.clip(0, None) * _MR_OUTPUT_SCALE

"""Modality names and their class codes."""

import re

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
    # Ours. A `multimodal` case has channels of several kinds, such as PET beside CT.
    "pet": 64,
    "multimodal": 65,
}
_SPELLINGS = {
    "pet": ("pt", "suv"),
    "mri": ("mr",),
    "t1": ("t1w", "t1n"),
    "t1c": ("t1gd", "t1ce", "t1wce", "cet1"),
    "t2": ("t2w", "hrt2"),
    "flair": ("t2f", "t2flair"),
    "pd": ("pdw",),
}
_WORDS = {spelling: word for word, spellings in _SPELLINGS.items() for spelling in spellings}


def modality_name(text: str) -> str:
    """Our name for a modality as people write it: ``CT``, ``MR``, ``T1w``, ``FLAIR``."""
    name = "_".join(_WORDS.get(word, word) for word in re.findall(r"[a-z0-9]+", text.lower()))
    name = name.replace("t2_flair", "flair").replace("t1_ce", "t1c").replace("t1_gd", "t1c")
    for candidate in (name, f"mri_{name}"):
        if candidate in MODALITY_CODES:
            return candidate
    raise UserError(
        f"The modality '{text}' is not known.{suggestion(name, MODALITY_CODES)} Set --modality to one of: "
        f"{', '.join(MODALITY_CODES)}. 'unknown' scales any other kind of scan as MR is scaled."
    )


def is_ct(modality: str) -> bool:
    return modality.partition("_")[0] == "ct"

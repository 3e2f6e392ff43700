"""Black-and-white masks, whose white is 1 in some files and 255 in others."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from monai_gen.data.io.bitmaps import is_bitmap, is_one_bit
from monai_gen.data.io.formats import read_label
from monai_gen.data.labels.masks import Masks
from monai_gen.data.volume import present_labels
from monai_gen.errors import UserError, brief

_WHITES = {1, 255}


def with_one_white(all_masks: Sequence[Masks], names: Mapping[int, str]) -> list[Masks]:
    """Where 1-bit pictures are mixed with black-and-white 8-bit ones, white is 1 in all, or 255 if that is named."""
    pictures = {masks.path for masks in all_masks if masks.is_one_map and is_bitmap(masks.path)}
    deeper = sorted(path for path in pictures if not is_one_bit(path))
    if len(deeper) in (0, len(pictures)) or names.keys() >= _WHITES:
        return list(all_masks)
    if {label for path in deeper for label in _labels_in(path)} - _WHITES != {0}:
        return list(all_masks)
    return [
        replace(masks, white=255 if 255 in names else 1) if masks.path in pictures else masks for masks in all_masks
    ]


def _labels_in(path: Path) -> list[int]:
    with suppress(UserError):  # The data check names it.
        return present_labels(read_label(path).array)
    return []


def white_problems(labels: Mapping[str, Sequence[int]], names: Mapping[int, str]) -> list[str]:
    """From the ``labels`` of each case. Only the user knows if 1 and 255 are one structure in other kinds of file."""
    kinds = {frozenset(own) - {0} for own in labels.values()} - {frozenset()}
    if kinds != {frozenset([white]) for white in _WHITES} or names.keys() >= _WHITES:
        return []
    ones, others = (brief([name for name, own in labels.items() if white in own], 3) for white in (1, 255))
    return [
        f"The masks are binary, but some have 1 ({ones}) and others 255 ({others}). If that is the same structure, "
        "save all with one value. Otherwise name both labels with --label_names."
    ]

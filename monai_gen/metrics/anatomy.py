"""Whether generated masks have the sizes, pieces and neighbours of real ones."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from monai_gen.data.labels.anatomy import FEWEST_SHARING, Norm, mask_facts, norms_of
from monai_gen.data.volume import Volume

_TITLES = {"size": "Volume of {0}, in mL", "pieces": "Pieces of {0}", "contact": "Share of {0}'s surface against {1}"}
# A smaller mean share of a surface is not listed.
_LEAST_CONTACT = 0.001


class MaskFigure(NamedTuple):
    """A mean and a standard deviation on each side. ``kind`` is ``presence``, ``size``, ``pieces`` or ``contact``."""

    kind: str
    title: str
    real: float
    real_deviation: float
    generated: float
    generated_deviation: float


def _summary(masks: Iterable[Volume]) -> tuple[dict[tuple, Norm], int]:
    facts = [mask_facts(mask.array[0], mask.spacing) for mask in masks]
    return {norm[:3]: norm for norm in norms_of(facts)}, len(facts)


def compare_masks(real: Iterable[Volume], generated: Iterable[Volume], names: Mapping[int, str]) -> list[MaskFigure]:
    """For each label: how often it occurs and, where it does, its volume, its pieces and what covers its surface.

    The figures can be shared. A label in fewer than five real masks is left out, and a contact in fewer counts as none.
    """
    (ours, num_real), (theirs, num_generated) = _summary(real), _summary(generated)
    ours = {key: norm for key, norm in ours.items() if norm.num_masks >= FEWEST_SHARING}
    keys = sorted({*ours, *theirs}, key=lambda key: (key[1], list(_TITLES).index(key[0]), key[2]))
    figures = []
    for kind, label, other in (key for key in keys if ("size", key[1], 0) in ours):
        words = [names.get(value, f"label {value}" if value else "background") for value in (label, other)]
        nothing = Norm(kind, label, other, 0.0, 0.0, 0)
        a, b = (side.get((kind, label, other), nothing) for side in (ours, theirs))
        if kind == "size":
            shares = a.num_masks / num_real, b.num_masks / max(num_generated, 1)
            values = [value for share in shares for value in (share, math.sqrt(share * (1 - share)))]
            figures.append(MaskFigure("presence", f"Share of masks with {words[0]}", *values))
        if kind != "contact" or max(a.mean, b.mean) >= _LEAST_CONTACT:
            figures.append(MaskFigure(kind, _TITLES[kind].format(*words), a.mean, a.deviation, b.mean, b.deviation))
    return figures

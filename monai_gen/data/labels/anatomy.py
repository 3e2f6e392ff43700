"""The sizes, pieces and neighbours of the labels in a mask, and what is usual for them in a set of masks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import ndimage

# A figure that rests on fewer masks or patients tells of those.
FEWEST_SHARING = 5
# Slices that lie this many pixels apart are no neighbours.
_THICK = 3
# A value is unusual beyond this many deviations, and this much more.
_DEVIATIONS, _SLACK = 3, {"pieces": 0.5, "contact": 0.01}

Kind = Literal["size", "pieces", "contact"]
# By (kind, label, other label or 0): millilitres, a count, or the share of the label's surface that the other covers.
MaskFacts = dict[tuple[Kind, int, int], float]


class Norm(NamedTuple):
    """One fact over the masks that have its label. It is above zero in ``num_masks`` of them."""

    kind: Kind
    label: int
    other: int
    mean: float
    deviation: float
    num_masks: int


def thick_axes(shape: Sequence[int], spacing: Sequence[float]) -> list[bool]:
    finest = min((own for own, size in zip(spacing, shape, strict=True) if size > 1), default=1.0)
    return [size == 1 or own > _THICK * finest for own, size in zip(spacing, shape, strict=True)]


def mask_facts(label: np.ndarray, spacing: Sequence[float]) -> MaskFacts:
    """Of an (X, Y, Z) label map. In a stack of thick slices, labels touch only within a slice."""
    facts: MaskFacts = {}
    for value, box in enumerate(ndimage.find_objects(label), start=1):
        if box is None:
            continue
        region = label[tuple(slice(max(axis.start - 1, 0), axis.stop + 1) for axis in box)]
        inside, around = region == value, Counter[int]()
        facts["size", value, 0] = float(inside.sum() * np.prod(spacing) / 1000)
        facts["pieces", value, 0] = ndimage.label(inside, np.ones((3, 3, 3)))[1]
        for axis in np.flatnonzero(np.logical_not(thick_axes(label.shape, spacing))):
            lines, own = np.moveaxis(region, axis, 0), np.moveaxis(inside, axis, 0)
            around.update(lines[1:][own[:-1] & ~own[1:]].tolist() + lines[:-1][own[1:] & ~own[:-1]].tolist())
        facts |= {("contact", value, other): faces / around.total() for other, faces in around.items()}
    return facts


def norms_of(masks: Iterable[MaskFacts]) -> list[Norm]:
    found = defaultdict[tuple[Kind, int, int], list[float]](list)
    for facts in masks:
        for key, value in facts.items():
            found[key].append(value)
    norms = []
    for (kind, label, other), values in sorted(found.items()):
        every = np.pad(values, (0, len(found["size", label, 0]) - len(values)))
        norms.append(Norm(kind, label, other, round(float(every.mean()), 4), round(float(every.std()), 4), len(values)))
    return norms


def oddness(facts: MaskFacts, norms: Sequence[Norm]) -> float:
    """How far a mask's pieces and neighbours lie outside what is usual. It is 0 for a mask like the real ones."""
    usual = {norm[:3]: (norm.mean, norm.deviation) for norm in norms}
    judged = {norm.label for norm in norms if ("size", norm.label, 0) in facts}
    total = 0.0
    for key in sorted(key for key in {*facts, *usual} if key[0] in _SLACK and key[1] in judged):
        mean, deviation = usual.get(key, (0, 0))
        total += max(abs(facts.get(key, 0) - mean) / (_DEVIATIONS * deviation + _SLACK[key[0]]) - 1, 0)
    return total

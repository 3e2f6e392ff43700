"""What a model stores of its training lesions: means and spreads over patients, and no lesion's shape or voxels."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

_Number = Annotated[float, Field(ge=-1e6, le=1e6)]
_Positive = Annotated[float, Field(gt=0, le=1e12)]
_Share = Annotated[float, Field(ge=0, le=1)]
# The expected spread counts as much as this many patients, so that a few of them do not narrow the range.
_PRIOR_PATIENTS = 2
_FARTHEST = 2


def _quantile(values: np.ndarray, weights: np.ndarray, share: float) -> float:
    order = values.argsort()
    return float(values[order[(weights[order].cumsum() / weights.sum()).searchsorted(share)]])


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Spread(_Stored):
    """A normal distribution that ends two deviations from its mean."""

    mean: _Number
    deviation: Annotated[float, Field(ge=0, le=1e6)]

    @classmethod
    def fit(cls, values: Sequence[float] | np.ndarray, weights: np.ndarray, expected: float) -> Self:
        """Each patient's ``weights`` sum to 1. ``expected`` is the deviation that is assumed before any is seen."""
        # One odd lesion, such as a calcified one, must not set the range.
        middle = _quantile(np.asarray(values), weights, 0.5)
        usual = _quantile(abs(np.subtract(values, middle)), weights, 0.6)
        values = np.clip(values, *middle + np.array([-3, 3]) * max(usual, expected))
        mean, patients = np.average(values, weights=weights), weights.sum()
        squares = (weights * np.square(np.subtract(values, mean))).sum() + _PRIOR_PATIENTS * expected**2
        deviation = np.sqrt(squares / (max(patients - 1, 0) + _PRIOR_PATIENTS))
        return cls(mean=round(float(mean), 4), deviation=round(float(deviation), 4))

    def at(self, deviations: float) -> float:
        return self.mean + self.deviation * float(np.clip(deviations, -_FARTHEST, _FARTHEST))

    def draw(self, rng: np.random.Generator) -> float:
        return self.at(rng.normal())


class Tissue(_Stored):
    """A score of the healthy tissue around lesions, from a scan's intensities at ``scale_mm``. Above 0 is like it."""

    scale_mm: _Positive
    weights: list[_Number]
    offset: _Number


class Border(_Stored):
    """How lesions lie against one neighbour of their host: where they begin, and whether they spread along it."""

    attraction: _Number
    pull: Spread


class Shape(_Stored):
    """Counts, volumes in cubic mm and ``stretch`` are logarithms.

    Attributes:
        largest, further: the volume of a scan's largest lesion and of its others, in a host of ``host_volume``.
        stretch: the extent across the slices over that within them.
        roughness: how far the outline wanders, in radii.
        borders: by the neighbour's label.
    """

    count: Spread
    largest: Spread
    further: Spread
    host_volume: _Positive
    stretch: Spread
    roughness: Spread
    borders: dict[NonNegativeInt, Border]


class Layer(_Stored):
    """A label that nests in the one before it.

    Attributes:
        chance: the share of lesions that have it.
        share: the logit of its part of their volume.
        weights: how it follows the depth in the lesion, and then each of the host's borders.
        contrast: against the label around it, for each channel.
    """

    label: PositiveInt
    chance: _Share
    share: Spread
    weights: list[_Number]
    contrast: list[Spread]


class Look(_Stored):
    """Lists have an entry for each channel, in the units that ``Host.unit`` gives.

    Attributes:
        contrast: against a healthy host whose intensity is ``level``.
        anchoring: how far a lesion keeps its own intensity in a host of another. It is 0 except in CT.
        core: how much brighter the middle is than the rim.
        mottling, mottle_mm: the deviation of the coarse texture, and its width.
        grain: the fine texture over the host's.
        edge_mm: the blur of the outline.
        visibility, spill: the usual values of the two measures that a new lesion is checked by.
    """

    contrast: list[Spread]
    level: list[_Number]
    anchoring: list[_Share]
    core: list[Spread]
    mottling: list[_Number]
    mottle_mm: _Positive
    grain: list[_Number]
    edge_mm: _Positive
    visibility: _Number
    spill: _Share


class LesionKind(_Stored):
    """A lesion label with those that nest in it.

    Attributes:
        frequency: the share of the scans with lesions that have this kind.
        hosts: the share that lies in each label. It is empty if they lie in unlabelled tissue.
    """

    label: PositiveInt
    frequency: Annotated[float, Field(gt=0, le=1)]
    hosts: dict[PositiveInt, _Positive]
    tissue: Tissue
    shape: Shape
    look: Look
    layers: list[Layer]

    @property
    def labels(self) -> list[int]:
        return [self.label, *(layer.label for layer in self.layers)]

    @model_validator(mode="after")
    def _has_matching_lists(self) -> Self:
        look = self.look
        lists: list[list[Any]] = [look.level, look.anchoring, look.core, look.mottling, look.grain]
        lists += [layer.contrast for layer in self.layers]
        if {len(own) for own in lists} != {len(look.contrast)} or len(self.tissue.weights) != 6 * len(look.grain) + 2:
            raise ValueError("a lesion's lists must all be for one number of channels")
        if any(len(layer.weights) != 1 + len(self.shape.borders) for layer in self.layers):
            raise ValueError("a layer needs a weight for the depth, and one for each border")
        return self


class LesionProfile(_Stored):
    """With ``spatial_dims`` 2, nothing is blurred from one slice into the next."""

    kinds: Annotated[list[LesionKind], Field(min_length=1)]
    spatial_dims: Literal[2, 3] = 3

    @property
    def labels(self) -> list[int]:
        return [label for kind in self.kinds for label in kind.labels]

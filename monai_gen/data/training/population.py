"""The sizes, covariates and grids of a cohort, as a distribution that holds no patient's own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator
from scipy.interpolate import make_interp_spline
from scipy.special import ndtr, ndtri

from monai_gen.data.labels.anatomy import FEWEST_SHARING
from monai_gen.data.training.covariates import MOST_NUMBERED_CLASSES, Covariate
from monai_gen.errors import UserError

ABSENT = -1.0
_MOST_GROUPS, _MOST_FACTORS = 10, 32
_FURTHEST_SCORE = 2.5
# Each column keeps this much variance of its own, so that any of them can be given.
_LEAST_OWN = 0.01
_NEARLY_ALL = 0.9

Share = Annotated[float, Field(ge=0, le=1)]


def factor_loadings(scores: np.ndarray, most: int) -> list[list[float]]:
    """Each column's weights on the strongest factors. With a factor for each row, they would give the rows back."""
    scores = (scores - scores.mean(0)) / np.maximum(scores.std(0), 1e-6)
    _, strengths, factors = np.linalg.svd(scores / np.sqrt(len(scores)), full_matrices=False)
    loadings = (factors.T * strengths)[:, : min(len(scores) // FEWEST_SHARING, most)]
    # A factor's sign is arbitrary, and differs between builds of NumPy.
    return (loadings * np.where(loadings.round(3).sum(0) < 0, -1, 1)).round(3).tolist()


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class _Size(_Frozen):
    """A rank from 0 to 1 among the cases that have a label. Those that lack it come lowest."""

    absent: Share

    def scores(self, size: float | None) -> list[float]:
        rank = self.absent + (1 - self.absent) * (0.5 if size is None else size)
        return [-2 * _FURTHEST_SCORE if size == ABSENT else float(np.clip(ndtri(rank), -3, 3))]

    def value(self, score: float) -> float:
        rank = float(ndtr(score))
        return ABSENT if rank <= self.absent else round((rank - self.absent) / (1 - self.absent), 6)


class _Number(_Frozen):
    """The means of equal groups of the sorted values, each of five patients or more."""

    means: list[FiniteFloat] = Field(min_length=1)

    @classmethod
    def fit(cls, values: Sequence[float | None], patients: Sequence[str]) -> "_Number":
        """One value of each patient counts, so that nobody's many scans fill a group."""
        by_patient = defaultdict[str, list[float]](list)
        for value, patient in zip(values, patients, strict=True):
            if value is not None:
                by_patient[patient].append(value)
        chosen = sorted(own[turn % len(own)] for turn, own in enumerate(by_patient.values()))
        groups = np.array_split(chosen, np.clip(len(chosen) // FEWEST_SHARING, 1, _MOST_GROUPS))
        return cls(means=[float(f"{group.mean():.6g}") for group in groups])

    @property
    def _knots(self) -> np.ndarray:
        """The mean of a standard normal score in each group."""
        edges = ndtri(np.linspace(0, 1, len(self.means) + 1))
        return -np.diff(np.exp(-(edges**2) / 2)) * len(self.means) / np.sqrt(2 * np.pi)

    def scores(self, value: float | None) -> list[float]:
        distinct, groups = np.unique(self.means, return_inverse=True)
        if value is None or len(distinct) == 1:
            return [0.0]
        line = make_interp_spline(distinct, np.bincount(groups, self._knots) / np.bincount(groups), k=1)
        return [float(np.clip(line(value), -_FURTHEST_SCORE, _FURTHEST_SCORE))]

    def value(self, score: float) -> float:
        if len(self.means) == 1:
            return self.means[0]
        value = float(
            make_interp_spline(self._knots, self.means, k=1)(np.clip(score, -_FURTHEST_SCORE, _FURTHEST_SCORE))
        )
        return max(value, self.means[0] / 2) if self.means[0] >= 0 else value


class _Category(_Frozen):
    """The share of each category that five patients or more have."""

    shares: dict[str, Annotated[float, Field(gt=0, le=1)]] = Field(min_length=1)

    @property
    def _spread(self) -> tuple[np.ndarray, np.ndarray]:
        shares = np.array([self.shares[name] for name in sorted(self.shares)])
        return shares, np.sqrt(np.maximum(shares * (1 - shares), 1e-6))

    def scores(self, name: str | None) -> list[float]:
        shares, deviations = self._spread
        has = shares if name is None else np.equal(sorted(self.shares), name)
        return ((has - shares) / deviations).tolist()

    def drawn(self, mean: np.ndarray, chance: float) -> str:
        shares, deviations = self._spread
        odds = np.maximum(shares + deviations * mean, 1e-6).cumsum()
        return sorted(self.shares)[odds.searchsorted(chance * odds[-1])]


def _fitted_covariate(column: str, values: Sequence[str], patients: Sequence[str], categorical: bool) -> Any:
    """None if too few patients share anything of it."""
    known = [(value, patient) for value, patient in zip(values, patients, strict=True) if value]
    if len({patient for _, patient in known}) < FEWEST_SHARING:
        return None
    covariate = Covariate.fit(column, [value for value, _ in known], categorical=categorical)
    classes = defaultdict[str, list[str]](list)
    for value, patient in known:
        classes[value.casefold() if covariate.categories else f"{covariate.as_target(value):.12g}"].append(patient)
    common = {name: len(own) for name, own in classes.items() if len(set(own)) >= FEWEST_SHARING}
    if covariate.categories or (common and len(classes) <= MOST_NUMBERED_CLASSES):
        shares = {name: round(count / sum(common.values()), 5) for name, count in common.items()}
        return _Category(shares=shares) if shares else None
    return _Number.fit([covariate.as_target(value) if value else None for value in values], patients)


class Traits(NamedTuple):
    """One case. ``box`` is the size in mm of the box around its labels, and ``field`` that of its scan.

    ``place`` is the share of the room around the box that lies before it. An empty mask has no box and no place.
    """

    sizes: Sequence[float]
    covariates: Mapping[str, str]
    box: Sequence[Any]
    field: Sequence[float]
    place: Sequence[Any]


class Population(_Frozen):
    """A Gaussian copula over the ``Traits`` of cases, from which new ones are drawn.

    Attributes:
        geometry: the box, the field and the place, along each axis.
        fills: the axes along which the labels nearly always reach both ends of the scan.
        loadings: for each score of each trait, its weights on the factors that all share.
    """

    sizes: list[_Size]
    covariates: dict[str, _Number | _Category]
    geometry: list[_Number] = Field(min_length=9, max_length=9)
    fills: tuple[bool, bool, bool]
    loadings: list[list[FiniteFloat]] = []

    @model_validator(mode="after")
    def _is_a_table(self) -> "Population":
        if self.loadings and (len(self.loadings) != sum(self._widths) or len(set(map(len, self.loadings))) > 1):
            raise ValueError("loadings needs one row for each score, all of one length")
        return self

    @classmethod
    def fit(cls, cases: Sequence[Traits], patients: Sequence[str], categorical: Sequence[str] = ()) -> "Population":
        """``patients`` has each case's patient."""
        geometry = zip(*([*case.box, *case.field, *case.place] for case in cases), strict=True)
        covariates = {
            column: _fitted_covariate(
                column, [case.covariates[column] for case in cases], patients, column in categorical
            )
            for column in cases[0].covariates
        }
        absent = np.mean([np.equal(case.sizes, ABSENT) for case in cases], axis=0).round(5)
        apart = cls(
            sizes=[_Size(absent=share) for share in absent],
            covariates={column: fitted for column, fitted in covariates.items() if fitted},
            geometry=[_Number.fit(column, patients) for column in geometry],
            fills=(np.mean([np.equal(case.box, case.field) for case in cases], axis=0) >= _NEARLY_ALL).tolist(),
        )
        scores = np.array([apart.scores(case) for case in cases])
        most = min(len(set(patients)) // FEWEST_SHARING, _MOST_FACTORS)
        return apart.model_copy(update={"loadings": factor_loadings(scores, most)})

    @property
    def _parts(self) -> list[Any]:
        return [*self.sizes, *(self.covariates[column] for column in sorted(self.covariates)), *self.geometry]

    @property
    def _widths(self) -> list[int]:
        return [len(part.scores(None)) for part in self._parts]

    def _read(self, covariates: Mapping[str, str]) -> list[Any]:
        """A number or a category for each covariate, or None where it is missing or rare."""
        values: dict[str, Any] = dict.fromkeys(sorted(self.covariates))
        for column in (column for column in values if covariates.get(column)):
            names = sorted(getattr(self.covariates[column], "shares", ()))
            with suppress(UserError):
                number = Covariate(column, categories=names).read(covariates[column])
                values[column] = names[int(number)] if names else number
        return list(values.values())

    def scores(self, case: Traits) -> list[float]:
        values = [*case.sizes, *self._read(case.covariates), *case.box, *case.field, *case.place]
        return [score for part, value in zip(self._parts, values, strict=True) for score in part.scores(value)]

    def context(self, case: Traits) -> list[float]:
        """What a denoiser is told of a case: the scores of its sizes, its covariates and its box."""
        return self.scores(case)[: -len(case.field) - len(case.place)]

    def draw(self, generator: np.random.Generator, sizes: Mapping[int, float], covariates: Mapping[str, str]) -> Traits:
        """A new case that suits these sizes, by their place, and these covariates."""
        parts, count = self._parts, len(self.sizes)
        values: list[Any] = [*map(sizes.get, range(count)), *self._read(covariates), *[None] * len(self.geometry)]
        columns = np.split(np.arange(sum(self._widths)), np.cumsum(self._widths)[:-1])
        loadings = np.array(self.loadings, ndmin=2)
        covariance = loadings @ loadings.T + np.diag(np.maximum(1 - np.square(loadings).sum(1), _LEAST_OWN))
        mean, chances = np.zeros(len(covariance)), generator.random(len(parts))
        # Each is drawn given those before it: first what was asked for, and then the categories.
        for n in sorted(range(len(parts)), key=lambda n: (values[n] is None, not isinstance(parts[n], _Category))):
            part, own = parts[n], columns[n]
            if values[n] is None and isinstance(part, _Category):
                values[n] = part.drawn(mean[own], chances[n])
            if values[n] is None:
                scores = mean[own] + np.sqrt(covariance[own, own]) * ndtri(chances[n])
                values[n] = part.value(scores[0])
            else:
                scores = np.clip(part.scores(values[n]), -_FURTHEST_SCORE, None)
            gain = np.linalg.solve(covariance[np.ix_(own, own)], covariance[own]).T
            mean, covariance = mean + gain @ (scores - mean[own]), covariance - gain @ covariance[own]
        box, field, place = np.reshape(values[-len(self.geometry) :], (3, 3))
        drawn = zip(sorted(self.covariates), values[count:], strict=False)
        fields = {name: covariates.get(name) or (x if isinstance(x, str) else f"{x:.6g}") for name, x in drawn}
        box = np.where(self.fills, field, np.minimum(box, field))
        return Traits(values[:count], fields, box.tolist(), field.tolist(), place.clip(0, 1).tolist())

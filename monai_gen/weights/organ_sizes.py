"""The sizes of organs in a cohort, for the mask models of formats 1 to 3, which stored each patient's own."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator
from scipy import stats

from monai_gen.data.training.population import ABSENT, factor_loadings

_MAX_FACTORS = 8


class SizeDistribution(BaseModel):
    """A Gaussian copula. Sizes are ranks in the cohort, so each is uniform on 0-1 and only their dependence is fitted.

    Attributes:
        absent: for each label, the share of cases that lack it.
        loadings: for each label, its weights on the few factors that all labels share.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    absent: list[Annotated[float, Field(ge=0, le=1)]]
    loadings: list[list[FiniteFloat]]

    @model_validator(mode="after")
    def _is_a_table(self) -> "SizeDistribution":
        if len(self.loadings) != len(self.absent) or len({len(row) for row in self.loadings}) > 1:
            raise ValueError("loadings needs one row for each label, all of one length")
        return self

    @classmethod
    def fit(cls, cases: Sequence[Sequence[float]]) -> "SizeDistribution":
        """``cases`` has a row of sizes for each case, with -1 for a label that it lacks."""
        sizes = np.array(cases, dtype=float)
        scores = stats.norm.ppf(stats.rankdata(sizes, axis=0) / (len(sizes) + 1))
        return cls(absent=(sizes == ABSENT).mean(0).round(5).tolist(), loadings=factor_loadings(scores, _MAX_FACTORS))

    def draw(self, generator: np.random.Generator) -> list[float]:
        """The sizes of one new case."""
        loadings = np.array(self.loadings, ndmin=2)
        own = np.sqrt(np.maximum(1 - np.square(loadings).sum(1), 0))
        scores = loadings @ generator.normal(size=loadings.shape[1]) + own * generator.normal(size=len(own))
        return [
            ABSENT if rank <= absent else round((rank - absent) / (1 - absent), 6)
            for rank, absent in zip(stats.norm.cdf(scores).tolist(), self.absent, strict=False)
        ]

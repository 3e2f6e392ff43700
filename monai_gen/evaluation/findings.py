"""What a measure hands to the report."""

from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from PIL.Image import Image

from monai_gen.evaluation.page import Chart
from monai_gen.evaluation.scans import ScanSet
from monai_gen.evaluation.study import Study
from monai_gen.metrics.intervals import Estimate


class LeftOut(Exception):
    """A measure cannot run. The message says why, and what would let it."""


def require(least: int, **sets: ScanSet) -> None:
    """Leave the measure out unless each set, named by its keyword, has this many scans."""
    for name, scans in sets.items():
        if len(scans) < least:
            raise LeftOut(f"It needs at least {least} {name.replace('_', ' ')}, and has {len(scans)}.")


@dataclass(frozen=True)
class Figure:
    """``value`` is the measure on the samples, and ``real`` the same measure with real scans in their place."""

    title: str
    value: Estimate | None
    real: Estimate | None


@dataclass
class Finding:
    """What one measure found, as the report shows it.

    Args:
        method: a paragraph that says how to read the figures.
        figures: each ``Figure`` by its key in ``report.json``.
        columns: the headings over the figures' two values.
        protocol: plain values that say how it was measured.
        details: further plain values for ``report.json``.
        chart: lines to draw under the figures.
        pictures: rows of pictures, each with its caption.
        warnings: sentences for the top of the report.

    Example::

        figure = Figure("Lesions in a scan", value=mean_of([2, 3, 1]), real=mean_of([2, 2, 4]))
        Finding("The number of connected lesions in each mask.", {"lesions": figure})
    """

    method: str
    figures: dict[str, Figure] = field(default_factory=dict)
    columns: tuple[str, str] = ("Synthetic", "Real")
    protocol: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    chart: Chart | None = None
    pictures: list[list[tuple[str, Image]]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def summary(self, question: str) -> dict[str, Any]:
        """The figures and their method as plain values, without the details, which may name a case."""
        return {
            "question": question,
            "method": self.method,
            "columns": dict(zip(("value", "real"), self.columns, strict=True)),
            "figures": {key: asdict(figure) for key, figure in self.figures.items()},
        }


class Measure(Protocol):
    """One part of the report. Every rank calls it."""

    question: str

    def __call__(self, study: Study) -> Finding: ...

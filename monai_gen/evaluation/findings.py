"""What a measure hands to the report."""

from dataclasses import dataclass, field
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
    """``method`` says how to read the figures. ``protocol`` and ``details`` hold plain values for ``report.json``."""

    method: str
    figures: dict[str, Figure] = field(default_factory=dict)
    columns: tuple[str, str] = ("Synthetic", "Real")
    protocol: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    chart: Chart | None = None
    pictures: list[list[tuple[str, Image]]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Measure(Protocol):
    """One part of the report. Every rank calls it."""

    question: str

    def __call__(self, study: Study) -> Finding: ...

"""The page that every report is written as: one HTML file, with no script and no outside resource."""

import base64
import importlib.resources
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined, Template
from PIL.Image import Image

from monai_gen.metrics.intervals import Estimate
from monai_gen.utils.output_folder import OutputFolder

# The chart's plotting area, in the units of the template's viewBox.
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 440, 10, 200


@dataclass(frozen=True)
class Chart:
    """Named lines of (x, y) points."""

    x_label: str
    y_label: str
    lines: dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class Section:
    """A paragraph with its table. Each of ``rows`` is a title and a cell for each column. Pictures have captions."""

    heading: str
    text: str = ""
    columns: Sequence[str] = ()
    rows: Sequence[tuple[str, Sequence[Estimate | str | None]]] = ()
    chart: Chart | None = None
    pictures: Sequence[Sequence[tuple[str, Image]]] = ()


@dataclass(frozen=True)
class Page:
    """``notice`` says what patient data the report holds. ``protocol`` has plain values, which are shown as words."""

    title: str
    verdict: Sequence[str]
    summary: str
    sections: Sequence[Section]
    notice: str = ""
    warnings: Sequence[str] = ()
    protocol: Mapping[str, Any] = field(default_factory=dict)


def write_report(output_dir: Path, name: str, content: Mapping[str, Any], page: Page) -> None:
    """Write ``NAME.json`` and ``NAME.html``. Every value on the page is escaped, so names stay text."""
    folder, html = OutputFolder(output_dir, keep_aside=True), _template().render(page=page)
    with folder.turn():
        folder.write_json(f"{name}.json", content)
        folder.write_bytes(f"{name}.html", html.encode(errors="replace"))


def written(estimate: Estimate | None) -> str:
    if estimate is None:
        return "no scans"
    digits = 3 if max(abs(own or 0) for own in (estimate.value, estimate.low, estimate.high)) < 10 else 1
    if estimate.low is None or estimate.high is None:
        return f"{estimate.value:.{digits}f} (too few for an interval)"
    return f"{estimate.value:.{digits}f} ({estimate.low:.{digits}f} to {estimate.high:.{digits}f})"


def _in_words(value: Any, nested: bool = False) -> str:
    if isinstance(value, Mapping):
        given = {key: own for key, own in value.items() if own not in (None, [], (), {})}
        text = "; ".join(f"{str(key).replace('_', ' ')}: {_in_words(own, True)}" for key, own in given.items())
        return f"({text})" if nested else text or "none"
    if isinstance(value, list | tuple):
        return ", ".join(_in_words(own, True) for own in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _data_url(picture: Image) -> str:
    stream = io.BytesIO()
    picture.save(stream, "PNG")
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()


def _plotted(chart: Chart) -> dict[str, Any]:
    """Each line's points and each axis's ticks, in the page's units."""
    points = np.array([point for line in chart.lines.values() for point in line]).reshape(-1, 2)
    low, high = points.min(0), np.maximum(points.max(0), points.min(0) + 1e-6)

    def place(point: Any) -> np.ndarray:
        return (np.subtract(point, low) / (high - low) * (_RIGHT - _LEFT, _TOP - _BOTTOM) + (_LEFT, _BOTTOM)).round(1)

    return {
        "lines": {name: " ".join("{},{}".format(*place(p)) for p in line) for name, line in chart.lines.items()},
        "ticks": [(*place(tick), *(f"{value:.2f}" for value in tick)) for tick in np.linspace(low, high, 5)],
    }


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"written": written, "data_url": _data_url, "plotted": _plotted, "in_words": _in_words}
    return environment.from_string(importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8"))

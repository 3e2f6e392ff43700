"""The report as one HTML file, with no script and no outside resource."""

import base64
import importlib.resources
import io
import json
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined, Template
from PIL.Image import Image

from monai_gen.evaluation.findings import Chart, Finding
from monai_gen.metrics.intervals import Estimate

# The chart's plotting area, in the units of the template's viewBox.
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 440, 10, 200


def _number(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 10 else f"{value:.1f}"


def written(estimate: Estimate | None) -> str:
    if estimate is None:
        return "no scans"
    if estimate.low is None or estimate.high is None:
        return f"{_number(estimate.value)} (too few for an interval)"
    return f"{_number(estimate.value)} ({_number(estimate.low)} to {_number(estimate.high)})"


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
    environment.filters |= {"written": written, "data_url": _data_url, "plotted": _plotted}
    return environment.from_string(importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8"))


def render_page(content: Mapping[str, Any], findings: Mapping[str, Finding]) -> str:
    """Every value is escaped, so names of files and labels stay text."""
    questions = defaultdict(list)
    for name, finding in findings.items():
        questions[content["measures"][name]["question"]].append(finding)
    protocol = {key: json.dumps(value, default=str, ensure_ascii=False) for key, value in content["protocol"].items()}
    return _template().render(report=content, questions=questions, protocol=protocol)

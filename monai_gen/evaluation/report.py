"""The evaluation stage: runs the measures, and writes ``report.json`` and ``report.html``."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from monai.engines import Workflow

from monai_gen import __version__, distributed
from monai_gen.engines.workflow import HandlerFriendly
from monai_gen.errors import UserError, suggestion
from monai_gen.evaluation.failures import caught
from monai_gen.evaluation.findings import Finding, LeftOut, Measure
from monai_gen.evaluation.page import Page, Section, write_report, written
from monai_gen.evaluation.study import Study
from monai_gen.evaluation.verdict import verdict

logger = logging.getLogger(__name__)

REPORT_FORMAT_VERSION = 1
_NOT_CHOSEN = "It is not among the measures asked for. evaluate.yaml runs them all by default."
_NOTICE = (
    "This report shows real patients' scans and names their files. Share it, and the cache folder beside it, only "
    "where you may share those scans."
)
_UNFINISHED = "The run has not finished it. If the run has ended, it was stopped or killed, perhaps for its memory."


class Report(HandlerFriendly):
    """An iteration for each measure. ``state.metrics`` gets each figure's value as ``MEASURE/FIGURE``.

    A measure that fails is left out with its cause. The files are written before each measure too, so that a process
    that the system kills for its memory leaves what it had.

    Args:
        measures: by name.
        chosen: the names of those to run; by default all. The report lists the others as left out.
    """

    def __init__(
        self,
        *,
        study: Study,
        measures: Mapping[str, Measure],
        output_dir: Path,
        chosen: Sequence[str] | None = None,
        handlers: Iterable | None = None,
    ) -> None:
        for name in chosen or ():
            if name not in measures:
                raise UserError(
                    f"measures has '{name}'.{suggestion(name, measures)} Use any of: {', '.join(measures)}."
                )
        self.study, self.measures, self.output_dir = study, measures, Path(output_dir)
        self.chosen = list(measures) if chosen is None else chosen
        self.findings: dict[str, Finding] = {}
        self.left_out: dict[str, str] = {}
        self.failed: list[str] = []
        super().__init__(torch.device("cpu"), 1, list(measures), decollate=False)
        self._attach(None, None, handlers)

    def _iteration(self, engine: Workflow, batchdata: Any) -> dict[str, Any]:
        if batchdata in self.chosen:
            self._write(self.content())
        return self.measure(batchdata)

    def measure(self, name: str) -> dict[str, Any]:
        """Run one measure, and keep its finding or the reason that it is left out."""
        causes: list[str] = []
        with caught(causes):
            try:
                if name not in self.chosen:
                    raise LeftOut(_NOT_CHOSEN)
                self.findings[name] = self.measures[name](self.study)
            except LeftOut as reason:
                self.left_out[name] = str(reason)
            except Exception as error:
                logger.warning("The measure '%s' failed.", name, exc_info=not isinstance(error, UserError))
                raise
        if causes:
            self.findings.pop(name, None)
            self.left_out[name] = causes[0]
            self.failed.append(name)
        if (finding := self.findings.get(name)) is None:
            return {"measure": name, "finding": None}
        self.state.metrics |= {f"{name}/{key}": f.value.value for key, f in finding.figures.items() if f.value}
        for figure in list(finding.figures.values())[:1]:
            logger.info(
                "%s: %s; %s: %s", figure.title, written(figure.value), finding.columns[1].lower(), written(figure.real)
            )
        return {"measure": name, "finding": finding}

    def content(self) -> dict[str, Any]:
        """What ``report.json`` holds."""
        versions = {"monai_gen": __version__, **{name: version(name) for name in ("torch", "monai")}}
        protocols = {name: finding.protocol for name, finding in self.findings.items() if finding.protocol}
        left_out = {
            name: self.left_out.get(name, _UNFINISHED if name in self.chosen else _NOT_CHOSEN)
            for name in self.measures
            if name not in self.findings
        }
        warnings = [f"The measure '{name}' is left out. {self.left_out[name]}" for name in self.failed]
        warnings += [*self.study.warnings, *(text for found in self.findings.values() for text in found.warnings)]
        return {
            "format_version": REPORT_FORMAT_VERSION,
            "notice": _NOTICE,
            "verdict": verdict(self.findings, self.study),
            "warnings": warnings,
            "copy_checks": self.study.copy_checks,
            "left_out": left_out,
            "measures": {
                name: {
                    **finding.summary(self.measures[name].question),
                    **({"chart": asdict(finding.chart)} if finding.chart else {}),
                    **finding.details,
                }
                for name, finding in self.findings.items()
            },
            "protocol": {**self.study.protocol(), **protocols, "versions": versions},
        }

    def run(self) -> None:  # type: ignore[override]
        super().run()
        content = self.content()
        for warning in content["warnings"]:
            logger.warning(warning)
        for name in (name for name in self.chosen if name in self.left_out and name not in self.failed):
            logger.info("The report leaves out '%s'. %s", name, self.left_out[name])
        self._write(content)
        logger.info("Report: %s", self.output_dir / "report.html")

    def _write(self, content: Mapping[str, Any]) -> None:
        if distributed.is_main():
            write_report(self.output_dir, "report", content, self._page(content))

    def _page(self, content: Mapping[str, Any]) -> Page:
        study, sections = self.study, []
        for name, found in self.findings.items():
            rows = [(figure.title, (figure.value, figure.real)) for figure in found.figures.values()]
            question = self.measures[name].question
            sections.append(Section(question, found.method, found.columns, rows, found.chart, found.pictures))
        questions = [section.heading for section in sections]
        sections.sort(key=lambda section: questions.index(section.heading))
        if left_out := content["left_out"]:
            names = {why: ", ".join(name for name in left_out if left_out[name] == why) for why in left_out.values()}
            sections.append(Section("Left out", rows=[(own, [why]) for why, own in names.items()]))
        summary = (
            f"The report compares {len(study.samples)} samples with {len(study.held_out)} held-out real scans and "
            f"{len(study.real)} {'training' if study.split.is_training else 'other real'} scans. Each figure has its "
            "95% interval in brackets, and stands beside the same measure on real scans."
        )
        return Page(
            "Synthetic data report", content["verdict"], summary, sections, _NOTICE, content["warnings"],
            content["protocol"],
        )  # fmt: skip

"""The cohort stage: measures the cases, writes the evidence, and writes the cohort unless it fails a check."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from monai.engines import Workflow

from monai_gen import __version__, distributed
from monai_gen.cohort.candidates import Selection
from monai_gen.cohort.checks import TITLES, Check, Limits
from monai_gen.cohort.folder import CohortFolder
from monai_gen.errors import raise_problems
from monai_gen.evaluation.page import Page, Section, write_report, written
from monai_gen.evaluation.report import Report

logger = logging.getLogger(__name__)

EVIDENCE_FORMAT_VERSION = 1
_ATTACKS = ("cohort_attack", "model_attack")
_REASONS = {
    "copied_image": "Withheld, since the image is like a training scan",
    "copied_mask": "Withheld, since the mask is like a training mask",
    "same_covariates": "Withheld, since only one patient has these covariates",
    "implausible": "Withheld, since the intensities are implausible",
}
_SCREEN = (
    "Every image is compared with every training scan, and every mask with every training mask. The thresholds are set "
    "so that a few scans of held-out patients are flagged too, so a model that copies nothing also loses a few cases. "
    "A case that is withheld is replaced by a new one. No flagged case is in the cohort by construction, which is why "
    "the attacks use other means."
)
_NOT_GUARANTEED = {
    "Anonymity": "This is no proof that the cohort is anonymous, and no legal advice. The model was not trained with "
    "differential privacy, so nothing bounds what it has learnt of one patient.",
    "Other attacks": "Two attacks were tried. A stronger one, such as one that trains models of its own, may succeed "
    "where these do not. None tried to infer a patient's covariates.",
    "Rare patients": "The figures are averages. A patient with a rare anatomy, lesion or implant may be recognisable "
    "although they look safe.",
    "Every copy": "The screen can miss a copy that is deformed, or only a small part of a scan. It knows only the "
    "scans in this data, and none that trained a pretrained network.",
    "The group": "The cohort is meant to show what these patients are like as a group, with their scanner, the names "
    "of their labels, and how common their findings and covariates are.",
    "The model": "Only the cohort was screened. The model, and all else in the run's folder, is still patient data.",
    "Other uses": "Usefulness was measured for one small segmenter, on patients from the same source. The cases are "
    "not for clinical use.",
}


class Evidence(Report):
    """A report that shows no scan and names nobody, and that decides whether the cohort is written.

    Of a finding it takes the method and the figures, and never the details, pictures or warnings, which name scans.

    Args:
        selection: the cases that were drawn. ``study`` has those that it lists.
        chosen: the measures to run beside the two attacks.
        options: ``study``, ``measures``, ``output_dir`` and ``handlers``, as for ``Report``.
    """

    def __init__(
        self,
        *,
        selection: Selection,
        folder: CohortFolder,
        label_names: Mapping[int, str],
        limits: Limits,
        chosen: Sequence[str],
        public_base_model: bool = False,
        **options: Any,
    ) -> None:
        self.selection, self.folder, self.label_names, self.limits = selection, folder, label_names, limits
        self.public_base_model = public_base_model
        super().__init__(chosen=list(dict.fromkeys([*_ATTACKS, *chosen])), **options)

    def checks(self) -> dict[str, Check]:
        checks = self.limits.checks(self.selection, self.findings)
        for name in (name for name in TITLES if name in self.left_out):
            is_needed, found = name in _ATTACKS and name in self.failed, f"The measure {name} did not run."
            remedy = "The run's log has the cause." if name in self.chosen else "Add it to measures."
            checks[name] = Check(TITLES[name], "failed" if is_needed else "undecided", found, remedy)
        return checks

    def _failures(self) -> list[Check]:
        return [check for check in self.checks().values() if check.outcome == "failed"]

    def _iteration(self, engine: Workflow, batchdata: Any) -> dict[str, Any]:
        if batchdata not in _ATTACKS and self._failures():
            self.left_out[batchdata] = "The cohort has failed a check already."
            return {"measure": batchdata, "finding": None}
        return self.measure(batchdata)

    def run(self) -> None:  # type: ignore[override]
        super(Report, self).run()
        for name in (name for name in self.chosen if name in self.left_out):
            logger.info("The evidence leaves out '%s'. %s", name, self.left_out[name])
        content, page = self.content(), self.output_dir / "evidence.html"
        distributed.on_main_at_length(lambda: self._write(content))
        raise_problems(
            f"The cohort fails its checks, so it is not written. {page} has the figures:",
            [f"{check.finding} {check.remedy}" for check in self._failures()],
        )
        for check in self.checks().values():
            if check.outcome == "undecided":
                logger.warning("Not shown: %s. %s %s", check.title.lower(), check.finding, check.remedy)
        logger.info("Cohort: %s\nEvidence: %s", self.folder.path, page)

    def content(self) -> dict[str, Any]:
        """What ``evidence.json`` holds."""
        selection, split, checks = self.selection, self.study.split, self.checks()
        sets = {"training": split.other, "held_out": split.held_out}
        return {
            "format_version": EVIDENCE_FORMAT_VERSION,
            "written": not self._failures(),
            "verdict": self._verdict(checks),
            "checks": {name: asdict(check) for name, check in checks.items()},
            "cases": {
                "asked_for": selection.wanted,
                "drawn": len(selection.drawn),
                "withheld": selection.reasons.total(),
                "withheld_share": asdict(selection.withheld),
                "withheld_as": {reason: selection.reasons[reason] for reason in _REASONS},
                "measured": len(self.study.samples),
            },
            "measures": {
                name: finding.summary(self.measures[name].question) for name, finding in self.findings.items()
            },
            "left_out": list(self.left_out),
            "not_guaranteed": _NOT_GUARANTEED,
            "protocol": {
                **{name: {"scans": len(own), "patients": len(set(own.groups))} for name, own in sets.items()},
                "training_scans_not_searched": split.unreached,
                "limits": asdict(self.limits),
                **{name: self.findings[name].protocol for name in TITLES if name in self.findings},
                "intervals": "95%, over patients, and 99% where an area decides a check. They do not cover another "
                "training run of the model or of a segmenter.",
                "monai_gen": __version__,
            },
        }

    def _verdict(self, checks: Mapping[str, Check]) -> list[str]:
        undecided = [check.title.lower() for check in checks.values() if check.outcome == "undecided"]
        if self._failures():
            sentences = ["The cohort FAILED its checks, and was not written.", *(c.finding for c in self._failures())]
        else:
            sentences = [f"The cohort has {self.selection.wanted} synthetic cases, and failed none of its checks."]
            sentences += [f"This evidence is too little to show that {title}." for title in undecided]
        if self.public_base_model and (unreached := self.study.split.unreached):
            sentences.append(f"{unreached} scans that trained the base model are said to be public, and not searched.")
        if attack := self.findings.get("model_attack"):
            area = written(attack.figures["auc"].value)
            sentences.append(f"The model is not cleared for sharing. The attack on it has an area of {area}.")
        return sentences

    def _write(self, content: Mapping[str, Any]) -> None:
        """The cohort comes first, so that no evidence speaks of one that could not be written."""
        if content["written"]:
            self.folder.write(self.selection, self.label_names)
        else:
            self.folder.withdraw()
        write_report(self.output_dir, "evidence", content, self._page(content))

    def _page(self, content: Mapping[str, Any]) -> Page:
        cases, real = content["cases"], content["protocol"]
        outcomes = [(c.title, [f"{c.outcome.capitalize()}. {c.finding} {c.remedy}"]) for c in self.checks().values()]
        counts = [(_REASONS[reason], [str(count)]) for reason, count in cases["withheld_as"].items()]
        counts = [("Drawn", [str(cases["drawn"])]), *counts]
        sections = [
            Section("Checks", "A check is undecided if its interval lies on both sides of its limit.", rows=outcomes),
            Section("What this does not guarantee", rows=[(key, [text]) for key, text in _NOT_GUARANTEED.items()]),
            Section("What was withheld?", _SCREEN, rows=[*counts, ("Share withheld", [self.selection.withheld])]),
        ]
        for name, found in self.findings.items():
            rows = [(figure.title, (figure.value, figure.real)) for figure in found.figures.values()]
            sections.append(Section(self.measures[name].question, found.method, found.columns, rows))
        if self.left_out:
            sections.append(Section("Not measured", ", ".join(self.left_out)))
        measured = "of the cohort" if self.selection.is_full else "that were drawn, with those that are withheld"
        summary = (
            f"A model learnt from the scans of {real['training']['patients']} patients, and drew each case from noise. "
            f"Another {real['held_out']['patients']} patients were held out to test it. The figures are on "
            f"{cases['measured']} cases {measured}, and brackets are 95% intervals. This page shows no scan and names "
            "nobody."
        )
        return Page("Evidence for a synthetic cohort", content["verdict"], summary, sections, protocol=real)

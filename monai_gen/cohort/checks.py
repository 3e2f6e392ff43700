"""Whether a cohort may be written. A check fails only on evidence, and says so where there is too little to tell."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from monai_gen.cohort.candidates import MOST_WITHHELD, Selection
from monai_gen.evaluation.findings import Finding
from monai_gen.evaluation.page import written
from monai_gen.evaluation.segmentation import WEAK_DICE

# By the measure that each check reads.
TITLES = {
    "cohort_attack": "The cohort hides who trained the model",
    "model_attack": "The model is not overtrained",
    "usefulness": "The cohort is useful",
}
_TRAIN_LESS = (
    "Train on more patients, or for fewer steps (diffusion_steps and mask_model_steps, or a shorter time_budget), in a "
    "new output_dir."
)
_HOLD_OUT_MORE = "More held-out patients would tell: add scans, or raise val_fraction in a new output_dir."


@dataclass(frozen=True)
class Check:
    """``remedy`` says what to change, unless the check has passed."""

    title: str
    outcome: Literal["passed", "undecided", "failed"]
    finding: str
    remedy: str = ""


@dataclass(frozen=True)
class Limits:
    """What a cohort is held to. A check passes or fails only if its whole interval is on one side of the limit.

    Args:
        most_area: of the attack on the cohort. The limit below 0.5 is as far from it.
        most_hit_rate: of that attack, at 1% false alarms.
        most_error_ratio: the model's error on held-out patients, over that on its training patients.
        least_usefulness: the Dice of a segmenter trained on the cohort, over that of one trained on the real scans.
    """

    most_area: float = 0.55
    most_hit_rate: float = 0.05
    most_error_ratio: float = 1.25
    least_usefulness: float = 0.8

    def checks(self, selection: Selection, findings: Mapping[str, Finding]) -> dict[str, Check]:
        """The screen's, and one for each of these measures that has a finding."""
        rules = {"cohort_attack": self._membership, "model_attack": self._overtraining, "usefulness": self._usefulness}
        return {"screen": _screen(selection)} | {
            name: rule(findings[name]) for name, rule in rules.items() if name in findings
        }

    def _membership(self, attack: Finding) -> Check:
        title, intervals = TITLES["cohort_attack"], attack.details["deciding_intervals"].values()
        rates = [figure.value for key, figure in attack.figures.items() if key.startswith("hit_rate") and figure.value]
        low, high = 1 - self.most_area, self.most_area
        areas = " and ".join(
            f"{written(attack.figures[key].value)} on {kind}"
            for key, kind in (("auc", "images"), ("auc_masks", "masks"))
            if key in attack.figures
        )
        found = f"The attack with the cohort alone has an area of {areas}, where 0.5 is chance."
        if any(start > high or end < low for start, end in intervals):
            return Check(title, "failed", f"{found} That is clearly outside {low:g} to {high:g}.", _TRAIN_LESS)
        if (worst := max(rates, key=lambda rate: rate.low or 0)).low and worst.low > self.most_hit_rate:
            return Check(title, "failed", f"{found} It picks out {worst.value:.0%} of the patients.", _TRAIN_LESS)
        if all(low <= start and end <= high for start, end in intervals):
            return Check(title, "passed", found)
        counts = "{training_patients} training and {held_out_patients} held-out patients".format(**attack.protocol)
        doubt = f"{counts} are too few to show that it lies within {low:g} to {high:g}, or that it does not."
        return Check(title, "undecided", f"{found} {doubt}", _HOLD_OUT_MORE)

    def _overtraining(self, attack: Finding) -> Check:
        title, ratio = TITLES["model_attack"], attack.figures["error_ratio"].value
        assert ratio is not None
        found = (
            f"Its error on held-out patients is {written(ratio)} times that on its training patients, and the limit is "
            f"{self.most_error_ratio:g}."
        )
        if (ratio.low or ratio.value) > self.most_error_ratio:
            return Check(title, "failed", found, _TRAIN_LESS)
        is_clear = ratio.high is not None and ratio.high <= self.most_error_ratio
        return Check(title, "passed", found) if is_clear else Check(title, "undecided", found, _HOLD_OUT_MORE)

    def _usefulness(self, usefulness: Finding) -> Check:
        title, real, ratio = TITLES["usefulness"], usefulness.figures["dice"].real, usefulness.figures["ratio"].value
        if real is None or ratio is None or real.value < WEAK_DICE:
            found = f"Even on real scans the segmenter reaches a Dice of only {written(real)}, so it says little."
            return Check(title, "undecided", found, "Raise segmenter_steps.")
        found = (
            f"A segmenter trained on it alone reaches {written(ratio)} of the Dice of one trained on the real scans, "
            f"and the limit is {self.least_usefulness:g}."
        )
        if ratio.high is not None and ratio.high < self.least_usefulness:
            remedy = "Raise num_samples, or train for longer with --preset small or a time_budget, in a new output_dir."
            return Check(title, "failed", found, remedy)
        is_clear = ratio.low is not None and ratio.low >= self.least_usefulness
        return Check(title, "passed", found) if is_clear else Check(title, "undecided", found, _HOLD_OUT_MORE)


def _screen(selection: Selection) -> Check:
    title, reasons, withheld = "Few cases had to be withheld", selection.reasons, selection.withheld
    found = f"{reasons.total()} of the {len(selection.drawn)} cases that were drawn are withheld."
    if not selection.is_full:
        remedies = {
            "same_covariates": "Their covariates single patients out. Name fewer covariates, or coarser ones.",
            "implausible": "Their intensities are implausible. Train for longer, or use --quality_check skip.",
        }
        ((commonest, _),) = reasons.most_common(1)
        return Check(title, "failed", found, remedies.get(commonest, f"Most are copies. {_TRAIN_LESS}"))
    if any(record["copy_check"] == "unchecked" for record in selection.kept):
        found += " The screen is weaker than it should be: it had too few scans to set its threshold, or lacked some."
        return Check(title, "undecided", found, "Add scans to data, with any that trained base_model.")
    if (withheld.high or 1) > MOST_WITHHELD:
        found += f" That cannot show that the model copies in under {MOST_WITHHELD:.0%} of its draws."
        return Check(title, "undecided", found, "Raise num_samples.")
    return Check(title, "passed", found)

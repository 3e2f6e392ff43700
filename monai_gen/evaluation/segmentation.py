"""Does it follow the mask, and is it useful?"""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from monai_gen.evaluation.findings import Figure, Finding, require
from monai_gen.evaluation.segmenter import Segmenter, SegmenterRecipe
from monai_gen.evaluation.study import MASK_SOURCES, Study
from monai_gen.metrics.intervals import mean_of, ratio_of

# A segmenter with less on real scans says little of the samples.
WEAK_DICE = 0.5


@dataclass(frozen=True)
class MaskAgreement:
    """Segments with ``segmenter``, in windows of the recipe's patch size, or else with one trained on real scans."""

    recipe: SegmenterRecipe
    segmenter: Segmenter | nn.Module | Path | None = None
    question = "Does it follow the mask?"

    def __call__(self, study: Study) -> Finding:
        require(1, labelled_samples=study.samples.labelled, labelled_held_out_scans=study.held_out.labelled)
        if self.segmenter is None:
            require(1, labelled_training_scans=study.real.labelled)
            segmenter = self.recipe.train([study.real], like=study.real, title="segmenter on real")
        else:
            segmenter = self.recipe.supplied(self.segmenter, study.spatial_dims)
        real = mean_of(segmenter.dice(study.capped(study.held_out.labelled)))
        finding = Finding(
            "The Dice between a sample's mask and its segmentation, beside the same segmenter's on held-out scans. "
            "The segmenter has seen the training masks, so samples from held-out masks are the fair test.",
            protocol={"segmenter": self.recipe.protocol() if self.segmenter is None else "supplied"},
        )
        for key, scans in study.samples_by_source.items():
            if scans.labelled:
                value = mean_of(segmenter.dice(study.capped(scans.labelled)))
                finding.figures[f"dice_{key}_masks"] = Figure(f"Dice, from {MASK_SOURCES[key]}", value, real)
        if len(study.contrasts) > 1 and segmenter.takes_one_channel:
            finding.warnings.append(
                f"The segmenter takes one channel, and sees only {study.contrasts[0].channel.name}."
            )
        if real is not None and real.value < WEAK_DICE:
            finding.warnings.append(
                f"The segmenter's Dice on real scans is only {real.value:.2f}, so it says little of the samples. "
                "Raise segmenter_steps, or supply a segmenter."
            )
        return finding


@dataclass(frozen=True)
class Usefulness:
    recipe: SegmenterRecipe
    question = "Is it useful?"

    def __call__(self, study: Study) -> Finding:
        real, held_out = study.real.labelled, study.held_out.labelled
        require(
            1, labelled_samples=study.samples.labelled, labelled_training_scans=real, labelled_held_out_scans=held_out
        )
        groups = {key: scans.labelled for key, scans in study.samples_by_source.items() if scans.labelled}
        runs = {f"{key}_masks": (f"samples from {MASK_SOURCES[key]}", [scans]) for key, scans in groups.items()}
        finding = Finding(
            "The Dice on held-out real scans of a segmenter trained on synthetic pairs, beside one trained in the "
            "same way on the real pairs. Mixed training draws real and synthetic pairs equally often.",
            columns=("Trained as named", "Trained on real"),
            protocol={"segmenter": self.recipe.protocol()},
        )
        if fair := [case for key, scans in groups.items() if key != "held_out" for case in scans.cases]:
            runs["both"] = ("real and synthetic", [real, study.samples.of(fair)])
        if "held_out" in groups:
            finding.warnings.append(
                "Samples from held-out masks show a segmenter the test's labels. They are scored by themselves, and "
                "left out of mixed training."
            )
        baseline = self.recipe.train([real], like=study.real, title="segmenter on real").dice(held_out)
        for key, (title, sets) in runs.items():
            scores = self.recipe.train(sets, like=study.real, title=f"segmenter on {title}").dice(held_out)
            finding.figures[f"dice_{key}"] = Figure(f"Dice, {title}", mean_of(scores), mean_of(baseline))
            finding.figures[f"ratio_{key}"] = Figure(
                "As a share of real", ratio_of(scores, baseline), ratio_of(baseline, baseline)
            )
        return finding

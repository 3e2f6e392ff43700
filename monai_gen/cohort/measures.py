"""The measures of a cohort's worth that the report does not have in this form."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

import numpy as np

from monai_gen.data.volume import Volume
from monai_gen.evaluation.findings import Figure, Finding, Measure, require
from monai_gen.evaluation.scans import ScanSet
from monai_gen.evaluation.segmenter import SegmenterRecipe
from monai_gen.evaluation.study import Study
from monai_gen.metrics.anatomy import compare_masks
from monai_gen.metrics.intervals import Estimate, mean_of, ratio_of


@dataclass(frozen=True)
class CohortUsefulness:
    """Trains two segmenters. The report's third, on both sets, is of no use to those who get only the cohort."""

    recipe: SegmenterRecipe
    question = "Is it useful?"

    def __call__(self, study: Study) -> Finding:
        cohort, real, held_out = study.samples.labelled, study.real.labelled, study.split.held_out.labelled
        require(1, labelled_samples=cohort, labelled_training_scans=real, labelled_held_out_scans=held_out)
        scores, baseline = (
            self.recipe.train([scans], like=study.real, title=f"segmenter on {name}").dice(held_out)
            for name, scans in (("the cohort", cohort), ("real", real))
        )
        return Finding(
            "The Dice on held-out patients of a segmenter trained on the cohort alone, beside one trained in the same "
            "way on the real training scans.",
            {
                "dice": Figure("Dice", mean_of(scores), mean_of(baseline)),
                "ratio": Figure("As a share of real", ratio_of(scores, baseline), ratio_of(baseline, baseline)),
            },
            columns=("Trained on the cohort", "Trained on real"),
            protocol={"segmenter_steps": self.recipe.steps},
        )


class MaskAnatomy:
    question = "Are its masks like real ones?"

    def __call__(self, study: Study) -> Finding:
        real, cohort = study.capped(study.real.labelled), study.capped(study.samples.labelled)
        require(2, labelled_samples=cohort, labelled_training_scans=real)

        def masks(scans: ScanSet) -> Iterator[Volume]:
            for scan in map(scans.read, scans.cases):
                yield Volume(np.asarray(scan.label)[None], np.diag([*scan.spacing, 1.0]))

        def mean(value: float, deviation: float, scans: ScanSet) -> Estimate:
            margin = 1.96 * deviation / len(set(scans.groups)) ** 0.5
            return Estimate(value, value - margin, value + margin, len(set(scans.groups)))

        figures = {
            own.title: Figure(
                own.title,
                mean(own.generated, own.generated_deviation, cohort),
                mean(own.real, own.real_deviation, real),
            )
            for own in compare_masks(masks(real), masks(cohort), study.label_names)
        }
        return Finding("Each label's mean size, pieces and neighbours, beside those in the training masks.", figures)


@dataclass(frozen=True)
class OnFewerScans:
    """A slow measure, on at most ``max_scans`` of each set."""

    measure: Measure
    max_scans: int
    question = "Does it look real?"

    def __call__(self, study: Study) -> Finding:
        fewer = copy(study)
        fewer.max_scans = self.max_scans
        return self.measure(fewer)

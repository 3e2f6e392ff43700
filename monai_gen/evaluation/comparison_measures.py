"""The measures of a ``Comparison``. The teacher's samples from other masks stand where the report has real scans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.evaluation.comparison import TEACHER, Rows, SampleSets
from monai_gen.evaluation.failures import failing_together
from monai_gen.evaluation.realism import FeatureDistances
from monai_gen.evaluation.scans import Scan, ScanSet
from monai_gen.evaluation.segmenter import SegmenterRecipe
from monai_gen.metrics.distances import frechet_distance, mean_over_planes
from monai_gen.metrics.fidelity import psnr, ssim
from monai_gen.metrics.intervals import Estimate, jackknife, mean_of, ratio_of, share_of
from monai_gen.metrics.lesions import drawn_lesions, lesion_contrasts


@dataclass(frozen=True)
class ComparedDice:
    """Dice with the mask, by ``segmenter`` or else by one that is trained on the teacher's reference samples."""

    recipe: SegmenterRecipe
    segmenter: nn.Module | Path | None = None

    def __call__(self, sets: SampleSets) -> Rows:
        if not sets.reference.labelled:
            return {}
        if self.segmenter is None:
            segmenter = self.recipe.train([sets.reference], like=sets.reference, title="segmenter on the teacher's")
        else:
            segmenter = self.recipe.supplied(self.segmenter, sets.reference.spatial_dims)
        scores = {name: segmenter.dice(scans) for name, scans in sets.sides.items()}
        return {
            "Dice with the mask": {name: mean_of(own) for name, own in scores.items()},
            "Dice, over the teacher's": {name: ratio_of(own, scores[TEACHER]) for name, own in scores.items()},
        }


@dataclass(frozen=True)
class ComparedLesions:
    """The share of lesions, up to ``max_width`` voxels across, that have half of the teacher's usual contrast."""

    labels: Sequence[int]
    max_width: int = 5

    def __call__(self, sets: SampleSets) -> Rows:
        if not self.labels:
            return {}
        reference, shares = self._contrasts(sets.reference), dict[str, Estimate | None]()
        for name, scans in sets.sides.items():
            found = self._contrasts(scans)
            if not (drawn := drawn_lesions(found[found[:, 1] <= self.max_width], reference)):
                raise UserError(f"No held-out mask has a lesion up to {self.max_width} voxels across to judge.")
            shares[name] = share_of(drawn)
        return {"Small lesions that are drawn": shares}

    def _contrasts(self, scans: ScanSet) -> Tensor:
        def rows(scan: Scan) -> Tensor:
            assert scan.label is not None
            return lesion_contrasts(scan.image, scan.label, self.labels)

        return torch.cat([torch.empty(0, 3), *scans.labelled.values("lesions", rows, list(self.labels))])


class ComparedFeatures:
    """The Fréchet distance from the reference samples, as a mean over planes and channels.

    The arguments are those of ``FeatureDistances``.
    """

    def __init__(self, extractor: Any, **options: Any) -> None:
        self.distances = FeatureDistances(extractor, **options)

    def __call__(self, sets: SampleSets) -> Rows:
        extract, protocol = self.distances.extractor_for(sets.reference)

        def features(scans: ScanSet) -> Tensor:
            return scans.by_channel("features", extract, protocol).transpose(0, 1).flatten(1, 2)

        distance, reference = partial(mean_over_planes, frechet_distance), features(sets.reference)
        return {
            "Fréchet distance": {
                name: jackknife(distance, features(own), reference) for name, own in sets.sides.items()
            }
        }


class ComparedImages:
    """Variety, as the SSIM of two samples of one mask, and each side's PSNR against the teacher's from its noise."""

    def __call__(self, sets: SampleSets) -> Rows:
        teacher, alike, near = sets.sides[TEACHER], {}, {}
        for name, scans in sets.sides.items():
            alike[name] = _scored(ssim, scans, scans, sets.pairs)
            if name != TEACHER:
                near[name] = _scored(psnr, scans, teacher, [(place, place) for place in range(len(scans))])
        return {"SSIM of two samples of one mask": alike, "PSNR against the teacher's, dB": near}


def _scored(
    score: Callable[[Tensor, Tensor], Tensor], first: ScanSet, second: ScanSet, pairs: Sequence[tuple[int, int]]
) -> Estimate | None:
    with failing_together():
        own = [
            float(score(first.read(first.cases[a]).channels[None], second.read(second.cases[b]).channels[None]))
            for a, b in distributed.shard(pairs)
        ]
    return mean_of(value for share in distributed.gather(own) for value in share)

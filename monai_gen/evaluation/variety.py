"""Is it varied?"""

from collections.abc import Iterator

import numpy as np
import torch

from monai_gen.evaluation.contrasts import Contrast
from monai_gen.evaluation.findings import Figure, Finding, require
from monai_gen.evaluation.scans import ScanSet
from monai_gen.evaluation.study import Study
from monai_gen.metrics.distances import covered
from monai_gen.metrics.intervals import mean_of, share_of
from monai_gen.metrics.thumbnails import CommonGrid, sketch
from monai_gen.metrics.variety import neighbour_ssim

_NEIGHBOURS = 3


class Variety:
    question = "Is it varied?"

    def __call__(self, study: Study) -> Finding:
        require(2, samples=study.samples, other_real_scans=study.real)
        grid = study.real.common_grid()
        figures = {
            contrast.key(key): Figure(contrast.title(figure.title), figure.value, figure.real)
            for contrast in study.contrasts
            for key, figure in _figures(study, grid, contrast).items()
        }
        return Finding(
            "An SSIM near 1 means that samples repeat. No two real scans share a mask, so both SSIM rows stand beside "
            f"random real pairs. A held-out scan is covered if a sample is nearer than its {_NEIGHBOURS} nearest "
            "held-out neighbours; higher is better.",
            figures,
            protocol={"grid": grid.shape, "spacing": grid.spacing},
        )


def _figures(study: Study, grid: CommonGrid, contrast: Contrast) -> dict[str, Figure]:
    def thumbnails(scans: ScanSet) -> Iterator[torch.Tensor]:
        return map(grid.evened, scans.thumbnails(grid, contrast.index))

    def sketches(scans: ScanSet) -> torch.Tensor:
        return torch.stack([sketch(thumbnail) for thumbnail in thumbnails(scans)])

    def similarities(scans: ScanSet) -> list[float]:
        return neighbour_ssim(thumbnails(scans), spatial_dims=study.spatial_dims)

    value, real = (mean_of(similarities(study.capped(scans))) for scans in (study.samples, study.real))
    figures = {"pairwise_ssim": Figure("SSIM of random pairs", value, real)}
    if repeats := [cases for cases in study.samples_by_mask.values() if len(cases) > 1][: study.max_scans]:
        means = [float(np.mean(similarities(study.samples.of(cases)))) for cases in repeats]
        figures["same_mask_ssim"] = Figure("SSIM of samples of one mask", mean_of(means), real)
    if len(study.held_out) > _NEIGHBOURS:
        reference = study.capped(study.held_out)
        held_out = sketches(reference)
        shares = [
            share_of(covered(held_out, sketches(scans.drawn(len(held_out))), _NEIGHBOURS).tolist(), reference.groups)
            for scans in study.equal_sets()
        ]
        figures["coverage"] = Figure("Coverage of the held-out scans", *shares)
    return figures

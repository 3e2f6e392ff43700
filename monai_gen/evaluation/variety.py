"""Is it varied?"""

import numpy as np
import torch

from monai_gen.evaluation.findings import Figure, Finding, require
from monai_gen.evaluation.scans import ScanSet
from monai_gen.evaluation.study import Study
from monai_gen.metrics.copies import sketch
from monai_gen.metrics.distances import covered
from monai_gen.metrics.intervals import mean_of, share_of
from monai_gen.metrics.variety import neighbour_ssim

_NEIGHBOURS = 3


class Variety:
    question = "Is it varied?"

    def __call__(self, study: Study) -> Finding:
        require(2, samples=study.samples, other_real_scans=study.real)
        grid = study.real.common_grid()

        def sketches(scans: ScanSet) -> torch.Tensor:
            return torch.stack([sketch(thumbnail) for thumbnail in scans.thumbnails(grid)])

        value, real = (mean_of(neighbour_ssim(study.capped(s).thumbnails(grid))) for s in (study.samples, study.real))
        figures = {"pairwise_ssim": Figure("SSIM of random pairs", value, real)}
        if repeats := [cases for cases in study.samples_by_mask.values() if len(cases) > 1][: study.max_scans]:
            means = [float(np.mean(neighbour_ssim(study.samples.of(cases).thumbnails(grid)))) for cases in repeats]
            figures["same_mask_ssim"] = Figure("SSIM of samples of one mask", mean_of(means), real)
        if len(study.held_out) > _NEIGHBOURS:
            held_out = sketches(study.capped(study.held_out))
            shares = [
                share_of(covered(held_out, sketches(scans.drawn(len(held_out))), _NEIGHBOURS).tolist())
                for scans in study.equal_sets()
            ]
            figures["coverage"] = Figure("Coverage of the held-out scans", *shares)
        return Finding(
            "An SSIM near 1 means that samples repeat. No two real scans share a mask, so both SSIM rows stand beside "
            f"random real pairs. A held-out scan is covered if a sample is nearer than its {_NEIGHBOURS} nearest "
            "held-out neighbours; higher is better.",
            figures,
            protocol={"grid": grid.shape, "spacing": grid.spacing},
        )

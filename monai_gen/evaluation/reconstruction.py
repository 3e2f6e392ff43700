"""What does the autoencoder lose?"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from monai_gen.evaluation.contrasts import Contrast
from monai_gen.evaluation.findings import Figure, Finding, LeftOut, require
from monai_gen.evaluation.realism import strip_of
from monai_gen.evaluation.round_trip import on_working_grid, reconstruction, weights_of
from monai_gen.evaluation.scans import Scan
from monai_gen.evaluation.study import Study
from monai_gen.metrics.fidelity import fidelity_by_label
from monai_gen.metrics.intervals import mean_of
from monai_gen.metrics.spectrum import fine_detail, radial_spectrum
from monai_gen.weights.manifest import VOXELS


@dataclass(frozen=True)
class ReconstructionFidelity:
    """``encoder`` and ``decoder`` are inferers, such as the streaming ones. ``max_scans`` is for each real set.

    Scans are compared on the model's working grid.
    """

    encoder: Any = None
    decoder: Any = None
    device: str | torch.device = "cpu"
    max_scans: int = 32
    question = "What does the autoencoder lose?"

    def __call__(self, study: Study) -> Finding:
        if study.model is None:
            raise LeftOut("It needs the model, as model_dir.")
        if study.model.manifest.latent_space == VOXELS:
            raise LeftOut("The model works on voxels, so no autoencoder loses anything.")
        require(1, held_out_scans=study.held_out)
        codec = study.model.codec(self.device, encoder=self.encoder, decoder=self.decoder)
        grid, dims = study.model.manifest.grid, study.spatial_dims
        # The autoencoder needs every channel, also those that the samples lack.
        count = min(self.max_scans, study.max_scans)
        sets = [replace(scans, picked=None).drawn(count, study.seed) for scans in (study.held_out, study.real)]
        channels = sets[0].intensity.channels_of(study.modality, sets[0].num_channels)
        contrasts = [Contrast(index, channel, len(channels) == 1) for index, channel in enumerate(channels)]

        def score(scan: Scan) -> dict[str, float]:
            scan, scores = on_working_grid(scan, grid), dict[str, float]()
            for contrast, own, real in zip(contrasts, reconstruction(scan, codec), scan.channels, strict=True):
                found = fidelity_by_label(own[None], real[None], scan.label, spatial_dims=dims)
                gap = radial_spectrum(own, spatial_dims=dims) - radial_spectrum(real, spatial_dims=dims)
                found["fine_detail"] = float(fine_detail(gap))
                scores |= {contrast.key(key): value for key, value in found.items()}
            return scores

        protocol = weights_of(study.model), getattr(self.decoder, "precision", "fp32"), grid, channels
        rows = [scans.scores("reconstruction", score, protocol) for scans in sets]
        finding = Finding(
            f"Up to {count} real scans of each set against their reconstructions, for a range of 1. Samples pass "
            "through the same decoder.",
            columns=("Held-out scans", "Training scans" if study.split.is_training else "Other real scans"),
        )
        scan = on_working_grid(sets[0].read(case := sets[0].cases[0]), grid)
        for contrast, image in zip(contrasts, reconstruction(scan, codec), strict=True):
            for name, title in _titles(study, sets[0].labels).items():
                key = contrast.key(name)
                means = (
                    mean_of(scans.by_patient(row.get(key, math.nan) for row in own))
                    for scans, own in zip(sets, rows, strict=True)
                )
                finding.figures[key] = Figure(contrast.title(title), *means)
            shown = {f"Real patient: {case.name}": None, "Its reconstruction": image}
            finding.pictures.append([(contrast.title(k), strip_of(study, scan, x, contrast)) for k, x in shown.items()])
        return finding


def _titles(study: Study, labels: list[int]) -> dict[str, str]:
    titles = {
        "psnr": "PSNR, dB",
        "ssim": "SSIM",
        "fine_detail": "Power above 0.25 cycles per voxel, dB over the scan's",
    }
    for label in labels:
        titles |= {f"{key}_{label}": f"{titles[key]} in {study.label_name(label)}" for key in ("psnr", "ssim")}
    return titles

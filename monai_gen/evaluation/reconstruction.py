"""What does the autoencoder lose?"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monai_gen.data.volume import crop_to
from monai_gen.evaluation.findings import Figure, Finding, LeftOut, require
from monai_gen.evaluation.realism import strip_of
from monai_gen.evaluation.scans import Scan
from monai_gen.evaluation.study import Study
from monai_gen.metrics.fidelity import fidelity_by_label
from monai_gen.metrics.intervals import mean_of
from monai_gen.metrics.spectrum import fine_detail, radial_spectrum


@dataclass(frozen=True)
class ReconstructionFidelity:
    """``encoder`` and ``decoder`` are inferers, such as the streaming ones. ``max_scans`` is for each real set."""

    encoder: Any = None
    decoder: Any = None
    device: str | torch.device = "cpu"
    max_scans: int = 32
    question = "What does the autoencoder lose?"

    def __call__(self, study: Study) -> Finding:
        if study.model is None:
            raise LeftOut("It needs the model, as model_dir.")
        require(1, held_out_scans=study.held_out)
        codec = study.model.codec(self.device, encoder=self.encoder, decoder=self.decoder)

        def reconstruct(scan: Scan) -> Tensor:
            latent = codec.normalize(codec.encode(scan.channels[None])[0])
            return crop_to(codec.decode(latent)[0], scan.image.shape).float().cpu()

        def score(scan: Scan) -> dict[str, float]:
            image = reconstruct(scan)
            detail = fine_detail(radial_spectrum(image[0]) - radial_spectrum(scan.image))
            return {**fidelity_by_label(image, scan.channels, scan.label), "fine_detail": float(detail)}

        protocol = study.model.stored("autoencoder").sha256, getattr(self.decoder, "precision", "fp32")
        sets = [scans.drawn(min(self.max_scans, study.max_scans), study.seed) for scans in (study.held_out, study.real)]
        rows = [scans.scores("reconstruction", score, protocol) for scans in sets]
        titles = {
            "psnr": "PSNR, dB",
            "ssim": "SSIM",
            "fine_detail": "Power above 0.25 cycles per voxel, dB over the scan's",
        }
        for label in sets[0].labels:
            titles |= {f"{key}_{label}": f"{titles[key]} in {study.label_name(label)}" for key in ("psnr", "ssim")}
        finding = Finding(
            "Real scans against their reconstructions, for a range of 1. Samples pass through the same decoder.",
            columns=("Held-out scans", "Training scans" if study.split.is_training else "Other real scans"),
        )
        for key, title in titles.items():
            finding.figures[key] = Figure(title, *(mean_of(row[key] for row in own if key in row) for own in rows))
        scan = sets[0].read(case := sets[0].cases[0])
        finding.pictures.append(
            [
                ("Reconstruction", strip_of(study, scan, reconstruct(scan)[0])),
                (f"Real: {case.name}", strip_of(study, scan)),
            ]
        )
        return finding


AutoencoderLoss = ReconstructionFidelity  # Its released name.

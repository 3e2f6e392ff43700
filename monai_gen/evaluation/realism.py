"""Does it look real?"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from monai_gen.data.io import pictures
from monai_gen.data.modality import is_ct
from monai_gen.errors import UserError
from monai_gen.evaluation.findings import Chart, Figure, Finding, LeftOut, require
from monai_gen.evaluation.scans import Scan, ScanSet
from monai_gen.evaluation.study import Study
from monai_gen.files import weights_checksum
from monai_gen.metrics.distances import frechet_distance, kernel_distance
from monai_gen.metrics.features import PLANES, SliceFeatures
from monai_gen.metrics.intensity import label_medians
from monai_gen.metrics.intervals import Estimate, difference_of, jackknife
from monai_gen.metrics.spectrum import BAND_EDGES, fine_detail, radial_spectrum

_QUESTION = "Does it look real?"
_EXAMPLES = 4


def strip_of(study: Study, scan: Scan, image: Tensor | None = None) -> Image:
    """Three slices of a scan, or of another image on its grid, through its rarest label."""
    array = study.samples.intensity.restore(
        (scan.image if image is None else image).nan_to_num().numpy(), study.modality
    )
    centre = pictures.slice_centre(array.shape, None if scan.label is None else scan.label.numpy())
    return pictures.image_strip(array, study.modality, centre, scan.spacing)


class FeatureDistances:
    """Fréchet and kernel distances from the held-out scans, in each plane.

    Args:
        extractor: see ``SliceFeatures``. If it is None or cannot be loaded, the report leaves this out.
        size: by default 224, or 112 for scans that are no larger.
    """

    question = _QUESTION

    def __init__(self, extractor: Any, *, size: int | None = None, **options: Any) -> None:
        self.extractor, self.size, self.options = extractor, size, options

    def __call__(self, study: Study) -> Finding:
        require(2, samples=study.samples, held_out_scans=study.held_out, other_real_scans=study.real)
        if self.extractor is None:
            raise LeftOut("No extractor is set.")
        size = self.size or (112 if np.median([max(f.shape) for f in study.held_out.all_facts]) <= 112 else 224)
        try:
            extract = SliceFeatures(self.extractor, size=size, **self.options)
        except UserError as error:
            raise LeftOut(str(error)) from error
        protocol = {"weights": weights_checksum(extract.network)[:12], "size": size, "slices": extract.slices}
        protocol["precision"] = extract.precision
        held_out, *sets = (
            torch.stack(list(scans.values("features", lambda scan: extract(scan.image), protocol)))
            for scans in (study.capped(study.held_out), *study.equal_sets())
        )
        finding = Finding(
            "Distances from the held-out scans, on features of slices; lower is nearer. Both columns use the same "
            "number of scans, since the Fréchet distance falls as sets grow.",
            protocol={"extractor": str(self.extractor).partition("(")[0], **protocol},
        )
        for name, title, distance in (("frechet", "Fréchet", frechet_distance), ("kernel", "Kernel", kernel_distance)):
            for key, planes in {"mean": [0, 1, 2], **{plane: [axis] for axis, plane in enumerate(PLANES)}}.items():
                value, real = (jackknife(partial(_mean_over, planes, distance), own, held_out) for own in sets)
                if name == "frechet":
                    value, real = _not_negative(value), _not_negative(real)
                finding.figures[f"{name}_{key}"] = Figure(f"{title} distance, {key}", value, real)
        return finding


def _mean_over(planes: list[int], distance: Callable[[Tensor, Tensor], float], first: Tensor, second: Tensor) -> float:
    return float(np.mean([distance(first[:, plane], second[:, plane]) for plane in planes]))


def _not_negative(estimate: Estimate) -> Estimate:
    return replace(estimate, low=estimate.low and max(estimate.low, 0.0))


class LabelIntensities:
    question = _QUESTION

    def __call__(self, study: Study) -> Finding:
        require(1, labelled_samples=study.samples.labelled, labelled_held_out_scans=study.held_out.labelled)
        low, high = study.samples.intensity.ct_window
        scale, unit = (high - low, "HU") if is_ct(study.modality) else (1000, "units of the 0-1000 scale")

        def medians(scan: Scan) -> dict[int, float]:
            assert scan.label is not None
            return label_medians(scan.image.numpy(), scan.label.numpy())

        def column(rows: list[dict[str, float]], label: int) -> list[float]:
            return [scale * row[str(label)] for row in rows if str(label) in row]

        held_out, *sets = (
            study.capped(scans.labelled).scores("medians", medians)
            for scans in (study.held_out, study.samples, study.real)
        )
        finding = Finding(f"The median inside each label, less that of the held-out scans, in {unit}. 0 is alike.")
        for label in study.samples.labels:
            value, real = (difference_of(column(rows, label), column(held_out, label)) for rows in sets)
            finding.figures[f"label_{label}"] = Figure(f"Intensity of {study.label_name(label)}", value, real)
        return finding


class PowerSpectrum:
    question = _QUESTION

    def __call__(self, study: Study) -> Finding:
        require(1, samples=study.samples, held_out_scans=study.held_out, other_real_scans=study.real)

        def spectra(scans: ScanSet) -> Tensor:
            return torch.stack(list(study.capped(scans).values("spectrum", lambda scan: radial_spectrum(scan.image))))

        held_out, samples, real = spectra(study.held_out), spectra(study.samples), spectra(study.real)
        gaps = [difference_of(fine_detail(own).tolist(), fine_detail(held_out).tolist()) for own in (samples, real)]
        middles = (BAND_EDGES - BAND_EDGES[0] / 2).tolist()
        lines = {
            name: [
                (x, y)
                for x, y in zip(middles, (own.nanmean(0) - held_out.nanmean(0)).tolist(), strict=True)
                if np.isfinite(y)
            ]
            for name, own in (("Synthetic", samples), ("Real", real))
        }
        examples = [
            [(f"{name}: {case.name}", strip_of(study, scans.read(case))) for case in scans.drawn(_EXAMPLES).cases]
            for name, scans in (("Synthetic", study.samples), ("Real", study.held_out))
        ]
        return Finding(
            "Radial power of scans scaled to unit variance, in dB over the held-out scans'. Blur is below 0, and "
            "added grain above it.",
            {"fine_detail": Figure("Power above 0.25 cycles per voxel, dB", *gaps)},
            chart=Chart("Cycles per voxel", "dB over held-out scans", lines),
            pictures=[list(row) for row in zip(*examples, strict=False)],
        )

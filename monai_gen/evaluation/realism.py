"""Does it look real?"""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from monai_gen.data.io import pictures
from monai_gen.errors import UserError
from monai_gen.evaluation.contrasts import Contrast
from monai_gen.evaluation.findings import Figure, Finding, LeftOut, require
from monai_gen.evaluation.page import Chart
from monai_gen.evaluation.round_trip import reconstruction_on_own_grid, weights_of
from monai_gen.evaluation.scans import Scan, ScanSet
from monai_gen.evaluation.study import Study
from monai_gen.metrics.distances import frechet_distance, kernel_distance, mean_over_planes
from monai_gen.metrics.features import PLANES, SliceFeatures
from monai_gen.metrics.intensity import label_medians
from monai_gen.metrics.intervals import Estimate, difference_of, jackknife
from monai_gen.metrics.spectrum import BAND_EDGES, fine_detail, radial_spectrum
from monai_gen.metrics.two_sample import classifier_auc
from monai_gen.utils.files import weights_checksum
from monai_gen.utils.modalities import is_ct
from monai_gen.weights.manifest import VOXELS

_QUESTION = "Does it look real?"
_EXAMPLES = 4
_RECONSTRUCTED = 32
_DISTANCES = ("frechet", "Fréchet", frechet_distance), ("kernel", "Kernel", kernel_distance)


def strip_of(study: Study, scan: Scan, image: Tensor | None = None, contrast: Contrast | None = None) -> Image:
    """Slices of a scan's channel, or of another image on its grid, through its rarest label and under its outline."""
    contrast = contrast or study.contrasts[0]
    array = (scan.channels[contrast.index] if image is None else image).numpy()
    label = None if scan.label is None else scan.label.numpy()
    centre = pictures.slice_centre(array.shape, label)
    if study.spatial_dims == 2:
        array, label = array[..., [centre[2]]], None if label is None else label[..., [centre[2]]]
        centre = (*centre[:2], 0)
    shown = np.nan_to_num(array)
    if is_ct(contrast.channel.modality):
        low, high = _range_of(study, contrast)
        return pictures.image_strip(shown.clip(0, 1) * (high - low) + low, "ct", centre, scan.spacing, label)
    return pictures.image_strip(1000 * shown, "unknown", centre, scan.spacing, label)


def _range_of(study: Study, contrast: Contrast) -> tuple[float, float]:
    """What 0 and 1 become in a sample's file."""
    channel = contrast.channel
    return channel.window or (study.samples.intensity.ct_window if is_ct(channel.modality) else (0, 1000))


class FeatureDistances:
    """Fréchet and kernel distances from the held-out scans, in each plane, or in 2D in that of the slices.

    It also says how well a classifier tells the samples from those scans, and with a model, how far real scans are
    once they have passed through its autoencoder.

    Args:
        extractor: see ``SliceFeatures``. If it is None or cannot be loaded, the report leaves this out.
        size: by default 224, or 112 for scans that are no larger.
        encoder, decoder: inferers for the reconstructions, such as the streaming ones.
    """

    question = _QUESTION

    def __init__(
        self, extractor: Any, *, size: int | None = None, encoder: Any = None, decoder: Any = None, **options: Any
    ) -> None:
        self.extractor, self.size, self.options = extractor, size, options
        self.encoder, self.decoder = encoder, decoder

    def extractor_for(self, scans: ScanSet) -> tuple[SliceFeatures, dict[str, Any]]:
        """The extractor at a size that suits these scans, and the plain values that its features depend on."""
        if self.extractor is None:
            raise UserError("No extractor is set.")
        shapes = np.array([facts.shape for facts in scans.all_facts])
        size = self.size or (112 if np.median(shapes[:, : scans.spatial_dims].max(1)) <= 112 else 224)
        options: dict[str, Any] = {"spatial_dims": scans.spatial_dims}
        options |= {"slices": 1} if shapes[:, 2].max() == 1 else {}
        extract = SliceFeatures(self.extractor, size=size, **options | self.options)
        weights = weights_checksum(extract.network)[:12]
        return extract, {"weights": weights, "size": size, "slices": extract.slices, "precision": extract.precision}

    def __call__(self, study: Study) -> Finding:
        require(2, samples=study.samples, held_out_scans=study.held_out, other_real_scans=study.real)
        try:
            extract, protocol = self.extractor_for(study.held_out)
        except UserError as error:
            raise LeftOut(str(error)) from error
        reference, *compared = study.capped(study.held_out), *study.equal_sets()
        held_out, *sets = (scans.by_channel("features", extract, protocol) for scans in (reference, *compared))
        finding = Finding(
            "Distances from the held-out scans, on features of slices; lower is nearer. Both columns use the same "
            "number of scans, since the Fréchet distance falls as sets grow. The classifier's AUC is 0.5 where it "
            "cannot tell the sets apart, and 1 where it always can.",
            protocol={"extractor": str(self.extractor).partition("(")[0], **protocol},
        )
        groups = [scans.groups + reference.groups for scans in compared]
        views = {"mean": [0, 1, 2], **{plane: [axis] for axis, plane in enumerate(PLANES)}}
        views = views if study.spatial_dims == 3 else {"mean": [0]}
        for contrast, (name, title, distance), key in product(study.contrasts, _DISTANCES, views):
            statistic = partial(mean_over_planes, distance, planes=views[key])
            value, real = (
                jackknife(statistic, own[contrast.index], held_out[contrast.index], group)
                for own, group in zip(sets, groups, strict=True)
            )
            if name == "frechet":
                value, real = _not_negative(value), _not_negative(real)
            figure = Figure(contrast.title(f"{title} distance, {key}"), value, real)
            finding.figures[contrast.key(f"{name}_{key}")] = figure
        for contrast in study.contrasts:
            pairs = zip(sets, groups, strict=True)
            aucs = (classifier_auc(own[contrast.index], held_out[contrast.index], group) for own, group in pairs)
            finding.figures[contrast.key("classifier_auc")] = Figure(contrast.title("A classifier's AUC"), *aucs)
        if (rebuilt := self._reconstructed(study, compared[1], extract, protocol)) is not None:
            statistic = partial(mean_over_planes, frechet_distance)
            group = compared[1].groups[:_RECONSTRUCTED] + reference.groups
            for contrast in study.contrasts:
                both = (own[contrast.index][:_RECONSTRUCTED] for own in (rebuilt, sets[1]))
                distances = (_not_negative(jackknife(statistic, own, held_out[contrast.index], group)) for own in both)
                title = contrast.title("Fréchet distance of reconstructed real scans")
                finding.figures[contrast.key("frechet_reconstructions")] = Figure(title, *distances)
        return finding

    def _reconstructed(self, study: Study, real: ScanSet, extract: SliceFeatures, protocol: object) -> Tensor | None:
        """(channels, scans, ...): the features of the first real scans' reconstructions."""
        if study.model is None or not study.model.has("autoencoder") or study.model.manifest.latent_space == VOXELS:
            return None
        codec, grid = (
            study.model.codec(extract.device, encoder=self.encoder, decoder=self.decoder),
            study.model.manifest.grid,
        )

        def features(scan: Scan) -> Tensor:
            return torch.stack([extract(image) for image in reconstruction_on_own_grid(scan, codec, grid)])

        # The autoencoder needs every channel, also those that the samples lack.
        scans = replace(real, cases=real.cases[:_RECONSTRUCTED], picked=None)
        maker = weights_of(study.model), getattr(self.decoder, "precision", "fp32"), grid
        found = torch.stack(list(scans.values("reconstructed", features, protocol, maker)), dim=1)
        return found if real.picked is None else found[list(real.picked)]


def _not_negative(estimate: Estimate) -> Estimate:
    return replace(estimate, low=estimate.low and max(estimate.low, 0.0))


class LabelIntensities:
    question = _QUESTION

    def __call__(self, study: Study) -> Finding:
        require(1, labelled_samples=study.samples.labelled, labelled_held_out_scans=study.held_out.labelled)

        def medians(scan: Scan) -> dict[str, float]:
            assert scan.label is not None
            found = (label_medians(image.numpy(), scan.label.numpy()) for image in scan.channels)
            return {f"{channel} {label}": value for channel, own in enumerate(found) for label, value in own.items()}

        def column(scans: ScanSet, rows: list[dict[str, float]], contrast: Contrast, label: int) -> list[float]:
            (low, high), key = _range_of(study, contrast), f"{contrast.index} {label}"
            return scans.by_patient((high - low) * row.get(key, np.nan) for row in rows)

        chosen = (study.capped(scans.labelled) for scans in (study.held_out, study.samples, study.real))
        held_out, *sets = ((scans, scans.scores("medians", medians)) for scans in chosen)
        units = ", ".join(contrast.title(_unit_of(contrast)) for contrast in study.contrasts)
        finding = Finding(f"The median inside each label, less that of the held-out scans, in {units}. 0 is alike.")
        for contrast, label in product(study.contrasts, study.samples.labels):
            gaps = (difference_of(column(*own, contrast, label), column(*held_out, contrast, label)) for own in sets)
            title = contrast.title(f"Intensity of {study.label_name(label)}")
            finding.figures[contrast.key(f"label_{label}")] = Figure(title, *gaps)
        return finding


def _unit_of(contrast: Contrast) -> str:
    if is_ct(contrast.channel.modality):
        return "HU"
    return "the scans' own units" if contrast.channel.window else "units of the 0-1000 scale"


class PowerSpectrum:
    question = _QUESTION

    def __call__(self, study: Study) -> Finding:
        require(1, samples=study.samples, held_out_scans=study.held_out, other_real_scans=study.real)
        spectrum = partial(radial_spectrum, spatial_dims=study.spatial_dims)
        chosen = [study.capped(scans) for scans in (study.held_out, study.samples, study.real)]
        spectra = [scans.by_channel("spectrum", spectrum) for scans in chosen]
        figures, lines, middles = {}, {}, (BAND_EDGES - BAND_EDGES[0] / 2).tolist()
        for contrast, held_out, *sets in zip(study.contrasts, *spectra, strict=True):
            pairs = zip(chosen, (held_out, *sets), strict=True)
            baseline, *details = (scans.by_patient(fine_detail(own).tolist()) for scans, own in pairs)
            gaps = (difference_of(own, baseline) for own in details)
            title = contrast.title("Power above 0.25 cycles per voxel, dB")
            figures[contrast.key("fine_detail")] = Figure(title, *gaps)
            for name, own in zip(("Synthetic", "Real"), sets, strict=True):
                points = zip(middles, (own.nanmean(0) - held_out.nanmean(0)).tolist(), strict=True)
                lines[contrast.title(name)] = [(x, y) for x, y in points if np.isfinite(y)]
        examples = _examples(study, "Synthetic", study.samples), _examples(study, "Real patient", study.held_out)
        return Finding(
            f"Radial power of scans scaled to unit variance{', within slices' * (study.spatial_dims == 2)}, in dB over "
            "the held-out scans'. Blur is below 0, and added grain above it.",
            figures,
            chart=Chart("Cycles per voxel", "dB over held-out scans", lines),
            pictures=[list(row) for row in zip(*examples, strict=False)],
        )


def _examples(study: Study, name: str, scans: ScanSet) -> list[tuple[str, Image]]:
    panels = []
    for case in scans.drawn(_EXAMPLES).cases:
        scan = scans.read(case)
        panels += [(own.title(f"{name}: {case.name}"), strip_of(study, scan, contrast=own)) for own in study.contrasts]
    return panels

"""Requests with new shapes, and a check that each image shows its mask."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from monai_gen.data import Volume
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.engines import SampleGenerator
from monai_gen.errors import UserError
from monai_gen.few_labels.cases import GUESSED
from monai_gen.few_labels.shapes import deformed, filled_in
from monai_gen.generation.maker import LoadedRequest, Verdict
from monai_gen.generation.requests import SampleRequest
from monai_gen.metrics.fidelity import dice
from monai_gen.segmentation.scans import ScanSegmenter
from monai_gen.utils.files import content_checksum
from monai_gen.utils.seeding import numpy_generator

logger = logging.getLogger(__name__)


def with_deformed_masks(
    requests: Sequence[SampleRequest],
    share: float,
    *,
    swelling: float = 1.0,
    filling: float = 0.0,
    spatial_dims: int = 3,
    seed: int = 0,
) -> list[SampleRequest]:
    """Each request with its own shape, as ``deformed`` gives it. In 2D, slices are never mixed.

    ``filling`` of them are then ``filled_in``. A request notes whether its mask is ``model-labelled``.
    """

    def load(request: SampleRequest, original: Callable[[], Volume]) -> Volume:
        mask = original()
        ras, rng = mask.to_ras(), numpy_generator(seed, "deformation", request.case.name, request.index)
        axes = WorkingGrid(spatial_dims=spatial_dims).axes(ras.shape, ras.spacing)[:spatial_dims]
        shape = deformed(ras.array[0], share, axes, rng, swelling=swelling)
        return mask.from_ras((filled_in(shape, axes, rng) if rng.random() < filling else shape)[None])

    def revised(request: SampleRequest) -> SampleRequest:
        is_bent = bool(share or swelling > 1 or filling)
        notes = {"mask_source": "model-labelled" if GUESSED in request.case.fields else "given", "deformed": is_bent}
        request = replace(request, notes=request.notes | notes)
        if not is_bent:
            return request
        digest = content_checksum(request.digest, share, swelling, filling, seed)
        return replace(request, load=partial(load, request, request.load), digest=digest)

    return list(map(revised, requests))


class PairGenerator(SampleGenerator):
    """Draws an image again, and at last rejects it, while a segmenter finds too little of its mask there.

    Args:
        least_agreement: a Dice. Keep it low: the pairs that the segmenter finds hard are those that it learns from.
        options: see ``SampleGenerator``.
    """

    def __init__(self, *, segmenter: ScanSegmenter, least_agreement: float = 0.0, **options: Any) -> None:
        self.segmenter, self.least_agreement = segmenter, least_agreement
        super().__init__(**options)

    def has_checks(self, loaded: LoadedRequest) -> bool:
        return bool(self.least_agreement) or super().has_checks(loaded)

    def check_image(self, loaded: LoadedRequest, image: Volume) -> Verdict:
        verdict = super().check_image(loaded, image)
        if verdict.rejected or not self.least_agreement:
            return verdict
        reasons = self._disagreements(loaded, image)
        return Verdict([*(verdict.faults or ()), *reasons], bool(reasons))

    def finish(self) -> None:
        try:
            super().finish()
        except UserError as error:  # Every pair was rejected, and the segmenter can still be trained.
            logger.warning(error)

    def _disagreements(self, loaded: LoadedRequest, image: Volume) -> list[str]:
        try:
            found = self.segmenter(image, loaded.modality)
        except UserError as error:
            return [f"it {error}"]
        score = dice(*(torch.from_numpy(own.array[0].astype(np.int32)) for own in (found, loaded.kept)))
        if score < self.least_agreement:
            return [f"the teacher finds its mask at a Dice of {score:.2f}, under least_agreement"]
        return []

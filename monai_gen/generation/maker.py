"""From a request to a checked sample."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from monai_gen.data.labels.names import label_ids
from monai_gen.data.modality import is_ct, modality_name
from monai_gen.data.training.dataset import case_regions
from monai_gen.data.volume import Volume, present_labels
from monai_gen.errors import UserError
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.starting_scan import GivenScan
from monai_gen.generation.synthesis import Synthesizer
from monai_gen.metrics import intensity_faults
from monai_gen.weights import Manifest

logger = logging.getLogger(__name__)

# How far outside the training range a spacing or field of view may lie without a warning.
_RANGE_TOLERANCE = 1.3


@dataclass(frozen=True)
class MadeSample:
    """Volumes on the mask's grid. ``record`` is its row in ``dataset.json``."""

    name: str
    image: Volume
    label: Volume | None
    record: dict[str, Any]
    rejected: bool = False
    companions: dict[str, Volume] = field(default_factory=dict)


class SampleMaker:
    """Draws a request's image until it passes the checks.

    Args:
        modality: by default, the mask's own if the model knows it, else the model's commonest.
        quality_check: ``reject``, ``warn`` or ``skip``; by default ``reject`` if the model has intensity limits.
        max_attempts: draws of noise for a sample before it is rejected.
        save_labels: the labels to keep in the sample's mask, by id or name; by default all.
        withhold: gives the reasons to reject an image of a modality, whatever ``quality_check`` is.
    """

    def __init__(
        self,
        *,
        synthesizer: Synthesizer,
        manifest: Manifest,
        seed: int = 0,
        modality: str | None = None,
        quality_check: str | None = None,
        max_attempts: int = 3,
        save_labels: Sequence[int | str] | None = None,
        withhold: Callable[[Volume, str], list[str]] | None = None,
    ) -> None:
        self.synthesizer, self.manifest = synthesizer, manifest
        self.seed, self.max_attempts, self.withhold = seed, max_attempts, withhold
        self.modality = modality and modality_name(modality)
        self.known_modalities = manifest.scans.modalities if manifest.scans else ["unknown"]
        self.quality_check = quality_check or ("reject" if manifest.labels.intensity_limits else "skip")
        if self.quality_check != "skip" and not manifest.labels.intensity_limits:
            logger.warning("quality_check is '%s', but this model has no intensity limits to check.", quality_check)
        self.save_labels = (
            None if save_labels is None else label_ids(save_labels, manifest.labels.names, setting="save_labels")
        )
        self._warned: set[str] = set()

    def make(self, request: SampleRequest) -> MadeSample:
        given = request.load_scan() if request.load_scan else None
        mask = given.mask if given else request.load()
        self._warn_if_unfamiliar(request, mask.to_ras())
        own = request.case.modality if request.case.modality in self.known_modalities else None
        modality = self.modality or own or self.known_modalities[0]
        image, attempts, faults, rejected = self._checked_image(request, mask, modality, given)
        if faults:
            verdict = "is rejected" if rejected else "is saved and marked as failed"
            logger.warning("%s %s: %s.", request.name, verdict, "; ".join(faults))
        if self.save_labels is not None:
            mask = Volume(mask.array * np.isin(mask.array, self.save_labels), mask.affine)
        inferer = self.synthesizer.inferer
        solver = getattr(inferer, "solver", type(inferer))
        record = {
            "modality": modality,
            "case": request.case.name,
            "labels": present_labels(mask.array),
            "seed": self.seed,
            "index": request.index,
            "solver": getattr(solver, "__name__", solver),
            "num_steps": getattr(inferer, "num_steps", None),
            "guidance": self.synthesizer.guidance,
            "attempts": attempts,
            "quality": "unchecked" if faults is None else "failed" if faults else "passed",
            "quality_faults": faults or [],
            "mask_digest": request.digest,
            **({"fields": request.fields} if request.fields else {}),
            **request.notes,
        }
        label, companions = mask if request.has_mask else None, given.companions() if given else {}
        return MadeSample(request.name, image, label, record, rejected, companions)

    def label_names(self) -> dict[int, str]:
        """Of the labels that samples keep."""
        names = self.manifest.labels.names
        return {label: name for label, name in names.items() if self.save_labels is None or label in self.save_labels}

    def _checked_image(
        self, request: SampleRequest, mask: Volume, modality: str, given: GivenScan | None
    ) -> tuple[Volume, int, list[str] | None, bool]:
        """The last image drawn, how many were drawn, its faults (None if unchecked), and whether it is rejected."""
        limits, entries = self.manifest.labels.intensity_limits, {}
        if "region" in self.synthesizer.denoiser.conditioners:
            entries = case_regions(request.case, present_labels(mask.array), self.manifest.labels.names)
            if not entries:
                raise UserError(
                    f"The model needs a body region, and {request.case.label or request.name} shows none. List the "
                    "masks in a data list with top_region_index and bottom_region_index."
                )
        checked = self.quality_check != "skip" and limits and request.has_mask and is_ct(modality) and given is None
        for attempt in range(self.max_attempts):
            key = (
                self.seed,
                request.case.name,
                request.index if request.noise_index is None else request.noise_index,
                attempt,
            )
            image = self.synthesizer(
                mask, modality=modality, noise=key, covariates=entries, fields=request.fields, given=given
            )
            faults = intensity_faults(image.array[0], mask.array[0], limits) if checked else None
            rejected = bool(faults) and self.quality_check == "reject"
            if self.withhold is not None:
                reasons = self.withhold(image, modality)
                faults, rejected = [*(faults or []), *reasons], rejected or bool(reasons)
            if not rejected:
                break
        return image, attempt + 1, faults, rejected

    def _warn_if_unfamiliar(self, request: SampleRequest, grid: Volume) -> None:
        scans = self.manifest.scans
        for name, values, limits in (
            ("spacing", np.array(grid.spacing), scans and scans.spacing_range),
            ("field of view", np.multiply(grid.spacing, grid.shape), scans and scans.field_of_view_range),
        ):
            if limits and name not in self._warned:
                low, high = np.array(limits)
                if (values * _RANGE_TOLERANCE < low).any() or (values > high * _RANGE_TOLERANCE).any():
                    self._warned.add(name)
                    logger.warning(
                        "The %s of %s is %s mm, far outside the training range of %s to %s. Expect poor samples.",
                        name, request.name, *(row.round(2).tolist() for row in (values, low, high)),
                    )  # fmt: skip

"""From a request to a checked sample."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from nibabel.affines import voxel_sizes

from monai_gen.data.labels.names import label_ids
from monai_gen.data.training.dataset import case_regions
from monai_gen.data.volume import Volume, present_labels
from monai_gen.errors import UserError, collected, raise_problems
from monai_gen.generation.contrasts import GivenContrasts
from monai_gen.generation.modalities import check_modalities, fitting_modality
from monai_gen.generation.regridding import placed_as_in_training, sampled_on
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.starting_scan import CounterfactualScan, GivenScan, InsertedScan
from monai_gen.generation.synthesis import Synthesizer
from monai_gen.metrics.intensity import intensity_faults
from monai_gen.networks.conditioned import cannot_guide
from monai_gen.utils.limits import MAX_SAMPLE_VOXELS
from monai_gen.utils.modalities import is_ct, modality_name
from monai_gen.weights.maisi.variants import drawn_label_names
from monai_gen.weights.manifest import Manifest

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


@dataclass(frozen=True)
class LoadedRequest:
    """What every attempt at a request starts from. ``kept`` is the mask with only the labels to save: ``labels``."""

    request: SampleRequest
    mask: Volume
    given: GivenScan | None
    modality: str
    regions: dict[str, Any]
    kept: Volume
    labels: Sequence[int]


class Verdict(NamedTuple):
    """``faults`` is None for an image that was not checked, and ``copies`` for one that was not compared with scans."""

    faults: list[str] | None
    rejected: bool
    copies: list[str] | None = None

    @property
    def reasons(self) -> list[str]:
        return [*(self.faults or []), *(self.copies or [])]


class CopyCheck(Protocol):
    """What a ``SampleMaker`` needs of ``monai_gen.evaluation.copying.CopyGuard``."""

    def ready(self) -> object:
        """Read the training scans, once. Every rank calls it."""

    def __call__(self, image: Volume, modality: str, mask: Volume | None) -> list[str] | None:
        """The reasons to take the image for a copy, or None if that cannot be checked."""


def _is_constant(image: Volume, mask: Volume) -> bool:
    """In any channel. Air that was filled in around a body does not count as content."""
    inside = mask.array[0] > 0
    where = inside if np.count_nonzero(inside) > 1 else True
    return any(x.min(where=where, initial=np.inf) == x.max(where=where, initial=-np.inf) for x in image.array)


class SampleMaker:
    """Draws a request's image until it passes the checks.

    Args:
        synthesizer: None for a model that has learnt lesions and has no network.
        modality: by default, the mask's own if it has one, else the model's commonest.
        quality_check: ``reject``, ``warn`` or ``skip``; by default ``reject`` if the model has intensity limits.
        max_attempts: draws of noise for a sample before it is rejected.
        save_labels: the labels to keep in the sample's mask, by id or name; by default all.
        withhold: gives the reasons to reject an image of a modality, whatever ``quality_check`` is.
        copy_guard: rejects copies of training scans. It is not asked about a sample that starts from a real scan.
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
        copy_guard: CopyCheck | None = None,
    ) -> None:
        self.synthesizer, self.manifest = synthesizer, manifest
        self.seed, self.max_attempts, self.withhold = seed, max_attempts, withhold
        self.copy_guard = copy_guard
        self.modality = modality and modality_name(modality)
        self.known_modalities = manifest.scans.modalities if manifest.scans else ["unknown"]
        self.quality_check = quality_check or ("reject" if manifest.labels.intensity_limits else "skip")
        if self.quality_check != "skip" and not manifest.labels.intensity_limits:
            logger.warning("quality_check is '%s', but this model has no intensity limits to check.", quality_check)
        self.save_labels = (
            None if save_labels is None else label_ids(save_labels, drawn_label_names(manifest), setting="save_labels")
        )
        self._warned: set[str] = set()

    def make(self, request: SampleRequest) -> MadeSample:
        loaded = self.load_request(request)
        image = self.draw_image(loaded)
        return self.settle_sample(loaded, image, self.check_image(loaded, image), check=self.check_image)

    def plan_batches(self, requests: Sequence[SampleRequest]) -> list[list[int]]:
        """The requests' positions, in the lists that are sampled together. On a CPU each is alone."""
        batches, filling = list[list[int]](), dict[tuple[int, ...], list[int]]()
        for index, request in enumerate(requests):
            size = self.synthesizer.batch_size(request.shape) if request.shape else 1
            if request.shape is None or self.manifest.target_spacing or size == 1:
                batches.append([index])
                continue
            shape = self.synthesizer.latent_shape(request.shape)
            if shape not in filling or len(filling[shape]) == size:
                filling[shape] = []
                batches.append(filling[shape])
            filling[shape].append(index)
        return batches

    def load_request(self, request: SampleRequest) -> LoadedRequest:
        given = request.load_scan() if request.load_scan else None
        mask = given.mask if given else placed_as_in_training(request.load(), request.case.label, self.manifest.scans)
        self._check_grid(request, mask.to_ras())
        kept, labels = mask, present_labels(mask.array)
        regions = self._regions(request, labels)
        if self.save_labels is not None:
            kept = Volume(mask.array * np.isin(mask.array, self.save_labels), mask.affine)
            labels = present_labels(kept.array)
        mask = request.outlined(mask) if request.outlined else mask
        return LoadedRequest(request, mask, given, self.modality_of(request), regions, kept, labels)

    def modality_of(self, request: SampleRequest) -> str:
        known = self.known_modalities
        return self.modality or fitting_modality(request.case.modality, known) or known[0]

    def check_requests(self, requests: Sequence[SampleRequest]) -> None:
        """Refuse, before any is sampled, all those that could not be."""
        if self.modality is None:
            check_modalities([request.case for request in requests if not request.load_scan], self.known_modalities)
        problems = [
            cannot_guide(name, scale)
            for name, scale in (self.synthesizer.guidance if self.synthesizer else {}).items()
            if scale not in (0, 1) and not self.synthesizer.guided.can_guide(name)
        ]
        for request in {request.case.name: request for request in requests}.values():
            if request.labels:
                with collected(problems):
                    self._regions(request, request.labels)
            if request.shape and sum(size > 1 for size in request.shape) < self.manifest.spatial_dims:
                problems.append(
                    f"{request.case.label or 'output_size'} is {list(request.shape)}, and a "
                    f"{self.manifest.spatial_dims}D model needs at least 2 voxels along each of its axes."
                )
        raise_problems("These samples cannot be made:", problems)
        if self.copy_guard and not all(request.load_scan for request in requests):
            self.copy_guard.ready()

    def _regions(self, request: SampleRequest, labels: Sequence[int]) -> dict[str, Any]:
        if not self.synthesizer or "region" not in self.synthesizer.denoiser.conditioners:
            return {}
        if not (entries := case_regions(request.case, labels, self.manifest.labels.names)):
            raise UserError(
                f"The model needs a body region, and {request.case.label or request.name} shows none. List the "
                "masks in a data list with top_region_index and bottom_region_index."
            )
        return entries

    def draw_image(self, loaded: LoadedRequest, *, attempt: int = 0) -> Volume:
        if isinstance(loaded.given, InsertedScan):
            return loaded.mask.from_ras(loaded.given.insertion.image)
        if isinstance(loaded.given, CounterfactualScan):
            options = self._options(loaded, attempt)
            return loaded.given.changed_by(
                sampled_on(self.manifest.grid, self.synthesizer.change, loaded.mask, **options)
            )
        draw = partial(sampled_on, self.manifest.grid, self.synthesizer, loaded.mask, **self._options(loaded, attempt))
        return loaded.given.completed(draw) if isinstance(loaded.given, GivenContrasts) else draw()

    def draw_batch(self, batch: Sequence[LoadedRequest]) -> list[Volume]:
        """The first attempt at each request of one of ``plan_batches``."""
        if len(batch) == 1 or isinstance(batch[0].given, GivenContrasts):
            return [self.draw_image(loaded) for loaded in batch]
        return self.synthesizer.together([{"mask": loaded.mask, **self._options(loaded, 0)} for loaded in batch])

    def _options(self, loaded: LoadedRequest, attempt: int) -> dict[str, Any]:
        request = loaded.request
        index = request.index if request.noise_index is None else request.noise_index
        return {
            "modality": loaded.modality,
            "noise": (self.seed, request.case.name, index, attempt),
            "covariates": loaded.regions,
            "fields": request.fields,
            "given": loaded.given,
        }

    def has_checks(self, loaded: LoadedRequest) -> bool:
        """Whether ``check_image`` has anything to do."""
        return self.withhold is not None or self._checks_for_copies(loaded) or self._checks_intensities(loaded)

    def _checks_for_copies(self, loaded: LoadedRequest) -> bool:
        return self.copy_guard is not None and loaded.given is None

    def _checks_intensities(self, loaded: LoadedRequest) -> bool:
        wanted = self.quality_check != "skip" and bool(self.manifest.labels.intensity_limits)
        return wanted and loaded.request.has_mask and is_ct(loaded.modality) and loaded.given is None

    def check_image(self, loaded: LoadedRequest, image: Volume) -> Verdict:
        faults = None
        if self._checks_intensities(loaded):
            faults = intensity_faults(image.array[0], loaded.mask.array[0], self.manifest.labels.intensity_limits)
        rejected = bool(faults) and self.quality_check == "reject"
        if isinstance(given := loaded.given, InsertedScan):
            # Where the user has chosen the place, there is no other to try.
            faults, rejected = given.insertion.faults, bool(given.insertion.faults) and given.outline is None
        if self.withhold is not None:
            reasons = self.withhold(image, loaded.modality)
            faults, rejected = [*(faults or []), *reasons], rejected or bool(reasons)
        copies = None
        if self.copy_guard and self._checks_for_copies(loaded):
            copies = self.copy_guard(image, loaded.modality, loaded.mask if loaded.request.has_mask else None)
        return Verdict(faults, rejected or bool(copies), copies)

    def settle_sample(
        self,
        loaded: LoadedRequest,
        image: Volume,
        verdict: Verdict,
        *,
        check: Callable[[LoadedRequest, Volume], Verdict],
    ) -> MadeSample:
        """The sample, from its first image and that image's verdict. A rejected one is drawn again."""
        request, attempts, copies = loaded.request, 1, int(bool(verdict.copies))
        while verdict.rejected and attempts < self.max_attempts:
            image = self.draw_image(loaded, attempt=attempts)
            verdict, attempts = check(loaded, image), attempts + 1
            copies += bool(verdict.copies)
        if verdict.reasons:
            outcome = "is rejected" if verdict.rejected else "is saved and marked as failed"
            logger.warning("%s %s: %s.", request.name, outcome, "; ".join(verdict.reasons))
        if _is_constant(image, loaded.mask):
            logger.warning("%s is constant. The model has had too little training, or has diverged.", request.name)
        record = self._record(loaded, attempts, verdict) | ({"copies_drawn": copies} if copies else {})
        label = loaded.kept if request.has_mask else None
        companions = loaded.given.companions(image) if loaded.given else {}
        return MadeSample(request.name, image, label, record, verdict.rejected, companions)

    def _record(self, loaded: LoadedRequest, attempts: int, verdict: Verdict) -> dict[str, Any]:
        request, faults = loaded.request, verdict.faults
        channels = self.manifest.intensity.channels if self.manifest.intensity else ()
        copy_check = "unchecked" if verdict.copies is None else "copy" if verdict.copies else "passed"
        return {
            "modality": loaded.modality,
            "case": request.case.name,
            "from_patient": request.taken_from_patient,
            **({"channels": [channel.model_dump(exclude_none=True) for channel in channels]} if channels else {}),
            "labels": loaded.labels,
            "seed": self.seed,
            "index": request.index,
            **self._how_drawn(loaded.given),
            "attempts": attempts,
            "quality": "unchecked" if faults is None else "failed" if faults else "passed",
            "quality_faults": verdict.reasons,
            **({} if loaded.given else {"copy_check": copy_check}),
            **({"fields": request.fields} if request.fields else {}),
            **request.notes,
        }

    def _how_drawn(self, given: GivenScan | None) -> dict[str, Any]:
        if isinstance(given, InsertedScan):
            return {"lesion_mm3": given.insertion.volumes, "lesion_visibility": given.insertion.visibilities}
        solver = getattr(inferer := self.synthesizer.inferer, "solver", type(inferer))
        return {
            "solver": getattr(solver, "__name__", solver),
            "num_steps": getattr(inferer, "num_steps", None),
            "guidance": self.synthesizer.guidance,
        }

    def label_names(self) -> dict[int, str]:
        """Of the labels that samples keep."""
        names, labels = drawn_label_names(self.manifest), self.manifest.labels
        names = {label: name for label, name in names.items() if not (labels.body_is_optional and label == labels.body)}
        return {label: name for label, name in names.items() if self.save_labels is None or label in self.save_labels}

    def _check_grid(self, request: SampleRequest, ras: Volume) -> None:
        scans, (shape, affine) = self.manifest.scans, self.manifest.grid.of(ras.shape, ras.affine)
        if shape != ras.shape and math.prod(shape) > MAX_SAMPLE_VOXELS:
            raise UserError(f"{request.name} is {shape} at the model's spacing, over 1024^3. Check that it is in mm.")
        for name, values, limits in (
            ("spacing", voxel_sizes(affine), scans and scans.spacing_range),
            ("field of view", voxel_sizes(affine) * shape, scans and scans.field_of_view_range),
        ):
            if limits and name not in self._warned:
                low, high = np.array(limits)
                if (values * _RANGE_TOLERANCE < low).any() or (values > high * _RANGE_TOLERANCE).any():
                    self._warned.add(name)
                    logger.warning(
                        "The %s of %s is %s mm, far outside the training range of %s to %s. Expect poor samples.",
                        name, request.name, *(row.round(2).tolist() for row in (values, low, high)),
                    )  # fmt: skip

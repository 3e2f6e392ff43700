"""Requests for samples that start from real scans."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.data.cases import Case, DataList, matched_to
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io.formats import read_image
from monai_gen.data.io.sources import read_data_list
from monai_gen.data.training.pairs import Degradation, aligned
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.generation.contrasts import ContrastFiller, roles_of
from monai_gen.generation.edits import Edit
from monai_gen.generation.modalities import check_modalities, fitting_modality
from monai_gen.generation.provenance import listed_in
from monai_gen.generation.requests import SampleRequest, check_count
from monai_gen.generation.starting_scan import GivenScan
from monai_gen.networks.latent_spaces import image_channels
from monai_gen.utils.files import array_checksum, content_checksum
from monai_gen.utils.modalities import is_ct
from monai_gen.utils.seeding import numpy_generator
from monai_gen.weights import ModelFolder


def scan_cases(
    model: ModelFolder,
    scans: Path | str | Sequence[Case],
    *,
    label: Path | None = None,
    modality: str | None = None,
    **layout: Any,
) -> list[Case]:
    """The ``scans`` setting as cases. Each gets ``modality``, else its own if the model knows it, else the model's.

    ``layout`` is ``read_data_list``'s ``image_pattern``, ``label_pattern`` and ``aliases``.
    """
    by_contrast = roles_of(model.manifest) is not None
    if isinstance(scans, Path | str):
        listed = read_data_list(scans, label=label, by_contrast=by_contrast, **layout)
        if wanted := _models_channels(model, listed):
            listed = read_data_list(scans, label=label, channels=wanted, **layout)
        raise_problems("The scans cannot be listed:", listed.problems)
        scans = listed_in(listed.cases, scans)
    manifest = model.manifest
    known = manifest.scans.modalities if manifest.scans else ["unknown"]
    if manifest.scan_task != "translation":
        kinds = {is_ct(name) for name in known}
        foreign = [f"{c.files[0]} is {c.modality}." for c in scans if c.modality and is_ct(c.modality) not in kinds]
        raise_problems(f"The model knows only {brief(known)}, but:", foreign)
    if modality is None and not by_contrast:
        # A scan that is itself translated has the source's modality.
        check_modalities([c for c in scans if c.sources or manifest.scan_task != "translation"], known)
    scans = matched_to(scans, manifest.labels.names) if manifest.labels.names else scans
    return [replace(c, modality=modality or fitting_modality(c.modality, known) or known[0]) for c in scans]


def _models_channels(model: ModelFolder, listed: DataList) -> list[str]:
    """The names by which to choose the model's own contrasts from a list that has others, or another order."""
    manifest = model.manifest
    own = manifest.intensity.channels if manifest.intensity else ()
    if not listed.channels or [c.modality for c in own] == [c.modality for c in listed.channels]:
        return []
    if own or image_channels(model.stored("autoencoder").architecture) > 1:
        return [channel.name for channel in own]
    source = getattr(manifest.with_role("scan"), "source_modality", None)
    return [source or (manifest.scans.modalities[0] if manifest.scans else "unknown")]


@dataclass(frozen=True)
class ScanPlanner:
    """Plans what the model was trained to do with a scan: edit, translate, restore or reconstruct it.

    Args:
        edit_options: as for ``Edit.of``.
        spacing: of translated scans. By default a restored scan gets the model's, and any other keeps its grid.
        degradation: applied to each scan before it is restored, to see what restoration recovers.
        interpolation_steps: for a diffusion autoencoder, samples on the way from each scan's code to the next one's.
        source_contrasts, target_contrasts: for a model of named contrasts, those to read and to write.
    """

    model: ModelFolder
    edit_options: Mapping[str, Any] | None = None
    spacing: Sequence[float] | None = None
    degradation: Degradation | None = None
    interpolation_steps: int = 0
    modality: str | None = None
    seed: int = 0
    source_contrasts: Sequence[int | str] | None = None
    target_contrasts: Sequence[int | str] | None = None

    def requests(
        self,
        scans: Path | Sequence[Case] | None,
        *,
        num_samples: int = 1,
        label: Path | None = None,
        lesion_mask: Path | None = None,
        **layout: Any,
    ) -> list[SampleRequest]:
        """Every scan is read first, so that all faults are named at once. ``layout`` is as for ``scan_cases``."""
        task = self.model.manifest.scan_task
        if task is None or not scans:
            fix = (
                f"is for {task}, so it needs --scans"
                if task
                else "takes no scans. Unset scans, or set --edit counterfactual"
            )
            raise UserError(f"The model in {self.model.path} {fix}.")
        cases = scan_cases(self.model, scans, label=label, modality=self.modality, **layout)
        cases = self._filler.to_fill(cases) if self._filler else cases
        check_count(len(cases) * (self.interpolation_steps or num_samples))
        if lesion_mask is not None:
            cases = [replace(case, fields={**case.fields, "lesion_mask": str(lesion_mask)}) for case in cases]
        requests, problems = [], []
        for case, following in zip(cases, [*cases[1:], cases[0]], strict=True):
            load = self._loader(task, case, following)
            try:
                given = load(0)
            except UserError as error:
                problems.append(str(error))
                continue
            digest = content_checksum([array_checksum(np.asarray(array)) for array in given.inputs])
            for index in range(self.interpolation_steps or num_samples):
                notes = {"from_scan": task} | ({"edit": self._edit.kind} if task == "inpainting" else {})
                notes |= self._filler.notes(case) if self._filler else {}
                requests.append(
                    SampleRequest(
                        case, index, partial(_mask_of, load, index), has_mask=task == "inpainting" or bool(case.label),
                        load_scan=partial(load, index), digest=digest, notes=notes,
                        noise_index=0 if self.interpolation_steps else None, prefetch=True,
                        shape=given.source.shape[1:] if given.original is None else None,  # An edit's box varies.
                    )
                )  # fmt: skip
        raise_problems(f"{len(problems)} scan(s) cannot be used:", problems)
        return requests

    @property
    def _rule(self) -> IntensityRule:
        return self.model.manifest.intensity or IntensityRule()

    @cached_property
    def _filler(self) -> ContrastFiller | None:
        roles = roles_of(self.model.manifest)
        return ContrastFiller(roles, self._rule, self.source_contrasts, self.target_contrasts) if roles else None

    def _loader(self, task: str, case: Case, following: Case) -> Callable[[int], GivenScan]:
        if task == "inpainting":
            return partial(self._last_edit, partial(self._edit, case, self._rule), case.name)
        if task == "reconstruction":
            return partial(self._coded, case, following)
        if self.interpolation_steps:
            raise UserError("interpolation_steps needs a diffusion autoencoder. Unset it.")
        return lambda _: self._translated(case) if task == "translation" else self._restored(case)

    @cached_property
    def _edit(self) -> Edit:
        return Edit.of(self.model, self.edit_options or {})

    @cached_property
    def _last_edit(self) -> Callable[..., GivenScan]:
        """A single sample is loaded to be checked, and at once again to be made. Only that one is kept."""
        return lru_cache(maxsize=1)(lambda edit, name, index: edit(numpy_generator(self.seed, "edit", name, index)))

    def _given(self, case: Case, source: Volume, spacing: Sequence[float] | None, **options: Any) -> GivenScan:
        """On the grid of the case's image, or on one of this spacing over the same field of view."""
        mask = self._mask(case, spacing, read_image(case.images[0], case.channels))
        ras = mask.to_ras()
        return GivenScan(mask, *aligned(source, ras.shape, ras.affine), **options)

    def _mask(self, case: Case, spacing: Sequence[float] | None, native: Volume) -> Volume:
        """The sample's grid, with the case's labels."""
        grid = native.to_ras()
        shape, affine = grid.shape, grid.affine
        if spacing is not None and not np.allclose(spacing, grid.spacing, rtol=0.01):
            step = np.diag([*np.divide(spacing, grid.spacing), 1])
            shape = tuple(np.maximum(np.rint(shape / step.diagonal()[:3]), 1).astype(int).tolist())
            step[:3, 3] = (np.subtract(grid.shape, 1) - step.diagonal()[:3] * np.subtract(shape, 1)) / 2
            affine = affine @ step
        label = case.read_label(shape, affine) or Volume(np.zeros((1, *shape), np.uint8), affine)
        return native.from_ras(label.array) if affine is grid.affine else label.oriented_like(native)

    def _translated(self, case: Case) -> GivenScan:
        if self._filler:
            return self._filler.given(case, partial(self._mask, case, self.spacing))
        modality = getattr(self.model.manifest.with_role("scan"), "source_modality", None) or "unknown"
        source = Case("source", (case.sources[0].file if case.sources else case.images[0],), modality=modality)
        return self._given(case, source.normalize(source.read_image(), self._rule), self.spacing)

    def _scaled(self, case: Case) -> tuple[Volume, tuple[Any, Any]]:
        scan = case.read_image()
        return case.normalize(scan, self._rule), self._rule.bounds(scan.array, case.modality or "unknown")

    def _restored(self, case: Case) -> GivenScan:
        (source, bounds), scans = self._scaled(case), self.model.manifest.scans
        if self.degradation is None:
            return self._given(case, source, self.spacing or (scans.spacing if scans else None), bounds=bounds)
        return self._given(
            case, self.degradation(source, numpy_generator(self.seed, case.name)), self.spacing, bounds=bounds
        )

    def _coded(self, case: Case, following: Case, index: int) -> GivenScan:
        source, bounds = self._scaled(case)
        entries = {}
        if self.interpolation_steps:
            entries = {
                "towards": self.model.manifest.grid.working(self._scaled(following)[0]).array,
                "share": index / max(self.interpolation_steps - 1, 1),
            }
        return self._given(case, source, None, bounds=bounds, entries=entries)


def _mask_of(load: Callable[[int], GivenScan], index: int) -> Volume:
    return load(index).mask

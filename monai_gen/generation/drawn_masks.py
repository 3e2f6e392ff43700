"""Requests whose masks the model's mask model draws."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.data.cases import Case
from monai_gen.data.labels import ct_labels
from monai_gen.data.labels.names import describe_labels
from monai_gen.data.volume import Volume, present_labels
from monai_gen.errors import UserError, brief
from monai_gen.generation.mask_library import fit_mask
from monai_gen.generation.requests import SampleRequest, check_count
from monai_gen.inferers.mask_context import (
    SIZE_LABELS,
    SIZE_LABELS_V2,
    context_v2,
    given_sizes,
    size_vector,
    tumours_of,
)
from monai_gen.inferers.mask_sampler import MaskSampler, grid_of
from monai_gen.utils.files import content_checksum, read_json
from monai_gen.utils.limits import MAX_SAMPLE_VOXELS
from monai_gen.utils.seeding import numpy_generator
from monai_gen.weights.maisi.variants import SIZE_TABLE, drawn_label_names
from monai_gen.weights.manifest import Manifest

logger = logging.getLogger(__name__)

_MASK_TRIES = 5


def requests_from_mask_model(
    sampler: MaskSampler,
    *,
    num_samples: int,
    shape: Sequence[int],
    spacing: Sequence[float],
    is_shape_given: bool,
    anatomy: Sequence[int],
    regions: Sequence[int],
    sizes: Mapping[str, float],
    demographics: Mapping[str, Any],
    library: Path | None,
    seed: int,
    first_index: int = 0,
) -> list[SampleRequest]:
    """A mask that lacks any of ``anatomy`` or ``regions`` is drawn again. ``library`` may hold MAISI's size table.

    A model with a code draws each mask's shape too, unless one is given.
    """
    check_count(num_samples)
    manifest, version = sampler.model.manifest, sampler.maisi_version
    if demographics and version != 2:
        raise UserError(f"demographics is for MAISI's version 2 mask model, which {sampler.model.path} lacks.")
    if regions and version is None:
        raise UserError("body_region is read from MAISI's labels, and this mask model has its own. Use anatomy.")
    if library and version != 1:
        logger.warning("mask_library is not used. With generate_masks, only MAISI's version 1 reads its size table.")
    if sampler.description.code:
        new_cases = _NewCases(sampler, shape if is_shape_given else None, spacing, anatomy, sizes, seed)
        return [new_cases.request(index, {}) for index in range(first_index, num_samples)]
    fixed, options = None, dict[str, Any]()
    stated: list[Any] | None = None
    if version == 2:
        fixed = context_v2(sizes, anatomy=anatomy, demographics=demographics)
        stated = fixed[: len(SIZE_LABELS_V2)]
        # It draws a fixed number of voxels, which must span the field of view of a larger image.
        drawn_at = np.multiply(spacing, np.maximum(np.divide(shape, sampler.description.shape), 1)).tolist()
        options = {"tumors": tumours_of(fixed, SIZE_LABELS_V2), "spacing": drawn_at}
    elif version == 1:
        asked = size_vector(sizes, anatomy=anatomy)
        fixed = size_vector(sizes, anatomy=anatomy, examples=_size_examples(library))
        # A row of the size table is a patient's, so a sample does not repeat it. It may also bring a tumour of its own.
        stated = [size if size == own else None for size, own in zip(fixed, asked, strict=True)]
        options = {"tumors": tumours_of(asked, SIZE_LABELS)}
    networks = [manifest.networks[f"mask_{part}"].sha256 for part in ("autoencoder", "unet")]
    notes = {"demographics": dict(demographics)} if demographics else {}
    requests: list[SampleRequest] = []
    for index in range(first_index, num_samples):
        context = fixed or _drawn_sizes(manifest, sizes, numpy_generator(seed, "sizes", index))
        draw = partial(sampler, context, seed, "mask", index, **options)
        sizes_digest = content_checksum(context, list(anatomy), list(shape), list(spacing), sampler.sampler.num_steps)
        requests.append(
            SampleRequest(
                Case("sample"),
                index,
                partial(_drawn_mask, draw, shape, spacing, anatomy, regions, drawn_label_names(manifest)),
                digest=content_checksum(sizes_digest, seed, networks, sorted(regions), options, sampler.guidance),
                first_digest=sizes_digest,
                from_patient="nothing",
                notes={"anatomy_sizes": stated or context, **notes},
                shape=tuple(shape),
            )
        )
    return requests


@dataclass(frozen=True)
class _NewCases:
    """Requests for which a model with a code draws the sizes, the covariates, the grid and the mask."""

    sampler: MaskSampler
    shape: Sequence[int] | None
    spacing: Sequence[float]
    anatomy: Sequence[int]
    sizes: Mapping[str, float]
    seed: int

    @cached_property
    def _manifest(self) -> Manifest:
        return self.sampler.model.manifest

    def request(self, index: int, covariates: Mapping[str, str]) -> SampleRequest:
        """What ``covariates`` leave out is drawn to suit them."""
        manifest, masks = self._manifest, self.sampler.description
        assert masks.population is not None and masks.size_labels is not None
        generator = numpy_generator(self.seed, "case", index)
        optional = zip(masks.size_labels, masks.absent, strict=True)
        wanted = [place for place, (label, absent) in enumerate(optional) if absent and label in self.anatomy]
        given = {place: round(generator.random(), 6) for place in wanted} | _given_sizes(manifest, self.sizes)
        case = masks.population.draw(generator, given, covariates)
        if math.prod(own := grid_of(case, self.spacing)) > MAX_SAMPLE_VOXELS:
            raise UserError(f"At a spacing of {list(self.spacing)} mm, a mask is {own}, over 1024^3. Raise spacing.")
        shape = tuple(self.shape or own)
        draw = partial(self.sampler.of_case, case, self.spacing, self.seed, "mask", index)
        made_by = manifest.networks["mask_unet"].sha256, self.sampler.sampler.num_steps, self.seed
        # Not the whole case, whose last digits may differ between machines.
        asked = sorted(given.items()), dict(covariates), list(self.anatomy), shape, list(self.spacing)
        return SampleRequest(
            Case("sample", fields=dict(case.covariates)),
            index,
            partial(_drawn_mask, draw, shape, self.spacing, self.anatomy, (), drawn_label_names(manifest)),
            digest=content_checksum(made_by, asked),
            from_patient="nothing",
            notes={"anatomy_sizes": list(case.sizes)},
            shape=shape,
            for_row=partial(self.request, index) if masks.population.covariates else None,
        )


def _given_sizes(manifest: Manifest, sizes: Mapping[str, float]) -> dict[int, float]:
    masks = manifest.mask_model
    assert masks is not None and masks.size_labels is not None
    optional = [label for label, share in zip(masks.size_labels, masks.absent, strict=True) if share]
    return given_sizes(sizes, masks.size_labels, manifest.labels.names, optional)


def _drawn_sizes(manifest: Manifest, sizes: Mapping[str, float], generator: np.random.Generator) -> list[float]:
    """The context of a mask model of formats 1 to 3. Sizes that are left out are drawn from its distribution."""
    assert manifest.mask_model is not None and manifest.mask_model.sizes is not None
    given = _given_sizes(manifest, sizes)
    return [given.get(index, size) for index, size in enumerate(manifest.mask_model.sizes.draw(generator))]


def _size_examples(library: Path | None) -> list[list[float]]:
    if library is None:
        logger.info("There is no size table from MAISI's mask_library, so organ sizes that are not given are 0.5.")
        return []
    if not (path := (library if library.is_dir() else library.parent) / SIZE_TABLE).exists():
        logger.warning("mask_library is not used: it has no %s. Organ sizes that are not given are 0.5.", SIZE_TABLE)
        return []
    return [entry["organ_size"] for entry in read_json(path)]


def _drawn_mask(
    draw: Callable[[int], Volume],
    shape: Sequence[int],
    spacing: Sequence[float],
    anatomy: Sequence[int],
    regions: Sequence[int],
    names: Mapping[int, str],
) -> Volume:
    for attempt in range(_MASK_TRIES):
        mask = fit_mask(draw(attempt), shape, spacing, anatomy)
        labels = present_labels(mask.array)
        shown = ct_labels.regions_present(labels)
        missing = [describe_labels([label], names) for label in anatomy if label not in labels]
        missing += [f"the {list(ct_labels.REGIONS)[region]} region" for region in regions if region not in shown]
        if not missing:
            return mask
    raise UserError(
        f"{_MASK_TRIES} generated masks in a row lacked {brief(missing)}. Enlarge output_size or spacing, change "
        "anatomy_sizes, or use a mask_library."
    )

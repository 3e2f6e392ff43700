"""Requests whose masks the model's mask model draws."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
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
from monai_gen.inferers.mask_sampler import MaskSampler
from monai_gen.utils.files import content_checksum, read_json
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
    anatomy: Sequence[int],
    regions: Sequence[int],
    sizes: Mapping[str, float],
    demographics: Mapping[str, Any],
    library: Path | None,
    seed: int,
    first_index: int = 0,
) -> list[SampleRequest]:
    """A mask that lacks any of ``anatomy`` or ``regions`` is drawn again. ``library`` may hold MAISI's size table."""
    check_count(num_samples)
    manifest, version = sampler.model.manifest, sampler.maisi_version
    if demographics and version != 2:
        raise UserError(f"demographics is for MAISI's version 2 mask model, which {sampler.model.path} lacks.")
    if regions and version is None:
        raise UserError("body_region is read from MAISI's labels, and this mask model has its own. Use anatomy.")
    if library and version != 1:
        logger.warning("mask_library is not used. With generate_masks, only MAISI's version 1 reads its size table.")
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


def _drawn_sizes(manifest: Manifest, sizes: Mapping[str, float], generator: np.random.Generator) -> list[float]:
    """The context of a mask model that was trained here. Sizes that are left out are drawn from its distribution."""
    masks = manifest.mask_model
    assert masks is not None and masks.size_labels is not None and masks.sizes is not None
    optional = [label for label, share in zip(masks.size_labels, masks.sizes.absent, strict=True) if share]
    given = given_sizes(sizes, masks.size_labels, manifest.labels.names, optional)
    return [given.get(index, size) for index, size in enumerate(masks.sizes.draw(generator))]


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

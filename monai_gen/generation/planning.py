"""Turns the settings of generation into requests, and says before sampling what the model is not fit for."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from monai_gen.data.cases import Case
from monai_gen.data.io.formats import MAX_LABEL
from monai_gen.data.labels import ct_labels
from monai_gen.data.labels.lesions import vary_lesions
from monai_gen.data.labels.names import describe_labels, label_ids, name_key
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, brief
from monai_gen.files import content_checksum, read_json
from monai_gen.generation.mask_library import fit_mask, read_library, requests_from_library
from monai_gen.generation.requests import SampleRequest, mask_cases, requests_from_masks, requests_without_masks
from monai_gen.inferers.mask_sampler import MaskSampler, size_vector
from monai_gen.inferers.streaming.inferers import StreamingDecoder
from monai_gen.seeding import numpy_generator
from monai_gen.weights import Manifest, ModelFolder

logger = logging.getLogger(__name__)

_MASK_TRIES = 5


def plan_samples(
    model: ModelFolder,
    *,
    masks: Path | Sequence[Case] | None = None,
    mask_library: Path | None = None,
    generate_masks: bool = False,
    num_samples: int = 1,
    output_size: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    body_region: Sequence[str] = (),
    anatomy: Sequence[int | str] = (),
    anatomy_sizes: Mapping[str, float] | None = None,
    mask_steps: int | None = None,
    decoder: StreamingDecoder | None = None,
    device: torch.device | None = None,
    seed: int = 0,
) -> list[SampleRequest]:
    """Requests from mask files, from a library, from the mask model, or without masks. See ``docs/generation.md``.

    A model that starts from scans has none: ``ScanPlanner`` makes those.
    """
    manifest = model.manifest
    model.stored("transformer" if model.has("transformer") else "unet")
    if manifest.scan_task:
        if generate_masks or mask_library or isinstance(masks, Path | str):
            raise UserError(f"The model in {model.path} is for {manifest.scan_task}. Give it scans, and no masks.")
        return []
    assert manifest.scans is not None
    names = manifest.labels.names
    shape, voxel = output_size or manifest.scans.shape, spacing or manifest.scans.spacing
    wanted = label_ids(anatomy, names, setting="anatomy")
    regions = [ct_labels.region_index(name) for name in body_region]
    cases = mask_cases(masks) if isinstance(masks, Path | str) or masks and manifest.follows_masks else []
    generate_masks = generate_masks or bool(anatomy_sizes)
    if (cases or mask_library or generate_masks) and not manifest.follows_masks:
        model.stored("controlnet")
    if cases:
        chosen = {"output_size": output_size, "spacing": spacing, "anatomy": anatomy, "mask_library": mask_library}
        if unused := [name for name, value in (chosen | {"generate_masks": generate_masks}).items() if value]:
            raise UserError(f"With masks, each sample follows its mask on that mask's grid. Unset {brief(unused)}.")
        requests = requests_from_masks(cases, num_samples)
    elif generate_masks:
        sampler = MaskSampler(
            model, decoder=decoder or StreamingDecoder(), device=device or torch.device("cpu"), num_steps=mask_steps
        )
        own = sampler.description.size_labels is not None
        fixed = None if own else size_vector(anatomy_sizes or {}, anatomy=wanted, examples=_size_examples(mask_library))
        requests = []
        for index in range(num_samples):
            sizes = fixed or sampler.drawn_sizes(anatomy_sizes or {}, seed, "sizes", index)
            draw = partial(_drawn_mask, partial(sampler, sizes, seed, "mask"), shape, voxel, wanted, names, index)
            digest = content_checksum(sizes, wanted, list(shape), list(voxel), sampler.sampler.num_steps)
            notes = {"anatomy_sizes": sizes}
            requests.append(SampleRequest(Case("sample"), index, draw, digest=digest, notes=notes, shape=tuple(shape)))
    elif mask_library:
        tumors = [
            label
            for label in ct_labels.TUMORS
            if name_key(names.get(label, "")) == name_key(ct_labels.LABEL_NAMES[label])
        ]
        requests = requests_from_library(
            read_library(mask_library), num_samples=num_samples, shape=shape, spacing=voxel, anatomy=wanted,
            regions=regions, tumors=tumors, label_names=names, seed=seed,
        )  # fmt: skip
    elif wanted:
        raise UserError("anatomy chooses among masks. Set mask_library, or use --generate_masks true.")
    else:
        requests = requests_without_masks(num_samples, shape, voxel)
        case = Case("sample", fields=ct_labels.region_vectors(regions or [ct_labels.region_index("abdomen")]))
        requests = [replace(request, case=case) for request in requests]
    _check_labels(requests, manifest)
    return requests


def _size_examples(library: Path | None) -> list[list[float]]:
    folder = None if library is None else library if library.is_dir() else library.parent
    if folder is None or not (path := folder / "all_anatomy_size_conditions.json").exists():
        logger.info("There is no size table from MAISI's mask_library, so organ sizes that are not given are 0.5.")
        return []
    return [entry["organ_size"] for entry in read_json(path)]


def _drawn_mask(
    draw: Callable[..., Volume],
    shape: Sequence[int],
    spacing: Sequence[float],
    wanted: Sequence[int],
    names: Mapping[int, str],
    index: int,
) -> Volume:
    for attempt in range(_MASK_TRIES):
        mask = fit_mask(draw(index, attempt), shape, spacing, wanted)
        if not (missing := [label for label in wanted if not (mask.array == label).any()]):
            return mask
    raise UserError(
        f"{_MASK_TRIES} generated masks in a row lacked {describe_labels(missing, names)}. Enlarge output_size or "
        "spacing, change anatomy_sizes, or use a mask_library."
    )


def _check_labels(requests: Sequence[SampleRequest], manifest: Manifest) -> None:
    present = {label for request in requests for label in request.labels}
    if not present:
        return
    labels = manifest.labels
    bits = manifest.label_bits or MAX_LABEL.bit_length()
    if too_large := {request.case.label: max(request.labels) for request in requests if max(request.labels) >= 2**bits}:
        found = brief(f"{path} has {label}" for path, label in too_large.items())
        raise UserError(f"The model reads labels 0-{2**bits - 1}, but {found}. Renumber them.")
    if unseen := present - {0, *labels.seen}:
        affected = dict.fromkeys(request.case.name for request in requests if unseen & set(request.labels))
        logger.warning(
            "The model never saw the labels %s, which are in %s.",
            describe_labels(unseen, labels.names),
            brief(affected),
        )
    if labels.body is not None and (
        bare := [r.case.name for r in requests if r.labels and labels.body not in r.labels]
    ):
        logger.warning(
            "The model expects the body label, %d, around the organs, and %s lack(s) it. The maisi bundle's "
            "map_masks.yaml adds it from the CT.", labels.body, brief(dict.fromkeys(bare)),
        )  # fmt: skip


def with_varied_lesions(
    requests: Sequence[SampleRequest],
    model: ModelFolder,
    *,
    scale: Sequence[float] | None = None,
    shift_mm: float = 0.0,
    seed: int = 0,
) -> list[SampleRequest]:
    """The requests, each with its lesions resized by a factor within ``scale`` and moved up to ``shift_mm``."""
    if scale is None and not shift_mm:
        return list(requests)
    hosts = getattr(model.manifest.with_role("mask"), "lesions", {})
    if not hosts or not all(request.has_mask for request in requests):
        raise UserError("lesion_scale and lesion_shift_mm need masks, and a model that was trained with roi_labels.")
    if "bone lesion" in model.manifest.labels.names.get(128, ""):
        hosts = {**hosts, 128: ct_labels.BONES}

    def varied(request: SampleRequest) -> Volume:
        mask = request.load()
        ras, rng = mask.to_ras(), numpy_generator(seed, "lesions", request.case.name, request.index)
        array = vary_lesions(ras.array[0], hosts, rng, spacing=ras.spacing, scale=scale or (1, 1), shift_mm=shift_mm)
        return mask.from_ras(np.asarray(array)[None])

    return [replace(request, load=partial(varied, request)) for request in requests]

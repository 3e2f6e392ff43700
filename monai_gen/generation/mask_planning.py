"""Requests that follow masks: from files, a library or the mask model, with a check of their labels."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_gen.data.cases import Case, matched_to
from monai_gen.data.io.formats import MAX_LABEL
from monai_gen.data.labels import ct_labels
from monai_gen.data.labels.lesions import vary_lesions
from monai_gen.data.labels.names import describe_labels, label_ids, name_key
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, brief
from monai_gen.generation.drawn_masks import requests_from_mask_model
from monai_gen.generation.mask_library import LibraryMask, read_library, requests_from_library
from monai_gen.generation.requests import SampleRequest, mask_cases, requests_from_masks, requests_without_masks
from monai_gen.inferers.mask_sampler import MaskSampler
from monai_gen.inferers.streaming.inferers import StreamingDecoder
from monai_gen.utils.files import content_checksum
from monai_gen.utils.seeding import numpy_generator
from monai_gen.weights import ModelFolder
from monai_gen.weights.maisi.variants import drawn_label_names, has_published_controlnet
from monai_gen.weights.manifest import Manifest

logger = logging.getLogger(__name__)

_GRID = ("output_size", "spacing")
_CHOICE = ("mask_library", "anatomy", "body_region")
_MASK_MODEL = ("generate_masks", "anatomy_sizes", "demographics", "mask_steps", "mask_model_guidance")


def refuse_unused(settings: Mapping[str, Any], used: Collection[str], reason: str) -> None:
    """False and 0 count as set."""
    given = (name for name, value in settings.items() if value or isinstance(value, int | float))
    if unused := [name for name in given if name not in used]:
        raise UserError(f"{reason} Unset {brief(unused)}.")


def mask_requests(
    model: ModelFolder,
    masks: Path | Sequence[Case] | None,
    settings: Mapping[str, Any],
    indices: range,
    *,
    decoder: StreamingDecoder | None = None,
    device: torch.device | None = None,
    seed: int = 0,
    aliases: Mapping[str, int | str] | None = None,
) -> list[SampleRequest]:
    """Requests from the source of masks that ``settings``, which are arguments of ``plan_samples``, choose."""
    settings = defaultdict(lambda: None, settings)
    manifest = model.manifest
    assert manifest.scans is not None
    grid: dict[str, Any] = {
        "shape": settings["output_size"] or manifest.scans.shape,
        "spacing": settings["spacing"] or manifest.scans.spacing,
        "num_samples": indices.stop,
        "first_index": indices.start,
    }
    anatomy = label_ids(settings["anatomy"] or (), drawn_label_names(manifest), setting="anatomy")
    regions = [ct_labels.region_index(name) for name in settings["body_region"] or ()]
    choice: dict[str, Any] = grid | {"anatomy": anatomy, "regions": regions, "seed": seed}
    # A pipeline passes its held-out cases even to a model that follows no masks.
    cases = mask_cases(masks) if isinstance(masks, Path | str) or masks and manifest.follows_masks else []
    library, sizes, demographics = settings["mask_library"], settings["anatomy_sizes"], settings["demographics"]
    draws_masks = settings["generate_masks"] or sizes or demographics
    if (cases or library or draws_masks) and not manifest.follows_masks:
        model.stored("controlnet")
    if cases:
        refuse_unused(settings, (), "With masks, each sample follows its mask on that mask's grid.")
        requests = requests_from_masks(matched_to(cases, manifest.labels.names), indices.stop, indices.start)
    elif draws_masks:
        refuse_unused(settings, (*_GRID, *_CHOICE, *_MASK_MODEL), "The mask model draws each mask anew.")
        sampler = MaskSampler(
            model,
            decoder=decoder or StreamingDecoder(),
            device=device or torch.device("cpu"),
            num_steps=settings["mask_steps"],
            guidance=settings["mask_model_guidance"],
        )
        choice["is_shape_given"] = bool(settings["output_size"])
        requests = requests_from_mask_model(
            sampler, sizes=sizes or {}, demographics=demographics or {}, library=library, **choice
        )
    elif library:
        reason = "The masks come from mask_library, and the mask model runs only with generate_masks."
        refuse_unused(settings, (*_GRID, *_CHOICE, "augment_masks"), reason)
        requests = _from_library(
            read_library(library, manifest.labels.names, aliases, manifest.scans),
            manifest,
            settings["augment_masks"],
            **choice,
        )
    elif anatomy:
        raise UserError("anatomy chooses among masks. Set mask_library, or use --generate_masks true.")
    else:
        reason = "Without masks, mask_library or generate_masks, images follow no mask."
        refuse_unused(settings, [*_GRID, *["body_region"] * bool(manifest.conditioner("RegionConditioner"))], reason)
        case = Case("sample", fields=ct_labels.region_vectors(regions or [ct_labels.region_index("abdomen")]))
        requests = [replace(request, case=case) for request in requests_without_masks(**grid)]
    _check_labels(requests, manifest)
    # The body label of a patient's mask is that patient's skin.
    return [
        replace(request, from_patient="outline")
        if request.from_patient == "mask" and manifest.labels.body in request.labels
        else request
        for request in requests
    ]


def _lesion_hosts(manifest: Manifest) -> dict[int, Sequence[int]]:
    hosts = dict(getattr(manifest.with_role("mask"), "lesions", {}))
    if hosts and "bone lesion" in manifest.labels.names.get(128, ""):
        hosts[128] = ct_labels.BONES
    return hosts


def _from_library(
    masks: Sequence[LibraryMask], manifest: Manifest, augment: bool | None, **choice: Any
) -> list[SampleRequest]:
    names = manifest.labels.names
    tumors = [
        label for label in ct_labels.TUMORS if name_key(names.get(label, "")) == name_key(ct_labels.LABEL_NAMES[label])
    ]
    augment = has_published_controlnet(manifest) if augment is None else augment
    hosts = _lesion_hosts(manifest)
    return requests_from_library(masks, tumors=tumors, label_names=names, augment=augment, lesions=hosts, **choice)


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
    bare = [request.case.name for request in requests if request.labels and labels.body not in request.labels]
    if bare and labels.body is not None and not labels.body_is_optional:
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
    hosts = _lesion_hosts(model.manifest)
    if not hosts or not all(request.has_mask for request in requests):
        raise UserError("lesion_scale and lesion_shift_mm need masks, and a model that was trained with roi_labels.")

    def varied(request: SampleRequest, load: Callable[[], Volume]) -> Volume:
        mask = load()
        ras, rng = mask.to_ras(), numpy_generator(seed, "lesions", request.case.name, request.index)
        array = vary_lesions(ras.array[0], hosts, rng, spacing=ras.spacing, scale=scale or (1, 1), shift_mm=shift_mm)
        return mask.from_ras(np.asarray(array)[None])

    def revised(request: SampleRequest) -> SampleRequest:
        first_mask, for_row = request.first_mask if request.first_digest else request.load, request.for_row
        return replace(
            request,
            load=partial(varied, request, request.load),
            digest=content_checksum(request.digest, [float(x) for x in (*(scale or (1, 1)), shift_mm)], seed),
            for_row=for_row and (lambda row: revised(for_row(row))),
            first_digest=request.first_digest or request.digest,
            first_mask=first_mask and partial(varied, request, first_mask),
        )

    return [revised(request) for request in requests]

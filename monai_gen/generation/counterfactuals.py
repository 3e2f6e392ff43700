"""Requests for a real scan as it would be with other covariates or text."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from monai_gen.data.cases import Case
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io.columns import column_key
from monai_gen.data.io.formats import read_image
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, brief, collected, raise_problems
from monai_gen.generation.fields import Columns, Row, Values
from monai_gen.generation.regridding import placed_as_in_training
from monai_gen.generation.requests import SampleRequest, check_count
from monai_gen.generation.starting_scan import COUNTERFACTUAL, CounterfactualScan
from monai_gen.utils.files import array_checksum, content_checksum
from monai_gen.weights import ModelFolder
from monai_gen.weights.manifest import Manifest

logger = logging.getLogger(__name__)


def check_model(model: ModelFolder, columns: Columns) -> None:
    manifest = model.manifest
    if not columns.readers:
        reason = "reads no covariate and no text. Train one with covariates or text_column"
    elif manifest.is_student or model.has("transformer"):
        reason = "is a few-step student or a token model, which cannot invert a scan. Use a diffusion model"
    elif manifest.scan_task in ("translation", "restoration"):
        reason = f"is for {manifest.scan_task}. Unset edit, and it uses covariate_values for that"
    else:
        return
    raise UserError(f"edit is {COUNTERFACTUAL}, but the model in {model.path} {reason}.")


def counterfactual_requests(
    model: ModelFolder,
    cases: Sequence[Case],
    columns: Columns,
    wanted: Sequence[Row],
    indices: range,
    *,
    scan_values: Values | None = None,
    keep_mask: bool = False,
) -> list[SampleRequest]:
    """Every scan is read first, so that all faults are named at once. Each case has its own values as its fields.

    Args:
        wanted: the rows that the requests will be steered by.
        scan_values: the scans' own values, over those in their rows.
        keep_mask: follow each scan's label map, and save it. Otherwise the inversion alone keeps the anatomy, since a
            mask would hold a lesion in place.
    """
    manifest, (given, *more) = model.manifest, columns.rows(scan_values, setting="scan_values")
    if more:
        raise UserError("scan_values has several rows. Give one value for each column, or list the scans with theirs.")
    if not (changed := {*columns.text, *(name for row in wanted for name in row)}):
        logger.warning("Neither covariate_values nor text is set, so each counterfactual equals its scan.")
    check_count(len(cases) * indices.stop)
    # A ControlNet that reads columns cannot be left out, and an inpainting model takes an empty mask for no lesion.
    needs_mask = keep_mask or any(item.build().columns for item in manifest.control_conditioners)
    if needs_mask and not manifest.follows_masks:
        model.stored("controlnet")
    requests, problems = list[SampleRequest](), list[str]()
    for case in cases:
        with collected(problems, prefix=f"{case.name}: "):
            own = columns.fields_of(case, given)
            if unknown := [name for name, value in own.items() if not value and column_key(name) in changed]:
                raise UserError(f"its own {brief(unknown)} is not known. Add that to its row, or set scan_values.")
            if needs_mask and not case.label:
                raise UserError("it has no label map to follow. Give one as label, or in its row.")
            has_mask = needs_mask or (manifest.scan_task == "inpainting" and bool(case.label))
            load = partial(_scan, case, own, manifest, has_mask)
            scan, case = load(), replace(case, fields={**case.fields, **given})
            arrays = scan.scan, scan.mask.array, scan.mask.affine.round(4)
            facts: dict[str, Any] = {
                "has_mask": has_mask,
                "load_scan": load,
                "digest": content_checksum([array_checksum(array) for array in arrays], own, has_mask),
                "notes": {"from_scan": COUNTERFACTUAL, "edit": COUNTERFACTUAL, "scan_fields": own},
                "prefetch": True,
            }
            requests += [SampleRequest(case, index, partial(_mask_of, load), **facts) for index in indices]
    raise_problems(f"{len(problems)} scan(s) cannot be used:", problems)
    return requests


def _scan(case: Case, own: Row, manifest: Manifest, has_mask: bool) -> CounterfactualScan:
    native, scan = read_image(case.images[0], case.channels), case.read_image()
    label = case.read_label(scan.shape, scan.affine) if has_mask else None
    mask = native.from_ras(np.zeros((1, *scan.shape), np.uint8) if label is None else label.array)
    mask, scan = (placed_as_in_training(x, case.images[0], manifest.scans) for x in (mask, native.from_ras(scan.array)))
    scan, rule = scan.to_ras(), manifest.intensity or IntensityRule()
    hidden = np.full((1, *scan.shape), manifest.scan_task == "inpainting")  # Such a model copies what it is shown.
    source, modality = case.normalize(scan, rule).array, case.modality or "unknown"
    return CounterfactualScan(mask, source, hidden, scan=scan.array, own_fields=own, rule=rule, modality=modality)


def _mask_of(load: Callable[[], CounterfactualScan]) -> Volume:
    return load().mask

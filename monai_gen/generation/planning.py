"""Turns the settings of generation into requests, and says before sampling what the model is not fit for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from monai_gen.data.cases import Case
from monai_gen.data.training.pairs import Degradation
from monai_gen.errors import UserError
from monai_gen.generation.contrasts import roles_of
from monai_gen.generation.counterfactuals import check_model, counterfactual_requests
from monai_gen.generation.fields import Columns, Values
from monai_gen.generation.mask_planning import mask_requests, refuse_unused, with_varied_lesions
from monai_gen.generation.outlines import with_outlines
from monai_gen.generation.provenance import cases_of_split
from monai_gen.generation.requests import SampleRequest, mask_cases
from monai_gen.generation.scan_planning import ScanPlanner, scan_cases
from monai_gen.generation.starting_scan import COUNTERFACTUAL
from monai_gen.inferers.streaming.inferers import StreamingDecoder
from monai_gen.weights import ModelFolder


def plan_samples(
    model: ModelFolder,
    *,
    num_samples: int = 1,
    first_index: int = 0,
    masks: Path | Sequence[Case] | None = None,
    mask_split: str | None = None,
    data: Path | None = None,
    layout: Mapping[str, Any] | None = None,
    mask_library: Path | None = None,
    generate_masks: bool = False,
    output_size: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    body_region: Sequence[str] = (),
    anatomy: Sequence[int | str] = (),
    anatomy_sizes: Mapping[str, float] | None = None,
    demographics: Mapping[str, Any] | None = None,
    mask_steps: int | None = None,
    mask_model_guidance: float | None = None,
    augment_masks: bool | None = None,
    lesion_scale: Sequence[float] | None = None,
    lesion_shift_mm: float = 0.0,
    outline_from_scans: bool = False,
    scans: Path | Sequence[Case] | None = None,
    label: Path | None = None,
    lesion_mask: Path | None = None,
    edit_options: Mapping[str, Any] | None = None,
    degradation: Degradation | None = None,
    interpolation_steps: int = 0,
    source_contrasts: Sequence[int | str] | None = None,
    target_contrasts: Sequence[int | str] | None = None,
    text: str | None = None,
    covariate_values: Values | None = None,
    scan_values: Values | None = None,
    keep_mask: bool = False,
    modality: str | None = None,
    decoder: StreamingDecoder | None = None,
    device: torch.device | None = None,
    seed: int = 0,
) -> list[SampleRequest]:
    """A request for each sample: from mask files, a library, the mask model or real scans, or without a mask.

    Most arguments are the settings of ``generate.yaml`` of the same name, which ``docs/generation.md`` explains. One
    that the chosen source has no use for is refused.

    Args:
        model: the model that will sample.
        num_samples: for each mask or scan, or in all where there are none; and that for each row of values.
        first_index: leave out the samples with a lower index.
        masks: a label map, a folder, a data list or cases.
        mask_split: keep only the masks or scans of the model's ``training`` or ``held_out`` patients.
        data: the data set that ``mask_split`` divides, if ``masks`` is not set.
        layout: ``image_pattern``, ``label_pattern`` and ``aliases``, as for ``read_data_list``. The patterns
            describe ``data`` if that is set, and else ``masks`` or ``scans``.
        mask_library: masks to choose from, which are fitted to the output's grid.
        generate_masks: let the model's mask model draw each mask.
        output_size, spacing: the grid, where no mask or scan gives it. By default it is the model's usual one.
        body_region, anatomy: the regions and labels that a chosen or drawn mask must show.
        anatomy_sizes, demographics: what the mask model is asked for.
        mask_steps, mask_model_guidance: the mask model's number of steps and its guidance; by default its own.
        augment_masks: vary each library mask a little; by default only for MAISI's published ControlNet.
        lesion_scale, lesion_shift_mm: resize each lesion by a factor within this range, and move it up to this far.
        outline_from_scans: take the body's outline from each mask's own CT, which makes the sample patient data.
        scans: the real scans for a model that edits, translates or reconstructs them.
        label, lesion_mask: a single scan's label map, and where to insert a lesion into it.
        edit_options, degradation, interpolation_steps: as for ``monai_gen.generation.scan_planning.ScanPlanner``.
        source_contrasts, target_contrasts: which of a model's named contrasts to read, and which to write.
        text, covariate_values: the sentence and covariates; by default each case's own. Lists of values, rows or a
            table's file give samples for each combination or row.
        scan_values, keep_mask: for a counterfactual, the scans' own values, and whether to follow their label maps.
        modality: of the samples that start from scans; by default each scan's own.
        decoder, device: how and where the mask model runs.
        seed: decides which masks are chosen, drawn and varied.

    Example::

        requests = plan_samples(ModelFolder.open("run/model"), masks="my_masks", num_samples=4)
    """
    if model.manifest.lesions is None:
        model.stored("transformer" if model.has("transformer") else "unet")
    settings = {
        "output_size": output_size,
        "spacing": spacing,
        "anatomy": anatomy,
        "body_region": body_region,
        "mask_library": mask_library,
        "augment_masks": augment_masks,
        "generate_masks": generate_masks or None,
        "anatomy_sizes": anatomy_sizes,
        "demographics": demographics,
        "mask_steps": mask_steps,
        "mask_model_guidance": mask_model_guidance,
    }
    if mask_split and isinstance(scans, Path | str):
        scans = cases_of_split(model, scans, mask_split, **layout_of(scans, data, layout))
    elif mask_split and not scans and not isinstance(masks, list):
        source = masks if isinstance(masks, Path | str) else data
        masks = cases_of_split(model, source, mask_split, **layout_of(source, data, layout))
    columns, counterfactual = Columns(model.manifest, text), is_counterfactual(edit_options)
    rows = columns.rows(covariate_values)
    indices = range(first_index // len(rows), num_samples)
    if counterfactual:
        check_model(model, columns)
    else:
        refuse_unused({"scan_values": scan_values, "keep_mask": keep_mask or None}, (), "edit is not counterfactual.")
    if task := COUNTERFACTUAL if counterfactual else model.manifest.scan_task:
        of_masks = {
            "masks": masks if isinstance(masks, Path | str) else None,
            "lesion_scale": lesion_scale,
            "lesion_shift_mm": lesion_shift_mm or None,
        }
        if counterfactual:
            of_others = {"lesion_mask": lesion_mask, "interpolation_steps": interpolation_steps or None}
            refuse_unused(settings | of_masks | of_others, (), "A counterfactual starts from scans, on their grids.")
        reason = f"The model in {model.path} is for {task}. Give it scans, and no masks."
        refuse_unused(settings | of_masks, ["spacing"], reason)
    contrasts: dict[str, Any] = {"source_contrasts": source_contrasts, "target_contrasts": target_contrasts}
    if roles_of(model.manifest):
        refuse_unused({"modality": modality}, (), "This model's contrasts are chosen with target_contrasts.")
    else:
        refuse_unused(contrasts, (), f"The model in {model.path} was not trained on named contrasts.")
    patterns = layout_of(scans, data, layout) if isinstance(scans, Path | str) else {}
    if counterfactual:
        if not scans:
            raise UserError("edit is counterfactual, so it needs --scans.")
        cases = scan_cases(model, scans, label=label, modality=modality, **patterns)
        requests = counterfactual_requests(
            model, cases, columns, rows, indices, scan_values=scan_values, keep_mask=keep_mask
        )
    elif task or scans:
        planner = ScanPlanner(model, edit_options, spacing, degradation, interpolation_steps, modality, seed)
        planner = replace(planner, **contrasts)
        requests = planner.requests(scans, num_samples=num_samples, label=label, lesion_mask=lesion_mask, **patterns)
    else:
        if isinstance(masks, Path | str):
            if not model.manifest.follows_masks:
                model.stored("controlnet")
            masks = mask_cases(masks, **layout_of(masks, data, layout))
        aliases = (layout or {}).get("aliases")
        requests = mask_requests(
            model, masks, settings, indices, decoder=decoder, device=device, seed=seed, aliases=aliases
        )
        requests = with_varied_lesions(requests, model, scale=lesion_scale, shift_mm=lesion_shift_mm, seed=seed)
        requests = with_outlines(requests, model, wanted=outline_from_scans)
    return [request for request in columns.for_each_row(requests, rows) if request.index >= first_index]


def is_counterfactual(edit_options: Mapping[str, Any] | None) -> bool:
    return (edit_options or {}).get("kind") == COUNTERFACTUAL


def layout_of(source: Path | str | None, data: Path | None, layout: Mapping[str, Any] | None) -> dict[str, Any]:
    """The patterns and aliases that apply to this source."""
    is_described = data is None or (source is not None and Path(source).resolve() == Path(data).resolve())
    return {name: value for name, value in (layout or {}).items() if value and (is_described or name == "aliases")}


def needs_controlnet(requests: Sequence[SampleRequest]) -> bool:
    """Whether these samples follow a mask or a scan. A counterfactual inverts its scan instead."""
    return any(own.has_mask or (own.load_scan and own.notes.get("edit") != COUNTERFACTUAL) for own in requests)

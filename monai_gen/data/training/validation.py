"""What makes readable cases unfit for training. Each function returns sentences for the user."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from monai_gen.data.cases import Case
from monai_gen.data.intensity import Channel
from monai_gen.data.io.columns import FILE_COLUMNS
from monai_gen.data.labels.names import describe_labels, ignore_label, name_key
from monai_gen.data.training.covariates import Covariate
from monai_gen.data.training.dataset import REGION_KEYS, TrainingData, case_regions
from monai_gen.data.training.survey import CaseFacts
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import brief, collected, suggestion
from monai_gen.utils.limits import MAX_SAMPLE_VOXELS
from monai_gen.utils.modalities import is_ct

_WIDE_SPACING_RATIO = 2


def scan_problems(cases: Sequence[Case], facts: Mapping[str, CaseFacts]) -> list[str]:
    problems = []
    if unstated := [case.name for case in cases if case.modality is None]:
        problems.append(
            f"The data does not give the modality of {brief(unstated, 3)}. Set --modality, such as ct or mri."
        )
    if len(counts := {facts[name].num_channels: name for name in facts}) > 1:
        problems.append(f"The cases {brief(counts.values())} have {brief(counts)} channels. Choose with --channels.")
    return problems


def modality_problems(cases: Sequence[Case], facts: Mapping[str, CaseFacts]) -> list[str]:
    if not (files := [case.files[0] for case in cases if facts[case.name].is_ct_marked_as_mr]):
        return []
    return [
        f"These scans are marked as MR, but have the air and soft tissue of a CT in HU: {brief(files, 5)}. Set their "
        "modality to ct, or to unknown to scale each by its own range."
    ]


def grid_problems(cases: Sequence[Case], facts: Mapping[str, CaseFacts], grid: WorkingGrid) -> list[str]:
    problems = []
    if grid.spatial_dims == 3 and (flat := [case.files[0] for case in cases if 1 in facts[case.name].shape]):
        problems.append(f"These are single slices, and not a 3D volume: {brief(flat, 3)}. Set --spatial_dims 2.")
    if grid != WorkingGrid() and (latents := [case.latent for case in cases if case.latent]):
        problems.append(
            f"target_spacing and 2D need scans, and these are latents: {brief(latents, 3)}. List the scans."
        )
    shapes = {case.name: facts[case.name].on(grid).shape for case in cases} if grid.spacing else {}
    unfit = [
        f"{name} {shape}"
        for name, shape in shapes.items()
        if math.prod(shape) > MAX_SAMPLE_VOXELS or min(shape[: grid.spatial_dims]) < 2
    ]
    if unfit:
        problems.append(
            f"A target_spacing of {grid.spacing} mm makes these scans flat, or larger than 1024^3 voxels: "
            f"{brief(unfit, 3)}. Check that it, and their headers, are in mm."
        )
    return problems


def name_conflicts(facts: Mapping[str, CaseFacts], names: Mapping[int, str], base: Mapping[int, str]) -> list[str]:
    present = {label for own in facts.values() for label in own.labels if label}
    return [
        f"Label {label} is '{name}' in the data but '{base[label]}' in base_model. Renumber the masks with the maisi "
        "bundle's map_masks.yaml, or rename the label with --label_names if the two are the same."
        for label, name in sorted(names.items())
        if label in present and label in base and name_key(name) != name_key(base[label])
    ]


def channel_conflicts(own: Sequence[Channel], base: Sequence[Channel]) -> list[str]:
    if not own or [channel.modality for channel in own] == [channel.modality for channel in base or own]:
        return []
    # A model may have been trained before the contrast behind a name was known.
    if [(c.name, is_ct(c.modality)) for c in own] == [(c.name, is_ct(c.modality)) for c in base]:
        return []
    own_names, base_names = (brief(f"{c.name} ({c.modality})" for c in channels) for channels in (own, base))
    return [f"The data has the channels {own_names}, but base_model has {base_names}. Choose them with --channels."]


def case_problems(case: Case, facts: CaseFacts, names: Mapping[int, str], bits: int, needs_region: bool) -> list[str]:
    problems = []
    if too_large := [label for label in facts.labels if label >= 2**bits]:
        problems.append(
            f"{case.label} has the labels {brief(too_large)}, and {bits} bits hold 0-{2**bits - 1}. Renumber them, or "
            f"train a new model with --label_bits {max(too_large).bit_length()}."
        )
    with collected(problems):
        if not case_regions(case, facts.labels, names) and needs_region:
            problems.append(f"{case.files[0]} has no body region. Add {' and '.join(REGION_KEYS)} to the data list.")
    return problems


def missing_columns(train: Sequence[Case], columns: Iterable[str]) -> list[str]:
    known = {column for case in train for column in case.fields}
    return [
        f"No training case has the column '{column}'.{suggestion(column, known)} Correct text_column or covariates."
        for column in columns
        if column not in known
    ]


def covariate_problems(column: str, train: Sequence[Case], held: Sequence[Case], *, categorical: bool) -> list[str]:
    problems: list[str] = []
    if values := [str(case.fields[column]) for case in train if column in case.fields]:
        with collected(problems):
            covariate = Covariate.fit(column, values, categorical=categorical)
            for case in (case for case in held if column in case.fields):
                with collected(problems, prefix=f"The held-out case {case.name} has a value that training lacks. "):
                    covariate.read(str(case.fields[column]))
    return problems


def unread_columns(cases: Sequence[Case], read: Collection[object]) -> list[str]:
    own = {"modality", "held_out", *FILE_COLUMNS, *REGION_KEYS}
    columns = {column for case in cases for column in case.fields if not (case.latent and column == "spacing")}
    return sorted(column for column in columns - own if column not in read)


def _duplicates(data: TrainingData) -> Iterator[str]:
    same = defaultdict(list)
    for case in data.cases:
        same[data.facts[case.name].scan_digest].append(case.name)
    for names in (names for names in same.values() if len(names) > 1):
        yield f"The cases {brief(names)} are duplicates of one scan, which counts more than once. Keep one of them."


def _uneven_spacing(data: TrainingData) -> Iterator[str]:
    spacings = np.array([facts.spacing[: data.spatial_dims] for facts in data.facts.values()])
    if (spacings.max(0) >= _WIDE_SPACING_RATIO * spacings.min(0)).any():
        low, middle, high = (",".join(f"{x:.3g}" for x in row) for row in np.percentile(spacings, [0, 50, 100], axis=0))
        yield (
            f"The spacings differ widely, from {low} to {high} mm, which a small data set cannot teach. Consider "
            f"--target_spacing {middle}, their median."
        )


def _unlabelled(data: TrainingData) -> Iterator[str]:
    if data.labelled and (bare := [case.name for case in data.cases if case.label is None]):
        yield f"{len(bare)} case(s) have no label, and are left out of whatever reads masks: {brief(bare, 5)}."
    if not data.labelled and (held := [case.name for case in data.validation if case.label]):
        yield f"The only labelled cases are held out, so no network learns masks: {brief(held, 5)}."


def _ignored(data: TrainingData) -> Iterator[str]:
    label = ignore_label(data.label_names)
    if files := [case.label for case in data.cases if label in data.facts[case.name].labels]:
        yield (
            f"The label {label} (ignore) marks voxels that nobody annotated in {brief(files, 100)}. It is kept apart "
            "from the background, and a sample from such a mask has it too."
        )


def cautions(data: TrainingData) -> list[str]:
    """What does not stop training."""
    found = [*_duplicates(data), *_uneven_spacing(data), *_unlabelled(data), *_ignored(data)]
    found += modality_problems(data.cases, data.facts)  # Only a run that has begun with such scans gets this far.
    if files := [case.files[0] for case in data.cases if data.facts[case.name].is_ct_without_negatives]:
        found.append(
            f"These scans are marked as CT, but have no negative value, as air and fat have in HU: {brief(files, 5)}. "
            "Check their modality and scale."
        )
    if unnamed := [label for label in data.labels if label and label not in data.label_names]:
        found.append(f"The data does not name the labels {brief(unnamed)}. Name them with --label_names.")
    if absent := set(data.roi_labels) - set(data.labels):
        found.append(f"roi_labels has {describe_labels(absent, data.label_names)}, which no training case contains.")
    return found

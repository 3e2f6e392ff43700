"""What makes readable cases unfit for training. Each function returns sentences for the user."""

import math
from collections.abc import Iterable, Mapping, Sequence

from monai_gen.data.cases import Case
from monai_gen.data.labels.names import describe_labels, name_key
from monai_gen.data.training.dataset import REGION_KEYS, TrainingData, case_regions
from monai_gen.data.training.survey import CaseFacts
from monai_gen.data.volume import MAX_SAMPLE_VOXELS
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import brief, collected, suggestion


def scan_problems(cases: Sequence[Case], facts: Mapping[str, CaseFacts]) -> list[str]:
    problems = []
    if unstated := [case.name for case in cases if case.modality is None]:
        problems.append(
            f"The data does not give the modality of {brief(unstated, 3)}. Set --modality, such as ct or mri."
        )
    if len(counts := {facts[name].num_channels: name for name in facts}) > 1:
        problems.append(f"The cases {brief(counts.values())} have {brief(counts)} channels. Choose with --channels.")
    return problems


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


def cautions(data: TrainingData) -> list[str]:
    """What does not stop training."""
    found = []
    if unnamed := [label for label in data.labels if label and label not in data.label_names]:
        found.append(f"The data does not name the labels {brief(unnamed)}. Name them with --label_names.")
    if absent := set(data.roi_labels) - set(data.labels):
        found.append(f"roi_labels has {describe_labels(absent, data.label_names)}, which no training case contains.")
    return found

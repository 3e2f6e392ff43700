"""A checked training set: its cases, their split, and what a model should record of them."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.data import ct_labels
from monai_gen.data.cases import Case, DataList
from monai_gen.data.label_names import describe_labels, embedded_label_names, label_ids, name_key, read_label_names
from monai_gen.data.modality import MODALITY_CODES, IntensityRule
from monai_gen.data.split import GroupRule, held_out_names
from monai_gen.data.survey import CaseFacts, number_list, survey
from monai_gen.data.tables import column_key
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, brief, raise_problems, suggestion

logger = logging.getLogger(__name__)

REGION_KEYS = ("top_region_index", "bottom_region_index")


@dataclass(frozen=True)
class TrainingData:
    """Made by ``check_data``."""

    train: list[Case]
    validation: list[Case]
    facts: dict[str, CaseFacts]
    label_names: dict[int, str]
    intensity: IntensityRule
    label_bits: int
    roi_labels: list[int]
    text_column: str | None = None
    covariate_columns: Sequence[str] = ()

    @property
    def cases(self) -> list[Case]:
        return self.train + self.validation

    @property
    def labelled(self) -> bool:
        return any(case.label for case in self.train)

    @property
    def num_channels(self) -> int:
        return self.facts[self.train[0].name].num_channels

    @cached_property
    def labels(self) -> list[int]:
        """The labels that occur in training cases."""
        return sorted({label for case in self.train for label in self.facts[case.name].labels})

    @property
    def modalities(self) -> list[str]:
        """The commonest first."""
        return [name for name, _ in Counter(case.modality or "unknown" for case in self.train).most_common()]

    @property
    def shapes(self) -> np.ndarray:
        return np.array([self.facts[case.name].shape for case in self.train])

    @property
    def has_large_scans(self) -> bool:
        """Whether the median scan has over 64**3 voxels, which the CPU presets treat differently."""
        return bool(np.median(self.shapes.prod(axis=1)) > 64**3)

    @property
    def spacings(self) -> np.ndarray:
        return np.array([self.facts[case.name].spacing for case in self.train])

    def ids_of(self, labels: Iterable[int | str]) -> list[int]:
        return label_ids(labels, self.label_names, setting="roi_labels")

    def covariates(self, case: Case) -> dict[str, Any]:
        """What conditioners read of a case, other than its labels."""
        facts = self.facts[case.name]
        code = MODALITY_CODES[case.modality or "unknown"]
        return {"spacing": list(facts.spacing), "modality": code, **case_regions(case, facts.labels, self.label_names)}

    def fields(self, case: Case) -> dict[str, str]:
        """The case's sentence and covariates, by column. A missing one is empty."""
        return {
            column: str(case.fields.get(column, "")) for column in (self.text_column, *self.covariate_columns) if column
        }

    def network_input(self, case: Case) -> Volume:
        """What the autoencoder reads: the scan in RAS and about 0-1."""
        return case.normalize(case.read_image(), self.intensity)

    def fingerprint(self) -> dict[str, Any]:
        """What must stay the same, case by case, for a run to continue."""
        return {
            case.name: [role, self.facts[case.name].digest[:16], self.covariates(case) | self.fields(case)]
            for role, cases in (("train", self.train), ("validation", self.validation))
            for case in cases
        }

    def summary(self) -> str:
        def span(values: np.ndarray) -> str:
            ends = zip(values.min(0), values.max(0), strict=True)
            return " x ".join(
                f"{low:.4g}" if f"{low:.4g}" == f"{high:.4g}" else f"{low:.4g}-{high:.4g}" for low, high in ends
            )

        return (
            f"Data: {len(self.train)} training and {len(self.validation)} held-out cases, "
            f"{sum(case.label is not None for case in self.cases)} with labels; {', '.join(self.modalities)}\n"
            f"  size {span(self.shapes)} voxels; spacing {span(self.spacings)} mm\n"
            f"  labels: {describe_labels(self.labels, self.label_names) or 'none'}"
        )


def case_regions(case: Case, labels: Sequence[int], names: Mapping[int, str]) -> dict[str, list[float]]:
    """The data list's top and bottom regions, or else those that the mask shows in MAISI's labels."""
    listed = {key: vector for key in REGION_KEYS if (vector := number_list(case, key, 4))}
    if len(listed) == len(REGION_KEYS):
        return listed
    shared = [
        label for label in labels if name_key(names.get(label, "")) == name_key(ct_labels.LABEL_NAMES.get(label, "?"))
    ]
    return ct_labels.region_vectors(ct_labels.regions_present(shared))


def check_data(
    data_list: DataList,
    *,
    intensity: IntensityRule | None = None,
    label_names: Mapping[Any, Any] | Path | None = None,
    base_label_names: Mapping[int, str] | None = None,
    label_bits: int = 8,
    roi_labels: Iterable[int | str] = (),
    conditions: Sequence[str] = (),
    text_column: str | None = None,
    covariates: Sequence[str] = (),
    val_fraction: float = 0.15,
    fold: int | None = None,
    group_by: GroupRule = None,
    seed: int = 0,
    memory: Path | None = None,
) -> TrainingData:
    """Read every case, raise one error that lists every fault, and split what is sound.

    ``label_names`` is a table, or a file with one, that adds to the data's own. ``base_label_names`` are those of a
    model being fine-tuned, which the data must not contradict. The other arguments are the settings of the same name.
    """
    cases, intensity = data_list.cases, intensity or IntensityRule()
    facts, problems = survey(cases, intensity, memory=memory)
    problems = [*data_list.problems, *problems]
    if unstated := [case.name for case in cases if case.modality is None]:
        problems.append(
            f"The data does not give the modality of {brief(unstated, 3)}. Set --modality, such as ct or mri."
        )
    if len(counts := {facts[name].num_channels: name for name in facts}) > 1:
        problems.append(f"The cases {brief(counts.values())} have {brief(counts)} channels. Choose with --channels.")
    sound = [case for case in cases if case.name in facts]
    names = _label_names(data_list, sound, label_names)
    if base_label_names:
        present = {label for case in sound for label in facts[case.name].labels}
        problems += _name_conflicts({label: names[label] for label in present if label in names}, base_label_names)
        names = {**names, **base_label_names}
    for case in sound:
        problems += _case_problems(case, facts[case.name], names, label_bits, "region" in conditions)
    held_out, roi_ids = set(), []
    try:
        held_out = held_out_names(cases, fraction=val_fraction, fold=fold, group_by=group_by, seed=seed)
    except UserError as error:
        problems.append(str(error))
    try:
        roi_ids = label_ids(roi_labels, names, setting="roi_labels")
    except UserError as error:
        problems.append(str(error))
    text_column, *covariates = (name and column_key(name) for name in (text_column, *covariates))  # type: ignore[assignment]
    known = {column for case in cases if case.name not in held_out for column in case.fields}
    problems += [
        f"No training case has the column '{column}'.{suggestion(column, known)} Correct text_column or covariates."
        for column in (text_column, *covariates)
        if column and column not in known
    ]
    raise_problems(f"The data has {len(problems)} problem(s):", problems)

    train, validation = ([case for case in cases if (case.name in held_out) == wanted] for wanted in (False, True))
    data = TrainingData(train, validation, facts, names, intensity, label_bits, roi_ids, text_column, covariates)
    logger.info(data.summary())
    if unnamed := [label for label in data.labels if label and label not in names]:
        logger.warning("The data does not name the labels %s. Name them with --label_names.", brief(unnamed))
    if absent := set(roi_ids) - set(data.labels):
        logger.warning("roi_labels has %s, which no training case contains.", describe_labels(absent, names))
    return data


def _label_names(data_list: DataList, sound: Sequence[Case], given: Mapping[Any, Any] | Path | None) -> dict[int, str]:
    first_label = next((case.label for case in sound if case.label), None)
    names = data_list.label_names or (embedded_label_names(first_label) if first_label else {})
    return {**names, **read_label_names(given)}


def _name_conflicts(names: Mapping[int, str], base: Mapping[int, str]) -> list[str]:
    return [
        f"Label {label} is '{name}' in the data but '{base[label]}' in base_model. Renumber the masks with the maisi "
        "bundle's map_masks.yaml, or rename the label with --label_names if the two are the same."
        for label, name in sorted(names.items())
        if label and label in base and name_key(name) != name_key(base[label])
    ]


def _case_problems(case: Case, facts: CaseFacts, names: Mapping[int, str], bits: int, needs_region: bool) -> list[str]:
    problems = []
    if too_large := [label for label in facts.labels if label >= 2**bits]:
        problems.append(
            f"{case.label} has the labels {brief(too_large)}, and {bits} bits hold 0-{2**bits - 1}. Renumber them, or "
            f"train a new model with --label_bits {max(too_large).bit_length()}."
        )
    try:
        if not case_regions(case, facts.labels, names) and needs_region:
            problems.append(f"{case.files[0]} has no body region. Add {' and '.join(REGION_KEYS)} to the data list.")
    except UserError as error:
        problems.append(str(error))
    return problems

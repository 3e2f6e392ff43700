"""The data check: survey, validation and split, with every fault in one error."""

import logging
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from monai_gen.data.cases import DataList
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io.columns import column_key
from monai_gen.data.labels.label_tables import read_label_names
from monai_gen.data.labels.names import label_ids
from monai_gen.data.labels.white import white_problems
from monai_gen.data.patients import GroupRule, is_patient_column, patients_of
from monai_gen.data.training import validation
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.scaling import fitted_rule, rule_for
from monai_gen.data.training.split import begun_split, held_out_names, seen_patients
from monai_gen.data.training.survey import CaseFacts, survey
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError, brief, collected, raise_problems

logger = logging.getLogger(__name__)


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
    categorical: Sequence[str] = (),
    target_spacing: Sequence[float] | Literal["median"] | None = None,
    spatial_dims: int = 3,
    base_columns: Collection[str] = (),
    base_scans: Container[str] | None = None,
    earlier_label_names: Mapping[int, str] | None = None,
    run_dir: Path | None = None,
) -> TrainingData:
    """Read every case, raise one error that lists every fault, and split the patients.

    Args:
        data_list: from ``read_data_list``.
        intensity: how scans are scaled. Whatever it does not state is found from the training scans.
        label_names: a table of ids and names, or a file with one, which adds to the data's own.
        base_label_names: those of a model that is fine-tuned. Labels keep its ids, and must not contradict it.
        label_bits: the number of bits that every label must fit in.
        roi_labels: the ids or names of the lesions, or of other small structures of interest.
        conditions: what the networks are told. With ``region``, every case needs a body region.
        text_column: the column that has a sentence about each case.
        covariates: the columns of numbers or categories that the networks read.
        val_fraction: the share of patients to hold out, unless the data has its own split.
        fold: hold out the cases that have this value in their ``fold`` column.
        group_by: a column, a regular expression on the case's name, or a function that gives a case's patient.
        seed: decides which patients are held out.
        memory: a JSON file of findings, which spares a later check from reading unchanged files again.
        categorical: the covariates that are categories, though they look like numbers.
        target_spacing: the spacing to work at in mm, or ``median``. None keeps each scan's own.
        spatial_dims: 3, or 2 to train on slices.
        base_columns: the columns that the base model reads already.
        base_scans: the base model's ``training_cases``. Their patients are held out only if there are no others.
        earlier_label_names: this run's table so far, whose ids the labels keep.
        run_dir: the run's folder. If training has begun there, its split is kept.

    Example::

        data = check_data(read_data_list("cases.csv", modality="ct"), val_fraction=0.2)
        len(data.train), len(data.validation)
    """
    known = {**(earlier_label_names or {}), **(base_label_names or {})}
    data_list = data_list.with_label_names(read_label_names(label_names), known)
    cases, intensity = data_list.cases, rule_for(intensity or IntensityRule(), data_list)
    facts, problems = survey(cases, intensity, memory=memory)
    problems = [*data_list.problems, *problems, *validation.scan_problems(cases, facts)]
    sound = [case for case in cases if case.name in facts]
    names = data_list.label_names
    problems += validation.channel_conflicts(data_list.channels, intensity.channels)
    if data_list.contrast_roles and len(intensity.channels) > 1:
        problems.append("base_model encodes several contrasts together, but translation needs each alone. Unset it.")
    problems += validation.name_conflicts(facts, names, base_label_names or {})
    names = {**names, **(base_label_names or {})}
    problems += white_problems({name: own.labels for name, own in facts.items()}, names)
    for case in sound:
        problems += validation.case_problems(case, facts[case.name], names, label_bits, "region" in conditions)
    held_out, roi_ids, patients = set(), [], {}
    with collected(problems):
        digests, begun = {name: own.scan_digest for name, own in facts.items()}, begun_split(run_dir)
        problems += [] if begun else validation.modality_problems(sound, facts)
        patients = patients_of(cases, group_by=group_by, digests=digests)
        held_out = held_out_names(
            cases, patients, fraction=val_fraction, fold=fold, seed=seed, by_id=bool(group_by), begun=begun,
            seen=seen_patients(patients, digests, base_scans),
        )  # fmt: skip
    with collected(problems):
        roi_ids = label_ids(data_list.without_regions(roi_labels), names, setting="roi_labels")
    train, held = ([case for case in cases if (case.name in held_out) == wanted] for wanted in (False, True))
    text_column, categorical = text_column and column_key(text_column), [column_key(name) for name in categorical]
    covariates = list(dict.fromkeys([*map(column_key, covariates), *categorical]))
    for column in (column for column in covariates if column not in base_columns):
        problems += validation.covariate_problems(column, train, held, categorical=column in categorical)
    problems += validation.missing_columns(train, filter(None, (text_column, *covariates)))
    grid = WorkingGrid(spatial_dims=spatial_dims)
    with collected(problems):
        grid = _working_grid(target_spacing, spatial_dims, [facts[case.name] for case in train if case.name in facts])
    problems += validation.grid_problems(sound, facts, grid)
    raise_problems(f"The data has {len(problems)} problem(s):", problems)

    intensity = fitted_rule(intensity, train, facts)
    facts = {name: own.on(grid) for name, own in facts.items()}
    data = TrainingData(
        train, held, facts, names, intensity, label_bits, roi_ids, text_column, covariates,
        categorical=categorical, grid=grid, patients=patients, contrast_roles=data_list.contrast_roles,
    )  # fmt: skip
    logger.info(data.summary())
    read = {text_column, *covariates, *base_columns, isinstance(group_by, str) and column_key(group_by)}
    read |= {column for case in cases for column in case.fields if is_patient_column(column)}
    if unread := validation.unread_columns(cases, read | ({"fold"} if fold is not None else set())):
        logger.info(
            "  columns that no setting names, and only a conditioner of your own would use: %s", brief(unread, 40)
        )
    for caution in validation.cautions(data):
        logger.warning(caution)
    return data


def _working_grid(spacing: Sequence[float] | str | None, spatial_dims: int, train: Sequence[CaseFacts]) -> WorkingGrid:
    own = WorkingGrid(spatial_dims=spatial_dims)
    if spacing is None or not train:
        return own
    if spacing == "median":
        spacing = np.median([facts.on(own).spacing for facts in train], axis=0)[:spatial_dims].round(4).tolist()
    values = np.ravel(np.asarray(spacing)).astype(float).tolist()
    if len(values) not in (1, spatial_dims):
        raise UserError(f"target_spacing is {values}. Give one value, {spatial_dims} for {spatial_dims}D, or median.")
    return WorkingGrid(values * (spatial_dims // len(values)), spatial_dims)

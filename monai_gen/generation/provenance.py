"""Which cases samples are made from, and which list they are from."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_gen.data.cases import Case
from monai_gen.data.io.sources import read_data_list
from monai_gen.data.patients import patients_of
from monai_gen.data.training.dataset import TrainingData
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.utils.files import array_checksum
from monai_gen.weights import ModelFolder

logger = logging.getLogger(__name__)

# A field of a case. No column's key has a space.
LISTING = "listed in"


def listed_in(cases: Sequence[Case], source: Path | str) -> list[Case]:
    """The cases, marked as all that this folder or list has."""
    listing = str(Path(source).expanduser().resolve())
    return [replace(case, fields={**case.fields, LISTING: listing}) for case in cases]


def cases_of_run(data: TrainingData, split: str = "held_out", *, limit: int | None = None) -> list[Case]:
    """What a pipeline generates from: its ``training`` or ``held_out`` cases or ``all``, the labelled ones first."""
    held_out = data.validation or data.train
    cases = {"training": data.train, "held_out": held_out, "all": data.validation + data.train}[split]
    labelled_first = sorted(cases, key=lambda case: case.label is None)
    chosen = [replace(case, fields={**case.fields, LISTING: "the run"}) for case in labelled_first]
    if limit and len(chosen) > limit:
        logger.info("max_masks is %d, so the other %d of these cases get no sample.", limit, len(chosen) - limit)
    return chosen[:limit]


def cases_of_split(model: ModelFolder, source: Path | str | None, split: str, **layout: Any) -> list[Case]:
    """The labelled cases of the patients in a data set whom the model was trained on, or of the others."""
    if source is None or (trained := model.training_cases) is None:
        raise UserError(
            "mask_split needs masks to be a data set with scans, and a model that is still in its run's folder."
        )
    if not (model.manifest.follows_masks or model.manifest.scan_task):
        model.stored("controlnet")
    listed = read_data_list(source, modality="unknown", **layout)
    raise_problems("mask_split needs each mask's scan:", listed.problems)
    digests = {case.name: array_checksum(case.read_image().array) for case in listed.cases if case.images}
    patients = patients_of(listed.cases, digests=digests)
    learnt = {patients[name] for name, digest in digests.items() if digest in trained}
    chosen = [
        replace(case, modality=None)
        for case in listed.cases
        if case.label and split in ("all", "training" if patients[case.name] in learnt else "held_out")
    ]
    if not chosen:
        raise UserError(f"{source} has no labelled case in the split '{split}'. Correct masks, or mask_split.")
    if unlabelled := [case.name for case in listed.cases if not case.label]:
        logger.info("These cases have no mask, and get no sample: %s.", brief(unlabelled))
    return listed_in(chosen, source)

"""Which cases are held out of training. No patient is on both sides."""

import logging
from collections.abc import Collection, Container, Mapping, Sequence
from pathlib import Path

from monai_gen.data.cases import Case
from monai_gen.data.patients import cases_by_patient
from monai_gen.data.training.dataset import TrainingData
from monai_gen.errors import UserError, brief
from monai_gen.utils.files import read_json
from monai_gen.utils.output_folder import OutputFolder
from monai_gen.utils.seeding import derive_seed

logger = logging.getLogger(__name__)


def held_out_names(
    cases: Sequence[Case],
    patients: Mapping[str, str],
    *,
    fraction: float,
    fold: int | None = None,
    seed: int = 0,
    by_id: bool = False,
    begun: Mapping[str, bool] | None = None,
    seen: Collection[str] = (),
) -> set[str]:
    """The cases of ``fold``, else the list's own ``validation`` cases, else a share of the patients drawn by seed.

    Args:
        patients: from ``patients_of``.
        by_id: draw by the patients' ids, as suits ``group_by``, and not by their first cases' names.
        begun: from ``begun_split``.
        seen: from ``seen_patients``. They are drawn only if there is nobody else.
    """
    begun = begun or {}
    if not (held_out := given_held_out(cases, patients, fold=fold, begun=begun)):
        groups = {patient if by_id else names[0]: names for patient, names in cases_by_patient(patients).items()}
        order = sorted(groups, key=lambda group: derive_seed(seed, "split", group))
        count = min(max(round(fraction * len(order)), 1 if fraction else 0), len(order) - 1)
        order = [group for group in order if patients[groups[group][0]] not in seen] or order
        held_out = kept_held_out({name for group in order[:count] for name in groups[group]}, patients, begun)
    if parted := _parted(held_out, patients):
        logger.warning(
            "This run keeps the split that it began with, which parts %d patient(s), so its held-out scores are too "
            "good: %s. For a split by patient, train in a new output_dir.", len(parted), _named(parted, held_out),
        )  # fmt: skip
    return held_out


def seen_patients(patients: Mapping[str, str], digests: Mapping[str, str], scans: Container[str] | None) -> set[str]:
    """The patients with a scan whose digest is among the ``scans`` that a base model was trained on."""
    return {patients[name] for name, digest in digests.items() if digest in (scans or ())}


def given_held_out(
    cases: Sequence[Case], patients: Mapping[str, str], *, fold: int | None, begun: Mapping[str, bool]
) -> set[str]:
    """The cases that the user held out, if any. They may part a patient only as the run has ``begun`` with it."""
    held_out = listed = {case.name for case in cases if case.fields.get("held_out") is True}
    if fold is not None:
        folds = {case.name: fold_of(case) for case in cases}
        held_out = {name for name, value in folds.items() if value == str(fold)}
        if not held_out:
            raise UserError(
                f"fold is {fold}, but no case is in it. The data's folds: {brief(sorted({*folds.values()}))}."
            )
        if listed - held_out:
            logger.warning("fold is set, so these validation cases train: %s.", brief(sorted(listed - held_out)))
    if held_out and len(held_out) == len(cases):
        raise UserError("Every case is held out, which leaves none to train on. Choose another fold, or add cases.")
    known = {name: patient for name, patient in patients.items() if name in begun}
    excused = _parted({name for name in known if begun[name]}, known)
    refuse_parted(held_out, {name: patient for name, patient in patients.items() if patient not in excused})
    return held_out


def refuse_parted(held_out: Collection[str], patients: Mapping[str, str]) -> None:
    """Refuse a split that the user gave, if it has a patient on both sides."""
    if parted := _parted(held_out, patients):
        raise UserError(
            f"The data's own split parts {len(parted)} patient(s): {_named(parted, held_out)}. Put each patient's "
            "cases on one side, or remove the split to have one drawn. If they are different people, give them "
            "different ids and name that column in group_by."
        )


def kept_held_out(drawn: set[str], patients: Mapping[str, str], begun: Mapping[str, bool]) -> set[str]:
    """The cases that a run has ``begun`` with keep their sides. A new one follows its patient, or else the draw."""
    held_out = set[str]()
    for names in cases_by_patient(patients).values():
        sides = [begun[name] for name in names if name in begun]
        held_out |= {name for name in names if begun.get(name, all(sides) if sides else name in drawn)}
    if len(held_out) == len(patients):
        return drawn
    if held_out != drawn:
        logger.warning("Training has begun with another split than these settings would draw, and keeps that one.")
    return held_out


def begun_split(run_dir: Path | None) -> dict[str, bool]:
    """Whether each case is held out, by name, if anything has been trained in this folder."""
    if run_dir is None or not (record := run_dir / "records" / "data.json").is_file():
        return {}
    if not any(run_dir.glob("model/*.json")) and not any(run_dir.glob("checkpoints/*/*.pt")):
        return {}
    try:
        return {name: row[0] == "validation" for name, row in read_json(record)["cases"].items()}
    except (AttributeError, LookupError, TypeError) as error:
        raise UserError(f"{record} does not list the run's cases. Restore it, or choose a new output_dir.") from error


def write_split(data: TrainingData, run_dir: Path) -> None:
    """Show the split in ``records/split.json``. That file is for the user, and nothing reads it back."""
    sides = {"training": data.train, "validation": data.validation}
    content = {side: sorted(case.name for case in cases) for side, cases in sides.items()}
    OutputFolder(run_dir, keep_aside=True).write_json("records/split.json", content)


def fold_of(case: Case) -> str:
    """The same text for 1, "01" and a spreadsheet's "1,0"."""
    text = str(case.fields.get("fold"))
    try:
        return f"{float(text.replace(',', '.')):g}"
    except ValueError:
        return text


def _parted(held_out: Collection[str], patients: Mapping[str, str]) -> dict[str, list[str]]:
    groups = cases_by_patient(patients).items()
    return {patient: names for patient, names in groups if len({name in held_out for name in names}) > 1}


def _named(parted: Mapping[str, Sequence[str]], held_out: Collection[str]) -> str:
    def sides(names: Sequence[str]) -> str:
        trained, held = ([name for name in names if (name in held_out) == side] for side in (False, True))
        return f"training: {brief(trained, 3)}; held out: {brief(held, 3)}"

    return brief(f"{patient} ({sides(names)})" for patient, names in parted.items())

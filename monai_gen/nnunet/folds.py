"""Cross-validation in which nothing of a validation patient is trained on, even by the samples' generator."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from monai_gen.data.training.split import fold_of, refuse_parted
from monai_gen.errors import UserError, brief
from monai_gen.nnunet.cases import CaseSet
from monai_gen.nnunet.generator import Generator
from monai_gen.nnunet.patients import Lineage, Patients
from monai_gen.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

# What nnU-Net expects.
_USUAL_FOLDS = 5


@dataclass(frozen=True)
class Fold:
    """Cases and samples by name. ``seen`` are the validation patients that the generator may have seen."""

    train: list[str]
    val: list[str]
    seen: list[str]


def _drawn_folds(patients: Sequence[str], count: int, seed: int) -> list[set[str]]:
    """The patients of each fold, from the patient of each case. Folds get about equally many cases."""
    sizes = Counter(patients)
    folds = [set[str]() for _ in range(min(count, len(sizes)))]
    loads = [0] * len(folds)
    for patient in sorted(sizes, key=lambda patient: (-sizes[patient], derive_seed(seed, "folds", patient))):
        smallest = loads.index(min(loads))
        folds[smallest].add(patient)
        loads[smallest] += sizes[patient]
    return folds


def _listed_folds(real: CaseSet, of_case: Mapping[str, str]) -> list[set[str]]:
    """The patients of each value of the data's ``fold`` column, if it divides all labelled cases."""
    values = {item.name: fold_of(item.case) for item in real.labelled if "fold" in item.case.fields}
    order = sorted(set(values.values()), key=lambda value: (len(value), value))
    if len(values) < len(real.labelled) or len(order) < 2:
        if values:
            logger.warning("The data's fold column does not divide all labelled cases, so folds are drawn by seed.")
        return []
    folds = [{of_case[name] for name in values if values[name] == value} for value in order]
    if divided := [patient for patient, count in Counter(p for fold in folds for p in fold).items() if count > 1]:
        raise UserError(
            f"The data's fold column parts the patients {brief(sorted(divided))}. Mend it, or set num_folds to draw "
            "new folds."
        )
    logger.info("Folds 0-%d are those of the data's fold column: %s.", len(order) - 1, brief(order))
    return folds


def _held_out_patients(
    real: CaseSet, of_case: Mapping[str, str], seen: set[str], num_folds: int | None, seed: int
) -> list[set[str]]:
    if num_folds is None and (listed := _listed_folds(real, of_case)):
        return listed
    patients, count = list(of_case.values()), num_folds or _USUAL_FOLDS
    given = {item.name for item in real.labelled if item.case.fields.get("held_out") is True}
    if num_folds is None and 0 < len(given) < len(of_case):
        refuse_parted(given, of_case)
        logger.info("Fold 0 validates on the data's own validation cases.")
        first = {of_case[name] for name in given}
        return [first, *_drawn_folds([patient for patient in patients if patient not in first], count - 1, seed)]
    new, known = ([patient for patient in patients if (patient in seen) == side] for side in (False, True))
    if not new or not known:
        return _drawn_folds(patients, count, seed)
    clean = _drawn_folds(new, min(max(round(count * len(new) / len(patients)), 1), count - 1), seed)
    logger.info(
        "The first %d fold(s) validate on the patients that the generator never saw. For the same folds in an export "
        "without samples, give it the generator's model_dir.", len(clean),
    )  # fmt: skip
    return [*clean, *_drawn_folds(known, count - len(clean), seed)]


def _report(folds: Sequence[Fold], lineages: Sequence[Lineage], trust_untraced: bool) -> None:
    if len(folds) < _USUAL_FOLDS:
        logger.warning(
            "There are %d folds. Train only folds 0-%d: for another, nnU-Net draws a split that validates on samples.",
            len(folds), len(folds) - 1,
        )  # fmt: skip
    if not lineages:
        return
    clean = [number for number, fold in enumerate(folds) if not fold.seen]
    if not clean:
        logger.warning(
            "No fold trains on the samples, since each validates on a patient whom their generator may have seen. Set "
            "model_dir to its training run, which must have held patients out. If it was trained on other people "
            "altogether, use --generator_saw_other_patients true."
        )
        return
    if len(clean) < len(folds):
        logger.info("Only the fold(s) %s train on samples. The generator saw patients of the others.", brief(clean))
    if untraced := [lineage.name for lineage in lineages if not lineage.traced]:
        outcome = (
            "They train like the others."
            if trust_untraced
            else "They train in no fold. If they come from none of these patients, use --trust_untraced true."
        )
        logger.warning("The source of %d sample(s) is not in the data: %s. %s", len(untraced), brief(untraced), outcome)
    used = {name for fold in folds for name in fold.train}
    if unused := [lineage.name for lineage in lineages if lineage.traced and lineage.name not in used]:
        logger.warning(
            "%d sample(s) train in no fold, since they may come from a validation patient: %s. Generate from the "
            "training cases' masks, with --mask_split training.", len(unused), brief(unused),
        )  # fmt: skip


def make_folds(
    real: CaseSet,
    patients: Patients,
    *,
    num_folds: int | None = None,
    seed: int = 0,
    trust_untraced: bool = False,
    generator: Generator | None = None,
) -> list[Fold]:
    """Each labelled real case validates once, with its whole patient.

    Samples train only in folds whose validation patients their ``generator`` never saw, and never with their own
    patient in validation.

    Args:
        num_folds: by default, the data's ``fold`` column gives the folds. Or else there are five, of which the first is
            the data's ``validation`` list, or the patients that the generator never saw.
        trust_untraced: also train on samples whose source was not found.
    """
    of_case = {item.name: patients.of_case[item.name] for item in real.labelled}
    seen = (generator or Generator()).seen(real, patients.of_case)
    lineages, folds = list(patients.lineages.values()), []
    usable = [lineage for lineage in lineages if lineage.traced or trust_untraced]
    for held_out in _held_out_patients(real, of_case, seen, num_folds, seed):
        train = [name for name, patient in of_case.items() if patient not in held_out]
        if not seen & held_out:
            train += [own.name for own in usable if not patients.of_sample(own) & held_out]
        val = [name for name, patient in of_case.items() if patient in held_out]
        folds.append(Fold(sorted(train), sorted(val), sorted(seen & held_out)))
    _report(folds, lineages, trust_untraced)
    return folds

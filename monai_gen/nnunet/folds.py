"""Cross-validation in which nothing of a validation patient is trained on."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from monai_gen.data.training.split import fold_of
from monai_gen.errors import UserError, brief
from monai_gen.nnunet.cases import CaseSet
from monai_gen.nnunet.generator import Generator
from monai_gen.nnunet.patients import Lineage, Patients
from monai_gen.seeding import derive_seed

logger = logging.getLogger(__name__)

# What nnU-Net expects.
_USUAL_FOLDS = 5


@dataclass(frozen=True)
class Fold:
    """Cases and samples by name. ``seen`` are the validation patients that the generator was trained on."""

    train: list[str]
    val: list[str]
    seen: list[str]


def _drawn(patients: Sequence[str], count: int, seed: int) -> list[set[str]]:
    """The patients of each fold, from the patient of each case. Folds get about equally many cases."""
    sizes = Counter(patients)
    folds = [set[str]() for _ in range(min(count, len(sizes)))]
    loads = [0] * len(folds)
    for patient in sorted(sizes, key=lambda patient: (-sizes[patient], derive_seed(seed, "folds", patient))):
        smallest = loads.index(min(loads))
        folds[smallest].add(patient)
        loads[smallest] += sizes[patient]
    return folds


def _listed(real: CaseSet, of_case: Mapping[str, str]) -> list[set[str]]:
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
            f"The data's fold column divides the patients {brief(sorted(divided))}. Mend it, or set num_folds to draw "
            "new folds."
        )
    logger.info("Folds 0-%d are those of the data's fold column: %s.", len(order) - 1, brief(order))
    return folds


def _held_out_patients(real: CaseSet, of_case: Mapping[str, str], num_folds: int | None, seed: int) -> list[set[str]]:
    if num_folds is None and (listed := _listed(real, of_case)):
        return listed
    first = {of_case[item.name] for item in real.labelled if item.case.fields.get("held_out") is True}
    others = [patient for patient in of_case.values() if patient not in first]
    if num_folds is None and first and others:
        logger.info("Fold 0 validates on the patients of the data's own validation cases.")
        return [first, *_drawn(others, _USUAL_FOLDS - 1, seed)]
    return _drawn(list(of_case.values()), num_folds or _USUAL_FOLDS, seed)


def _seen_patients(real: CaseSet, samples: CaseSet, patients: Patients, generator: Generator) -> set[str]:
    seen = set[str]()
    for sample in samples.cases:
        behind = patients.behind(patients.lineages[sample.name])
        if sample.case.fields.get("split") == "training" and len(behind) == 1:
            seen |= behind
    if (hashes := generator.trained_on) is None:
        if samples.cases:
            logger.warning(
                "The generator's training scans are not known, so it may have seen any validation patient. Set "
                "model_dir to the model folder of its training run."
            )
        return seen
    own, trained_on = {item.name: hashes.hash(item.scan_digest) for item in real.cases}, set(hashes.hashes)
    if absent := trained_on - set(own.values()):
        logger.warning(
            "%d of the generator's %d training scans are not in the data, voxel for voxel. If they are other scans or "
            "channels of these patients, it has seen those too.", len(absent), len(trained_on),
        )  # fmt: skip
    return seen | {patients.of_case[name] for name, value in own.items() if value in trained_on}


def _report(folds: Sequence[Fold], lineages: Sequence[Lineage], trust_untraced: bool) -> None:
    if len(folds) < _USUAL_FOLDS:
        logger.warning(
            "There are %d folds. Train only folds 0-%d: for another, nnU-Net draws a split that validates on samples.",
            len(folds), len(folds) - 1,
        )  # fmt: skip
    if untraced := [lineage.name for lineage in lineages if not lineage.traced]:
        outcome = (
            "They train in every fold."
            if trust_untraced
            else "They train in no fold. If they come from none of these patients, use --trust_untraced true."
        )
        logger.warning("The source of %d sample(s) is not in the data: %s. %s", len(untraced), brief(untraced), outcome)
    used = {name for fold in folds for name in fold.train}
    if unused := [lineage.name for lineage in lineages if lineage.traced and lineage.name not in used]:
        logger.warning(
            "%d sample(s) may come from a patient of any fold, and so train in none: %s. Generate from the data's own "
            "list, so that their records name one case.", len(unused), brief(unused),
        )  # fmt: skip
    if lineages and (seen := [f"fold {n} ({brief(fold.seen, 5)})" for n, fold in enumerate(folds) if fold.seen]):
        logger.warning(
            "The generator was trained on validation patients of %s. Its samples can carry what it learnt of them, so "
            "those folds' scores may be too high. Judge the samples on patients that it never saw.", ", ".join(seen),
        )  # fmt: skip


def make_folds(
    real: CaseSet,
    samples: CaseSet,
    patients: Patients,
    *,
    num_folds: int | None = None,
    seed: int = 0,
    trust_untraced: bool = False,
    generator: Generator | None = None,
) -> list[Fold]:
    """Each labelled real case validates once, with its whole patient. A sample trains where its patient does.

    Args:
        num_folds: by default, the data's ``fold`` column gives the folds. Or else there are five, of which the first is
            the data's ``validation`` list, if it has one.
        trust_untraced: train in every fold on samples whose source was not found, and not in none.
    """
    of_case = {item.name: patients.of_case[item.name] for item in real.labelled}
    seen = _seen_patients(real, samples, patients, generator or Generator())
    lineages, folds = list(patients.lineages.values()), []
    for held_out in _held_out_patients(real, of_case, num_folds, seed):
        train = [name for name, patient in of_case.items() if patient not in held_out]
        train += [x.name for x in lineages if (x.traced or trust_untraced) and not patients.behind(x) & held_out]
        val = [name for name, patient in of_case.items() if patient in held_out]
        folds.append(Fold(sorted(train), sorted(val), sorted(seen & held_out)))
    _report(folds, lineages, trust_untraced)
    return folds

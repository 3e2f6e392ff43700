"""Which cases have labels, which get the teacher's, and the synthetic ones beside them."""

import logging
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from monai_gen.data import read_data_list
from monai_gen.data.cases import Case, DataList
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.patients import GroupRule, patients_of
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.scaling import rule_for
from monai_gen.data.training.split import begun_split, given_held_out, kept_held_out, seen_patients
from monai_gen.data.training.survey import CaseFacts, survey
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.segmentation.folder import SegmenterFolder
from monai_gen.segmentation.labeller import LabelFolder
from monai_gen.utils.files import content_checksum, read_json
from monai_gen.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

# A field of a case. No column's key has a space.
GUESSED = "labelled by the teacher"


def _scan_digests(data_list: DataList, memory: Path | None) -> dict[str, str]:
    """Of the scans that can be read, without their labels. The data check names the others."""
    scans = [replace(case, label=None, masks=None) for case in data_list.cases if case.images]
    facts, _ = survey(scans, rule_for(IntensityRule(), data_list), memory=memory)
    return {name: own.scan_digest for name, own in facts.items()}


def run_of_split(output_dir: Path, teacher_dir: Path | None) -> Path:
    """The run whose split counts. A new one takes its teacher's, so that it scores on nothing that the teacher saw."""
    if teacher_dir is None or begun_split(output_dir):
        return output_dir
    return SegmenterFolder.open(teacher_dir).path.parent


def hold_out_labelled(
    data_list: DataList,
    *,
    val_fraction: float = 0.2,
    max_labelled: int | None = None,
    fold: int | None = None,
    group_by: GroupRule = None,
    seed: int = 0,
    base_scans: Container[str] | None = None,
    run_dir: Path | None = None,
    memory: Path | None = None,
) -> DataList:
    """The list, with ``val_fraction`` of its labelled patients held out, rounded down, unless it has its own split.

    Beyond ``max_labelled``, training cases lose their labels, which are then never read. If training has begun in
    ``run_dir``, its split is kept. ``base_scans`` and ``memory`` are as for ``check_data``.
    """
    cases, digests = data_list.cases, _scan_digests(data_list, memory)
    patients = patients_of(cases, group_by=group_by, digests=digests)
    begun, seen = begun_split(run_dir), seen_patients(patients, digests, base_scans)
    labelled = sorted((case for case in cases if case.label), key=lambda c: derive_seed(seed, patients[c.name]))
    if not (held_out := given_held_out(cases, patients, fold=fold, begun=begun)):
        order = list(dict.fromkeys(patients[case.name] for case in labelled))
        unseen = [patient for patient in order if patient not in seen]
        chosen = (unseen or order)[: math.floor(val_fraction * len(order))]
        held_out = kept_held_out({name for name in patients if patients[name] in chosen}, patients, begun)
    dropped = [case.name for case in labelled if case.name not in held_out][max_labelled or len(cases) :]
    if dropped:
        logger.info("max_labelled is %d, so the labels of these cases are left out: %s.", max_labelled, brief(dropped))

    def revised(case: Case) -> Case:
        if case.name in held_out:
            return replace(case, fields={**case.fields, "held_out": True})
        return replace(case, label=None, masks=None) if case.name in dropped else case

    return replace(data_list, cases=list(map(revised, cases)))


def _of_cases(data: TrainingData, cases: Sequence[Case], facts: Mapping[str, CaseFacts]) -> TrainingData:
    facts = {name: own.on(data.grid) for name, own in facts.items()}
    return replace(data, train=list(cases), validation=[], facts=data.facts | facts)


def with_guessed_labels(data: TrainingData, folder: LabelFolder, *, memory: Path | None = None) -> TrainingData:
    """The training cases, of which the unlabelled ones have their label maps in ``folder``."""
    unlabelled = [case for case in data.train if not case.label]
    if missing := [case.name for case in unlabelled if not folder.file(case).exists()]:
        raise UserError(f"{folder.path} has no label for {brief(missing, 3)}. Run the pseudo_label stage first.")
    guessed = [replace(case, label=folder.file(case), fields={**case.fields, GUESSED: True}) for case in unlabelled]
    facts, problems = survey(guessed, data.intensity, memory=memory)
    raise_problems("Correct these label maps, or delete them to have them made again:", problems)
    return _of_cases(data, [*(case for case in data.train if case.label), *guessed], facts)


def confident_cases(data: TrainingData, folder: LabelFolder, share: float) -> TrainingData:
    """Of ``with_guessed_labels``, the cases with labels of their own, and the surest ``share`` of the others."""
    guessed = [case for case in data.train if GUESSED in case.fields]
    found = [case for case in guessed if any(data.facts[case.name].labels)]
    found.sort(key=lambda case: -(folder.record(case).get("confidence") or 0))
    left_out = {case.name for case in guessed} - {case.name for case in found[: round(share * len(guessed))]}
    return replace(data, train=[case for case in data.train if case.name not in left_out])


def synthetic_pairs(data: TrainingData, samples: Path, *, memory: Path | None = None) -> TrainingData:
    """A folder of samples, read as the real scans are. Those that a real scan's check would refuse are left out."""
    index = samples / "dataset.json"
    cases = read_data_list(samples).cases if index.exists() and read_json(index)["training"] else []
    facts, problems = survey(cases, data.intensity, memory=memory)
    if problems:
        logger.warning("%d pair(s) are left out. %s", len(problems), brief(problems, 2))
    if not facts:
        logger.warning("%s has no pair to train on.", samples)
    return _of_cases(data, [case for case in cases if case.name in facts], facts)


def contents_of(data: TrainingData) -> str:
    """A checksum of the training cases' voxels and labels, for a stage's ``builds_on``."""
    return content_checksum(sorted(data.facts[case.name].digest for case in data.train))

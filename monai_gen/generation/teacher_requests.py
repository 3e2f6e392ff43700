"""What a teacher samples for its student: many requests to learn from, and others to be judged on."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from monai_gen.data.patients import patients_of
from monai_gen.errors import UserError
from monai_gen.generation.fields import Columns, Values
from monai_gen.generation.mask_planning import mask_requests, with_varied_lesions
from monai_gen.generation.modalities import fitting_modality
from monai_gen.generation.outlines import with_outlines
from monai_gen.generation.provenance import cases_of_split
from monai_gen.generation.requests import SampleRequest, check_count
from monai_gen.utils.seeding import derive_seed
from monai_gen.weights import ModelFolder

logger = logging.getLogger(__name__)

_HELD_OUT = "held_out"


@dataclass(frozen=True)
class TeacherRequests:
    """``held_out`` has pairs of requests that share a mask, one pair after another."""

    train: list[SampleRequest]
    held_out: list[SampleRequest]

    @classmethod
    def of(cls, requests: Sequence[SampleRequest]) -> "TeacherRequests":
        """Divide the result of ``plan_teacher_requests``."""
        train = [request for request in requests if not request.notes.get(_HELD_OUT)]
        return cls(train, [request for request in requests if request.notes.get(_HELD_OUT)])


def plan_teacher_requests(
    teacher: ModelFolder,
    *,
    count: int,
    held_out: int,
    masks: Path | None = None,
    mask_split: str | None = None,
    mask_library: Path | None = None,
    output_size: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    body_region: Sequence[str] = (),
    lesion_scale: Sequence[float] | None = None,
    lesion_shift_mm: float = 0.0,
    outline_from_scans: bool = False,
    text: str | None = None,
    covariate_values: Values | None = None,
    val_fraction: float = 0.15,
    seed: int = 0,
) -> list[SampleRequest]:
    """``count`` requests to train on, and then ``held_out`` from the ``val_fraction`` of the masks that those leave.

    Masks are used again, with other noise, as often as it takes. A request that names no modality takes each of the
    teacher's in turn. The other arguments are those of ``plan_samples``.
    """
    check_count(count + held_out)
    if teacher.manifest.follows_masks and not (masks or mask_library):
        raise UserError(
            f"The model in {teacher.path} follows masks, so its student needs some to learn from. Set --masks to a "
            "folder or a data list of label maps, or set --mask_library."
        )
    pairs = math.ceil(held_out / 2)
    cases = cases_of_split(teacher, masks, mask_split) if mask_split else masks
    settings = {
        "mask_library": mask_library,
        "output_size": output_size,
        "spacing": spacing,
        "body_region": body_region,
    }
    planned = mask_requests(teacher, cases, settings, range(1 if masks else count + pairs), seed=seed)
    train, kept = _split(planned, val_fraction, seed) if masks else (planned[:count], planned[count:])
    known = teacher.manifest.scans.modalities if teacher.manifest.scans else ["unknown"]
    requests = [
        _with_modality(replace(train[n % len(train)], index=n // len(train)) if masks else train[n], known, n, train)
        for n in range(count)
    ]
    for n in range(2 * pairs):
        request = _with_modality(kept[n // 2 % len(kept)], known, n // 2, kept)
        index = (n // 2 // len(kept)) * 2 + n % 2 if masks else n
        # Beyond the training indices, in case both sets have the mask.
        index += count if kept is train or not masks else 0
        requests.append(replace(request, index=index, notes=request.notes | {_HELD_OUT: True}))
    requests = with_varied_lesions(requests, teacher, scale=lesion_scale, shift_mm=lesion_shift_mm, seed=seed)
    requests = with_outlines(requests, teacher, wanted=outline_from_scans)
    columns = Columns(teacher.manifest, text)
    rows = columns.rows(covariate_values)
    # Each request draws one row, which a held-out pair shares.
    turns = [*range(count), *(count + n // 2 for n in range(2 * pairs))]
    drawn = (rows[derive_seed(seed, "row", turn) % len(rows)] for turn in turns)
    return list(map(columns.steered, requests, drawn))


def _split(requests: list[SampleRequest], share: float, seed: int) -> tuple[list[SampleRequest], list[SampleRequest]]:
    """The requests to train on, and those of the ``share`` of the patients who are held out."""
    drawn = sorted(requests, key=lambda request: derive_seed(seed, "lessons", request.case.name))
    patient_of = patients_of([request.case for request in requests])
    patients = list(dict.fromkeys(patient_of[request.case.name] for request in drawn))
    if len(patients) < 2 or not share:
        logger.warning("No mask is held out, so the student is compared on masks that it knows, with other noise.")
        return drawn, drawn
    held_out = set(patients[: min(max(round(share * len(patients)), 1), len(patients) - 1)])
    return (
        [request for request in drawn if patient_of[request.case.name] not in held_out],
        [request for request in drawn if patient_of[request.case.name] in held_out],
    )


def _with_modality(request: SampleRequest, known: Sequence[str], number: int, cycle: Sequence[Any]) -> SampleRequest:
    stated = request.case.modality
    if stated not in (None, "unknown") and ("modality" in request.case.fields or fitting_modality(stated, known)):
        return request
    # A mask moves on to the next modality each time that its turn comes.
    turn = number % len(cycle) + number // len(cycle)
    return replace(request, case=replace(request.case, modality=known[turn % len(known)]))

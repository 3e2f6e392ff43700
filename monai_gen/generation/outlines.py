"""The body's outline for a model that learnt one, from the CT that a mask is listed with."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from monai_gen.data.cases import Case
from monai_gen.data.io.formats import read_volume
from monai_gen.data.labels.body import BODY_HU, with_body
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, brief, collected, raise_problems
from monai_gen.generation.requests import SampleRequest
from monai_gen.utils.files import array_checksum, content_checksum
from monai_gen.weights import ModelFolder

logger = logging.getLogger(__name__)


def with_outlines(
    requests: Sequence[SampleRequest], model: ModelFolder, *, wanted: bool = False
) -> list[SampleRequest]:
    """If ``wanted``, masks without the body label get it from their CT, for the networks to read.

    They are saved as given. The samples then have a real patient's skin, which for a head is a face.
    """
    labels = model.manifest.labels
    if not (wanted and labels.body_is_optional and labels.body):
        return list(requests)
    cases = {own.case.name: own.case for own in requests if own.labels and labels.body not in own.labels}
    digests, problems = {}, list[str]()
    for name, case in cases.items():
        with collected(problems):
            if (ct := _ct_of(case)) is not None:
                digests[name] = content_checksum(array_checksum(ct.array), ct.affine.round(4).tolist())
    raise_problems("These scans give no outline. Mend them, or use --outline_from_scans false:", problems)
    if bare := [name for name in cases if name not in digests]:
        logger.info("These masks have no body label and no CT, so the model places the skin: %s.", brief(bare, 5))
    if digests:
        logger.warning("outline_from_scans is set, so samples have the skin of each mask's own CT, face included.")
    return [
        replace(
            request,
            outlined=partial(_outlined, request.case, labels.body),
            digest=content_checksum(request.digest, digests[request.case.name]),
        )
        if request.case.name in digests
        else request
        for request in requests
    ]


def _ct_of(case: Case) -> Volume | None:
    """The first of the case's contrasts that has air in HU. A list of masks does not say which is the CT."""
    for path in case.images or (case.masks.scans if case.masks else ()):
        scan = read_volume(path)
        for channel in scan.array:
            if channel.min() < BODY_HU:
                return Volume(channel[None], scan.affine).to_ras()
    return None


def _outlined(case: Case, body_label: int, mask: Volume) -> Volume:
    if (ct := _ct_of(case)) is None:
        raise UserError(f"The scan of {case.label} has changed during the run. Run it again.")
    return with_body(mask, ct, body_label)

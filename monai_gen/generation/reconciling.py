"""A folder's finished samples against what is asked for now: a case keeps its name, and no orphan stays listed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from monai_gen.data.io.formats import read_volume
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError
from monai_gen.generation.provenance import LISTING
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.sample_folder import short_checksum
from monai_gen.generation.sample_index import PRIVATE, Record
from monai_gen.utils.files import content_checksum, path_inside


def marks_of(request: SampleRequest) -> dict[str, str | None]:
    """Short checksums of a request and of the list that its case is from. A single file is no list."""
    listing = request.case.fields.get(LISTING)
    is_listed = listing is not None and Path(listing) not in (file.resolve() for file in request.case.files)
    return {
        "digest": short_checksum(request.digest),
        "listing": short_checksum(content_checksum(listing)) if is_listed else None,
    }


def is_made_for(request: SampleRequest, record: Record, folder: Path, save_labels: Collection[int] | None) -> bool:
    """Whether a finished sample is from the request's mask or scan, and has its text and covariates."""

    def has_saved(load: Callable[[], Volume]) -> bool:
        if "image" not in record:
            return True
        try:
            saved = read_volume(path_inside(folder, record.get("label", record["image"])))
        except UserError:
            return True  # The folder finds it damaged, and it is made again.
        mask = load()
        kept = mask.array if save_labels is None else mask.array * np.isin(mask.array, list(save_labels))
        return saved.has_grid(mask.shape, mask.affine) and (not request.has_mask or np.array_equal(saved.array, kept))

    if record.get("fields", {}) != request.fields:
        return False
    if (digest := record[PRIVATE].get("digest")) is None:
        # The folder was copied without its hidden bookkeeping, so only the saved mask can tell.
        same_kind = record.get("from_patient") == request.taken_from_patient and not request.load_scan
        return same_kind and has_saved(request.load)
    if digest == short_checksum(request.digest):
        return True
    is_of_first_release = bool(request.first_digest) and digest == short_checksum(request.first_digest)
    return is_of_first_release and (request.first_mask is None or has_saved(request.first_mask))


def earlier_names(requests: Sequence[SampleRequest], records: Sequence[Record]) -> dict[str, str]:
    """For each case whose name is now another, the name that its samples have.

    A name has as many parent folders as tell it from the others in its list, so it changes when the list does. The
    case is known again by its content and by the part of its name that stays.
    """
    made = {record["case"]: record[PRIVATE].get("digest") for record in records if "case" in record}
    asked = {request.case.name: short_checksum(request.digest) for request in requests if request.case.files}
    settled = {name for name, digest in asked.items() if made.get(name) == digest}
    by_digest = defaultdict(list)
    for name in sorted(made.keys() - settled):
        by_digest[made[name]].append(name)
    names: dict[str, str] = {}
    for new in sorted(asked.keys() - settled):
        alike = by_digest[asked[new]]
        if old := next((old for old in alike if old in new or new in old), None):
            names[new] = alike.pop(alike.index(old))
    # A name that another case now has cannot be taken back.
    while taken := [new for new, old in names.items() if old in asked and old not in names]:
        del names[taken[0]]
    return names


def renamed(requests: Sequence[SampleRequest], names: Mapping[str, str]) -> list[SampleRequest]:
    return [
        replace(request, case=replace(request.case, name=names[request.case.name]))
        if request.case.name in names
        else request
        for request in requests
    ]


def orphans(requests: Sequence[SampleRequest], records: Sequence[Record]) -> list[str]:
    """Samples of a case that has left their list. Those of other lists stay, since one folder may collect several."""
    cases = {request.case.name for request in requests}
    by_listing = {request.case.fields.get(LISTING): request for request in requests}
    listings = {marks_of(request)["listing"] for request in by_listing.values()} - {None}
    return [own["name"] for own in records if own.get("case") not in cases and own[PRIVATE].get("listing") in listings]

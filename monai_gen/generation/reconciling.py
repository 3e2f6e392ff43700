"""A folder's finished samples against what is asked for now: a case keeps its name, and no orphan stays listed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from monai_gen.generation.provenance import origin
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.sample_folder import PRIVATE, request_digest

Record = Mapping[str, Any]


def earlier_names(requests: Sequence[SampleRequest], records: Sequence[Record]) -> dict[str, str]:
    """For each case whose name is now another, the name that its samples have.

    A name has as many parent folders as tell it from the others in its list, so it changes when the list does.
    """
    made = {record["case"]: record for record in records if "mask_digest" in record}
    asked = {request.case.name: request for request in requests if request.case.files}
    settled = {name for name in asked.keys() & made.keys() if request_digest(made[name]) == asked[name].digest}
    by_digest: dict[str, list[str]] = {}
    for name in sorted(made.keys() - settled):
        by_digest.setdefault(request_digest(made[name]), []).append(name)

    unsettled = sorted(asked.keys() - settled)
    by_source = {made[old].get(PRIVATE, {}).get("source"): old for olds in by_digest.values() for old in olds}
    names: dict[str, str] = {}
    for new in unsettled:
        old = by_source.get(origin(asked[new].case)["source"])
        if old in (alike := by_digest.get(asked[new].digest, [])):
            names[new] = alike.pop(alike.index(old))
    # A file that has moved is known by its content and by a part of its name.
    for new in (new for new in unsettled if new not in names):
        alike = by_digest.get(asked[new].digest, [])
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
    """Samples of a case that has left their list, or whose file is now asked for under another name.

    Those of other lists stay, since one folder may collect several.
    """
    cases = {request.case.name: request.case for request in requests}
    marks = {mark for case in cases.values() for mark in origin(case).values()}
    return [
        record["name"]
        for record in records
        if record.get("case") not in cases
        and any(record.get(PRIVATE, {}).get(key) in marks for key in ("source", "listing"))
    ]

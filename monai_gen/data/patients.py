"""Who each case's patient is. Every split, fold and interval over patients asks here."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress

from scipy.cluster.hierarchy import DisjointSet

from monai_gen.data.cases import Case
from monai_gen.data.io.columns import column_key, known_modality
from monai_gen.data.io.dicom.files import first_dicom, tags_of
from monai_gen.data.io.fitting import could_be_patient
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)

GroupRule = str | Callable[[Case], object] | None

# A heading without its separators and signs. `pt` alone is a tumour's stage.
_COLUMN = re.compile(
    r"(anon|anonymi[sz]ed|pseudo|hashed|original|unique|study|source|src|bcr)?"
    r"((patient|subject|subj|sub|pat|participant|person|individual|donor|animal)s?"
    r"(id|uid|identifier|no|nr|num|number|code|barcode|key|name|mrn)?|pt?id|[er]id|mrn|pseudonym"
    r"|(mr|medicalrecord|hospital|nhs)(number|no)|00100020)(anon|anonymi[sz]ed|hash|hashed)?"
)
# Rows with one value here are of one examination, though another value need not mean another patient.
_EXAMINATION_COLUMNS = ("id", "case", "case_id", "accession", "accession_number", "studyinstanceuid")
_PLACEHOLDER = re.compile(
    r"(anon(ym[a-z]*)?|unknown|none|null|nan|n/?a|removed|de-?identified|patient_?(id)?|x+)?[\W_]*"
)
_IN_A_NAME = (
    re.compile(r"(?<![a-z])(sub-[a-z]*\d[a-z\d]*|sub-[a-z]+(?=[_/]ses-))"),
    re.compile(r"(?<![a-z])((?:patient|subject|subj|sub|participant|pat)[ _-]?\d+)"),
)
_PART = r"(?:ses|session|visit|timepoint|frame|slice)[_-]?\d+|baseline|follow[_-]?up"
_BEFORE_A_PART = re.compile(rf"([^/]*?\d[^/]*?)[_/-](?:{_PART})")
_PART_OR_SIDE = re.compile(rf"(?<![a-z])({_PART}|left|right|arterial|venous|portal|delayed)(?![a-z])")
# What may be a patient and then a visit, as in BraTS-GLI-00005-001, P07_post or MRN770_20200101.
_BEFORE_A_VISIT = (
    re.compile(r"([^/]*?(?<!\d)(?:\d{5,}|0\d{3}))[_-](?:mr|ct)?\d{1,3}(?!\d)"),
    re.compile(
        r"([^/]*?\d[^/]*?)[_-](?:(?:tp|v|scan|study|exam|week|month|day)[_-]?\d|(?:pre|post|ed|es)(?![a-z])"
        r"|(?:19|20)\d\d-?[01]\d-?[0-3]\d(?!\d))"
    ),
)
# What only suggests a patient, and is shared by more cases than this, is a study's or a site's.
_MOST_VISITS = 12
# With this many numbered folders they are patients', however many slices or scans each holds.
_MANY_FOLDERS = 10
# More cases than this with one label file share a template or an empty mask, and not a patient.
_MOST_CASES_OF_A_LABEL = 8
# An id that spans more of group_by's groups than this is an anonymiser's constant.
_MOST_GROUPS_OF_AN_ID = 3


def patients_of(
    cases: Sequence[Case], *, group_by: GroupRule = None, digests: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Each case's patient, by the case's name. The values may be record numbers, so keep them out of what is shared.

    Two cases are one patient's if anything joins them, directly or through other cases: ``group_by``, a column such
    as ``patient`` or ``mrn`` (which a patient's folder also fills), DICOM's ids, a scan's file or equal voxels. Without
    ``group_by``, so do a shared label file, a numbered folder, and names such as ``sub-01_ses-2`` or ``P07_t2``.

    Args:
        group_by: a column of the data list, a regular expression on the case's name, or a function of the case.
        digests: a checksum of each scan's voxels, by name, such as ``CaseFacts.scan_digest``.
    """
    ids = {case.name: _stated_id(case, group_by) for case in cases}
    ties = [
        *_sharing(cases, lambda case: [ids[case.name]]),
        *_sharing(cases, lambda case: [(column, _plain(value)) for column, value in _id_columns(case).items()]),
        *_sharing(cases, lambda case: [*case.images, *(own.path for own in case.sources)]),
        *_sharing(cases, lambda case: [(digests or {}).get(case.name)]),
        *_dicom_ties(cases, ids if group_by else {}),
    ]
    if not group_by:
        ties += _suggested_ties(cases)
    joined = DisjointSet(ids)
    for first, *others in ties:
        for other in others:
            joined.merge(first, other)
    patients = {joined[min(names)]: min(ids[name] for name in names) for names in joined.subsets()}
    return {name: patients[joined[name]] for name in ids}


def cases_by_patient(patients: Mapping[str, str]) -> dict[str, list[str]]:
    """The sorted names of each patient's cases, from the result of ``patients_of``."""
    found = defaultdict(list)
    for name, patient in sorted(patients.items()):
        found[patient].append(name)
    return dict(found)


def is_patient_column(column: str) -> bool:
    return bool(_COLUMN.fullmatch(re.sub(r"[\W_]", "", column)))


def _sharing(cases: Sequence[Case], keys: Callable[[Case], Iterable[Hashable]]) -> list[list[str]]:
    """For each key that several cases have, their names. None is no key."""
    found = defaultdict(list)
    for case in cases:
        for key in set(keys(case)) - {None}:
            found[key].append(case.name)
    return [names for names in found.values() if len(names) > 1]


def _plain(value: object) -> str:
    """The same text for "MRN7" and "mrn7 ", and for 7, "007" and a spreadsheet's "7.0"."""
    return re.sub(r"^0*(\d+)([.,]0)?$", r"\1", str(value).strip().casefold())


def _id_columns(case: Case) -> dict[str, str]:
    return {
        column: str(value)
        for column, value in sorted(case.fields.items())
        if is_patient_column(column) and not _PLACEHOLDER.fullmatch(_plain(value))
    }


def _stated_id(case: Case, group_by: GroupRule) -> str:
    if not group_by:
        return next(iter(_id_columns(case).values()), case.name)
    if callable(group_by):
        return str(group_by(case))
    column = column_key(group_by)
    if column in case.fields:
        return str(case.fields[column])
    try:
        match = re.search(group_by, case.name) if re.search(r"[\\(\[.^]", group_by) else None
    except re.error as error:
        raise UserError(f"group_by is '{group_by}', which is not a valid regular expression: {error}.") from error
    if match is None:
        raise UserError(
            f"group_by is '{group_by}', but the case {case.name} has no such column, and its name does not match it "
            f"as a regular expression. Its columns: {brief(case.fields) or 'none'}."
        )
    return match[1] if match.groups() else match[0]


def _suggested_ties(cases: Sequence[Case]) -> list[list[str]]:
    """Cases that their paths, their label files or an examination's id join. A doubtful sign joins only a few."""
    paths = _paths_below_their_root(cases)
    folders = {case.name: None if _id_columns(case) else _numbered_folder(paths[case.name]) for case in cases}
    num_folders = len(set(folders.values()) - {None})

    def few(keys: Callable[[Case], Iterable[Hashable]], most: int) -> list[list[str]]:
        return [names for names in _sharing(cases, keys) if len(names) <= min(most, len(cases) - 1)]

    def before_visits(case: Case) -> list[str]:
        """A stated id settles who the patient is, unless it only repeats the name of a visit's folder."""
        path = paths[case.name]
        is_open = all(own.lower() in path.split("/")[:-1] for own in _id_columns(case).values())
        return [own for form in _BEFORE_A_VISIT for own in form.findall(path) if is_open and could_be_patient(own)]

    def examinations(case: Case) -> list[tuple[str, str]]:
        values = ((column, _plain(case.fields.get(column, ""))) for column in _EXAMINATION_COLUMNS)
        return [(column, value) for column, value in values if not _PLACEHOLDER.fullmatch(value)]

    most_in_folder = len(cases) if num_folders >= _MANY_FOLDERS else _MOST_VISITS if num_folders > 2 else 0
    return [
        *_name_ties(cases, paths),
        *_sharing(cases, lambda case: [None if _id_columns(case) else _without_parts(paths[case.name])]),
        *few(before_visits, _MOST_VISITS),
        *few(lambda case: [folders[case.name]], most_in_folder),
        *few(examinations, _MOST_VISITS),
        *few(lambda case: [case.label], _MOST_CASES_OF_A_LABEL),
    ]


def _name_ties(cases: Sequence[Case], paths: Mapping[str, str]) -> list[list[str]]:
    """Cases with one id in their paths, unless it is a study's or a series', or their stated ids overrule it."""
    spelt = {name: _id_in_name(path) for name, path in paths.items()}
    ids = {name: spelt[name] or ((own := _BEFORE_A_PART.search(path)) and own[1]) or "" for name, path in paths.items()}
    stated = {case.name: [own.lower() for own in _id_columns(case).values()] for case in cases}
    num_ids = len(set(ids.values()))

    def is_settled(name: str) -> bool:
        """A stated id that only repeats a folder's name, or the path around the id, may be a visit's."""
        repeats = (own in paths[name].split("/")[:-1] or ids[name] in own in paths[name] for own in stated[name])
        return bool(stated[name]) and not any(repeats)

    def is_patient(names: Sequence[str]) -> bool:
        folders = {_numbered_folder(paths[name].partition(ids[name])[0]) for name in names}
        is_believable = spelt[names[0]] or (len(names) < len(cases) and len(folders) <= num_ids)
        return bool(is_believable) and not all(map(is_settled, names))

    return list(filter(is_patient, _sharing(cases, lambda case: [ids[case.name] or None])))


def _without_parts(path: str) -> tuple[str, ...] | None:
    """The words of a path, less those for a visit, a slice, a side or an MR contrast. None if no number is left."""
    words = re.findall(r"[^\W_]+", _PART_OR_SIDE.sub("", path))
    kept = tuple(word for word in words if not (known_modality(word) or "").startswith("mri_"))
    return kept if re.search(r"\d", "".join(kept)) else None


def _numbered_folder(path: str) -> tuple[str, ...] | None:
    """The path to the highest folder that has a digit in its name, and is not named after what it holds."""
    names = path.split("/")[:-1]
    depths = (depth for depth, name in enumerate(names, 1) if re.search(r"\d", name) and could_be_patient(name))
    return tuple(names[: next(depths, 0)]) or None


def _paths_below_their_root(cases: Sequence[Case]) -> dict[str, str]:
    """A folder that holds all the cases says nothing of any one, whatever it is called."""
    parts = {case.name: case.files[0].parts if case.images or case.latent else (case.name,) for case in cases}
    depth = len(os.path.commonprefix([own[:-1] for own in parts.values()]))
    return {name: "/".join(own[depth:]).lower() for name, own in parts.items()}


def _id_in_name(path: str) -> str | None:
    return next((match[1] for pattern in _IN_A_NAME if (match := pattern.search(path))), None)


def _dicom_tags(case: Case) -> dict[str, str]:
    """From the scan's first file. The data check names a file that cannot be read."""
    with suppress(UserError):
        if file := case.images and first_dicom(case.images[0]):
            tags = tags_of(file, "PatientID", "PatientName", "StudyInstanceUID")
            return {key: _plain(tag) for key, tag in tags.items() if not _PLACEHOLDER.fullmatch(_plain(tag))}
    return {}


def _dicom_ties(cases: Sequence[Case], groups: Mapping[str, str]) -> list[list[str]]:
    """Cases of one PatientID or study, or without an id of one name, unless an anonymiser gave that to everyone."""
    tags = {case.name: _dicom_tags(case) for case in cases}

    def is_constant(names: Sequence[str]) -> bool:
        return len(names) == len(cases) or len({groups.get(name) for name in names}) > _MOST_GROUPS_OF_AN_ID

    ids = _sharing(cases, lambda case: [tags[case.name].get("PatientID")])
    studies = _sharing(cases, lambda case: [tags[case.name].get("StudyInstanceUID")])
    constant = {name for names in ids if is_constant(names) for name in names}
    without_id = [case for case in cases if case.name in constant or "PatientID" not in tags[case.name]]
    namesakes = _sharing(without_id, lambda case: [tags[case.name].get("PatientName")])
    if not groups and constant:
        logger.warning(
            "All the scans have one DICOM PatientID, as after anonymising, so it does not tell patients apart. If a "
            "patient has several studies, add a patient column or set group_by."
        )
    namesakes = [names for names in namesakes if len(names) <= _MOST_VISITS]
    return [names for names in (*ids, *studies, *namesakes) if not is_constant(names)]

"""Folders as data lists: a row for each scan, with the labels that lie where their tools put them."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from monai_gen.data.io.bitmaps import is_bitmap
from monai_gen.data.io.columns import contrast_of, known_modality, organ_of
from monai_gen.data.io.dicom.files import (
    Role,
    contour_kind,
    contours_below,
    dicom_damage_named,
    dicom_files,
    first_dicom,
    folders_below,
    is_dicom_file,
    read_dicom,
    roles_in,
    tags_of,
    visible,
)
from monai_gen.data.io.fitting import (
    could_be_patient,
    has_mask_word,
    mask_among_scans,
    masks_among,
    refusal,
)
from monai_gen.data.io.listing import VOLUME_SUFFIXES, is_dicom_folder, is_volume_file, list_volumes, volume_stem
from monai_gen.data.io.patterns import Cells, FolderTree, Pattern, files_of
from monai_gen.data.io.tables import Row
from monai_gen.data.labels.masks import without_prefix
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)

_FOLDER_PAIRS = (("imagesTr", "labelsTr"), ("images", "labels"), ("images", "masks"))
_DETACHED_VOXELS = (".img", ".img.gz", ".raw", ".raw.gz", ".zraw")
_MOST_FILES_OF_A_PATIENT = 200


class NumberedFiles(dict[int, str]):
    """nnU-Net's ``NAME_0000``, ``NAME_0001`` and so on, by number."""


def folder_rows(folder: Path, *, masks_only: bool, numbered: bool = False) -> list[Row]:
    """``numbered`` says that ``_0000`` is a channel's number even in a scan that has no label."""
    pairs = [(folder / images, folder / labels) for images, labels in _FOLDER_PAIRS]
    if present := [pair for pair in pairs if pair[masks_only].is_dir()]:
        image_dir, label_dir = max(present, key=lambda pair: pair[1].is_dir())
        rows = _with_patients(image_dir, _rows_of_folder_pair(image_dir, label_dir, masks_only, numbered))
        if rows and not masks_only and not any("image" in row and "label" in row for row in rows):
            _check_scans(folder, rows)
            _check_unlabelled(folder, rows)
    else:
        rows = _rows_of_other_layouts(folder, masks_only)
    if not rows:
        raise refusal(folder, f"The layout of {folder} is not understood.")
    return _listed_rows(folder, rows, masks_only)


def pattern_rows(folder: Path, image_pattern: str | None, label_pattern: str | None, masks_only: bool) -> list[Row]:
    """The cases that the patterns find. A refusal suggests patterns that fit."""
    if not (label_pattern if masks_only else image_pattern):
        raise UserError(f"Set {'label' if masks_only else 'image'}_pattern too, or neither pattern.")
    image = Pattern(image_pattern, "image") if image_pattern else None
    label = Pattern(label_pattern, "label") if label_pattern else None
    try:
        rows = FolderTree(folder).rows(image, label)
    except UserError as error:
        raise refusal(folder, str(error)) from error
    scans = files_of(rows, "image")
    if len({has_mask_word(str(path.relative_to(folder))) for path in scans}) > 1 and (mask := mask_among_scans(scans)):
        raise refusal(folder, f"image_pattern fits {mask}, which is a mask.")
    if label and (bare := [files_of([row], "image")[0].relative_to(folder) for row in rows if "label" not in row]):
        fate = "left out" if masks_only else "taken as unlabelled"
        logger.warning("In %s, label_pattern finds no label for %s, which are %s.", folder, brief(bare), fate)
    return _listed_rows(folder, rows, masks_only)


def _listed_rows(folder: Path, rows: Sequence[Cells], masks_only: bool) -> list[Row]:
    name_unused(folder, files_of(rows, "image", "label"))
    place = f"An entry of {folder}"
    return [Row(place, cells, from_folder=True) for cells in rows if not masks_only or "label" in cells]


def _rows_of_other_layouts(folder: Path, masks_only: bool) -> list[Cells]:
    """DICOM series, loose volumes, a folder for each patient, or one patient's folder."""
    volumes = [folder] if is_dicom_folder(folder) else list_volumes(folder)
    rows = _with_segmentations(volumes)
    if dicom_files(folder) or list(folders_below(folder)) != [folder]:  # Only DICOM has contours and patients' ids.
        rows = _with_patients(folder, _with_contours(folder, rows))
    if 0 < len(volumes) <= _MOST_FILES_OF_A_PATIENT and (own := _row_of_whole_folder(folder, volumes)):
        return [own]
    _check_scans(folder, rows)
    rows = rows or [row for path in visible(folder) if _has_volumes(path) and (row := _row_of_patient(path))]
    if masks_only and not any("label" in row for row in rows):
        return [{"label": str(path)} for path in list_volumes(folder, contours=True) or volumes]
    if rows and not any("label" in row for row in rows):
        _check_unlabelled(folder, rows)
    unread = {path.parent for path in _unused_volumes(folder, rows)} - {folder}
    tops = {path.relative_to(folder).parts[0] for path in unread}
    if 0 < len(rows) < len(tops):
        raise refusal(folder, f"Only {len(rows)} case(s) of {folder} are understood, and not {brief(sorted(tops), 3)}.")
    return rows


def _row_of_whole_folder(folder: Path, volumes: Sequence[Path]) -> Cells:
    """The labelled case that the folder itself is, if it is one."""
    labels = [] if folder in volumes else _labels_in(folder)
    scans = [path for path in volumes if path not in labels]
    if len(scans) == 1 and scans[0].is_dir():
        contours = [path for path in contours_below(folder) if scans[0] not in (*path.parents, folder)]
        label = list(map(str, contours)) or (len(labels) == 1 and str(labels[0]))
        return {"image": str(scans[0]), "label": label} if label else {}
    row = _row_of_patient(folder)
    # image_1 and image_2 are more likely two scans than two contrasts.
    if "label" not in row or (isinstance(row["image"], dict) and not all(map(known_modality, row["image"]))):
        return {}
    return row if labels or all(masks_among([path]) for path in files_of([row], "label")[:3]) else {}


def _unused_volumes(folder: Path, rows: Sequence[Cells]) -> list[Path]:
    unused = list(_unused(folder, files_of(rows, "image", "label")))
    inside = [file for path in unused if path.is_dir() for below in folders_below(path) for file in visible(below)]
    scans = files_of(rows, "image")
    is_wanted = is_bitmap if scans and all(map(is_bitmap, scans)) else is_volume_file
    return [path for path in (*unused, *inside) if is_wanted(path)]


def _check_scans(folder: Path, rows: Sequence[Cells]) -> None:
    if mask := mask_among_scans(files_of(rows, "image")):
        raise refusal(folder, f"{folder} has masks, such as {mask.name}, among its scans.")


def _check_unlabelled(folder: Path, rows: Sequence[Cells]) -> None:
    """Scans are not trained on without labels, if their masks lie in the folder."""
    if masks := masks_among([*_unused_volumes(folder, rows), *files_of(rows, "label")]):
        names = brief(path.relative_to(folder) for path in masks)
        raise refusal(folder, f"{folder} has masks that go with no scan, such as {names}.")


def _is_segmentation(path: Path) -> bool:
    return path.name.lower().endswith(".seg.nrrd")


def _stem(path: Path) -> str:
    return volume_stem(path)[:-4] if _is_segmentation(path) else volume_stem(path)


def _by_stem(paths: Iterable[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if found.setdefault(_stem(path), path) != path:
            raise UserError(f"{found[_stem(path)]} and {path} are the same case in two files. Remove one.")
    return found


def _has_volumes(path: Path) -> bool:
    return path.is_dir() and any(map(is_volume_file, visible(path)))


def _rows_of_folder_pair(image_dir: Path, label_dir: Path, masks_only: bool, numbered: bool) -> list[Cells]:
    images = _by_stem(list_volumes(image_dir)) if image_dir.is_dir() else {}
    found = list_volumes(label_dir, contours=True) if label_dir.is_dir() else []
    # A folder of organs' masks counts if a scan has its name, since any other is a backup or the like.
    scans = {re.sub(r"_[0-9]{4}$", "", stem) for stem in images} | set(images)
    folders = [path for path in visible(label_dir) if _has_volumes(path)] if label_dir.is_dir() else []
    labels = _by_stem(sorted({*found, *(path for path in folders if path.name in scans or not found)}))
    rows: dict[str, Cells] = defaultdict(dict)
    for stem, path in images.items():
        channel = re.fullmatch(r"(.*)_([0-9]{4})", stem, re.S)
        if channel and stem not in labels and (numbered or channel[1] in labels):
            if channel[1] in images and not masks_only:
                raise UserError(f"{images[channel[1]]} and {path} are the same case in two files. Remove one.")
            rows[channel[1]].setdefault("image", NumberedFiles())
            if isinstance(files := rows[channel[1]]["image"], NumberedFiles):
                files[int(channel[2])] = str(path)
        else:
            rows[stem]["image"] = str(path)
    if labels and (bare := [name for name in rows if name not in labels]):
        fate = "left out" if masks_only else "taken as unlabelled"
        logger.warning("%s has no label for %s, which are %s.", label_dir, brief(bare), fate)
    for name, path in labels.items():
        rows[name]["label"] = str(path)
    return list(rows.values())


def _with_segmentations(volumes: Sequence[Path]) -> list[Cells]:
    """Slicer's ``NAME.seg.nrrd`` goes with the scan ``NAME``, or with the only scan."""
    labels = _by_stem(filter(_is_segmentation, volumes))
    scans = [path for path in volumes if not _is_segmentation(path)]
    if len(scans) == len(labels) == 1:
        labels = dict(zip(map(_stem, scans), labels.values(), strict=True))
    return [
        {"image": str(scan)} | ({"label": str(labels[own])} if (own := _stem(scan)) in labels else {}) for scan in scans
    ]


def _with_contours(folder: Path, rows: list[Cells]) -> list[Cells]:
    """An RTSTRUCT or SEG goes with the series that it refers to, or else with its patient's only series."""
    patients = defaultdict(list)
    for row in rows:
        if os.path.isdir(row["image"]) and "label" not in row:
            patients[folder.joinpath(*Path(row["image"]).relative_to(folder).parts[:1])].append(row)
    for patient, own in patients.items():
        uids = [_series_uids(Path(row["image"])) if len(own) > 1 else set() for row in own]
        for path in contours_below(patient):
            referred = _referred_series(path) if len(own) > 1 else set()
            for row in (row for row, uid in zip(own, uids, strict=True) if len(own) == 1 or uid & referred):
                row.setdefault("label", []).append(str(path))
        if len(own) == 1 and "label" not in own[0] and len(beside := _labels_in(patient)) == 1:
            own[0]["label"] = str(beside[0])
    return rows


def _series_uids(scan: Path) -> set[str]:
    firsts = (next((uid for _, role, uid in roles_in(own) if role is Role.SCAN), "") for own in folders_below(scan))
    return set(firsts) - {""}


def _referred_series(path: Path) -> set[str]:
    item = read_dicom(path, pixels=False)
    with dicom_damage_named(path):
        holders = [
            *(item.get("ReferencedFrameOfReferenceSequence") or ()),
            *(item.get("ReferencedSeriesSequence") or ()),
        ]
        return {str(tag.value) for holder in holders for tag in holder.iterall() if tag.keyword == "SeriesInstanceUID"}


def _labels_in(patient: Path) -> list[Path]:
    """Files and folders that are called labels, such as ``seg.nii.gz`` or TotalSegmentator's ``segmentations``."""
    entries = [path for path in visible(patient) if is_volume_file(path) or _has_volumes(path) or contour_kind(path)]
    return [
        path
        for path in entries
        if _is_segmentation(path)
        or contour_kind(path)
        or organ_of(without_prefix(volume_stem(path), [patient.name])) == ""
    ]


def _row_of_patient(folder: Path) -> Cells:
    """A folder whose files say what they are: a scan, or several contrasts, and a label map or organs' masks."""
    labels = _labels_in(folder)
    files = [path for path in visible(folder) if is_volume_file(path) and path not in labels]
    names = {path: without_prefix(volume_stem(path), [folder.name]) for path in files}
    scans = {path: own for path, name in names.items() if (own := contrast_of(name))}
    plain = [path for path, name in names.items() if name.lower() in ("", "image", "imaging", "img", "scan")]
    organs = [] if labels else [path for path in files if path not in scans and path not in plain]
    # `CT_mask` is the label of one contrast, and `T1_raw` no organ.
    is_clear = not any(known_modality(word) for path in organs for word in re.split(r"[\W_]+", names[path]))
    # `label_7` is the label of `image_7`.
    is_clear &= not any(organ_of(names[path]) in scans.values() for path in organs)
    if not is_clear or len(labels) > 1 or len(set(scans.values())) < len(scans) or len(plain) + bool(scans) != 1:
        return {}
    row: Cells = {"image": str(plain[0]) if plain else {name: str(path) for path, name in scans.items()}}
    if labels or organs:
        row["label"] = str(labels[0]) if labels else list(map(str, organs))
    return row | ({"patient": folder.name} if could_be_patient(folder.name) else {})


def _with_patients(folder: Path, rows: list[Cells]) -> list[Cells]:
    """A DICOM series' patient is the highest folder above it that holds one PatientID, and not every series."""
    named = [(row, row["image"]) for row in rows if isinstance(row.get("image"), str)]
    scans = [(row, Path(name)) for row, name in named if not name.endswith(VOLUME_SUFFIXES) or os.path.isdir(name)]
    series = [(row, file) for row, path in scans if folder in path.parents and (file := first_dicom(path))]
    ids = defaultdict[Path, list[str]](list)
    for _, file in series:
        patient_id = tags_of(file, "PatientID").get("PatientID", "")
        for parent in file.parents:
            ids[parent].append(patient_id)
    for row, file in series:
        for parent in reversed([own for own in file.parents if folder in own.parents]):
            holds_all = len(ids[parent]) == len(series) > 1
            if could_be_patient(parent.name) and len(set(ids[parent])) == 1 and not holds_all:
                row["patient"] = parent.name
                break
    return rows


def _unused(folder: Path, used: Collection[Path]) -> Iterator[Path]:
    """Everything visible in the folder that is not among ``used``, and holds none of it."""
    known = {folder / "dataset.json", *used}
    headers = (path for path in used if path.suffix.lower() in (".hdr", ".mhd", ".nhdr"))
    known |= {path.parent / (volume_stem(path) + suffix) for path in headers for suffix in _DETACHED_VOXELS}
    parents = {parent for own in {path.parent for path in used} for parent in (own, *own.parents)}

    def within(above: Path) -> Iterator[Path]:
        for path in visible(above):
            if path in known and path.is_dir():
                yield from (own for own in _beside_the_content(path) if own not in known and own not in parents)
            elif path in parents:
                yield from within(path)
            elif path not in known and path.name != "DICOMDIR":
                yield path

    return (path for path in _beside_the_content(folder) if path not in known) if folder in known else within(folder)


def _beside_the_content(folder: Path) -> list[Path]:
    """What is not read of a DICOM series' folder, or else of a folder of masks."""
    files = [path for below in folders_below(folder) for path in visible(below) if not path.is_dir()]
    dicom = set(filter(is_dicom_file, files))
    read = dicom or {path for path in files if path.parent == folder and (is_volume_file(path) or is_bitmap(path))}
    holding = {parent for path in read for parent in path.parents}
    entries = [path for below in folders_below(folder) if below in holding for path in visible(below)]
    return [path for path in entries if path not in read and path not in holding]


def name_unused(folder: Path, used: Collection[Path]) -> None:
    """Warn of everything in the folder that is not read."""
    if names := [str(path.relative_to(folder)) + "/" * path.is_dir() for path in _unused(folder, used)]:
        logger.warning(
            "In %s, these are left out: %s. image_pattern and label_pattern, or a data list, can name any file.",
            folder, brief(names, 100),
        )  # fmt: skip

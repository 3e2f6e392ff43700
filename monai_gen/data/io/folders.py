"""Folders as data lists: a row for each scan, with the labels that lie where their tools put them."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from monai_gen.data.io.columns import contrast_of, known_modality, organ_of
from monai_gen.data.io.dicom.files import Role, dicom_damage_named, folders_below, read_dicom, series_in, visible
from monai_gen.data.io.listing import is_dicom_folder, is_volume_file, list_volumes, volume_stem
from monai_gen.data.io.tables import Row
from monai_gen.data.labels.mask_files import contour_kind
from monai_gen.data.labels.masks import contours_below, without_prefix
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)

Cells = dict[str, Any]

_FOLDER_PAIRS = (("imagesTr", "labelsTr"), ("images", "labels"), ("images", "masks"))
_DETACHED_VOXELS = (".img", ".img.gz", ".raw", ".raw.gz", ".zraw")


class NumberedFiles(dict[int, str]):
    """nnU-Net's ``NAME_0000``, ``NAME_0001`` and so on, by number."""


def folder_rows(folder: Path, *, masks_only: bool, numbered: bool = False) -> list[Row]:
    """``numbered`` says that ``_0000`` is a channel's number even in a scan that has no label."""
    pairs = [(folder / images, folder / labels) for images, labels in _FOLDER_PAIRS]
    if present := [pair for pair in pairs if pair[masks_only].is_dir()]:
        image_dir, label_dir = max(present, key=lambda pair: pair[1].is_dir())
        rows = _paired(image_dir, label_dir, masks_only, numbered)
    else:
        volumes = [folder] if is_dicom_folder(folder) else list_volumes(folder)
        rows = _with_contours(folder, _with_segmentations(volumes)) or _patients(folder)
        if masks_only and not any("label" in row for row in rows):
            rows = [{"label": str(path)} for path in list_volumes(folder, contours=True) or volumes]
        elif masks_only:
            rows = [row for row in rows if "label" in row]
    name_unused(folder, _paths(rows))
    return [Row(f"An entry of {folder}", cells) for cells in rows if not masks_only or "label" in cells]


def _paths(value: Any) -> list[Path]:
    if isinstance(value, dict | list):
        return [path for item in (value.values() if isinstance(value, dict) else value) for path in _paths(item)]
    return [Path(value)]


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


def _paired(image_dir: Path, label_dir: Path, masks_only: bool, numbered: bool) -> list[Cells]:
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
        if (scan := Path(row["image"])).is_dir() and "label" not in row:
            patients[folder.joinpath(*scan.relative_to(folder).parts[:1])].append(row)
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
    firsts = (next((uid for role, uid in series_in(own) if role is Role.SCAN), "") for own in folders_below(scan))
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


def _patients(folder: Path) -> list[Cells]:
    """Subfolders whose files say what they are: a scan, or several contrasts, and a label map or organs' masks."""
    rows = []
    for patient in filter(_has_volumes, visible(folder)):
        labels = _labels_in(patient)
        files = [path for path in visible(patient) if is_volume_file(path) and path not in labels]
        names = {path: without_prefix(volume_stem(path), [patient.name]) for path in files}
        scans = {path: own for path, name in names.items() if (own := contrast_of(name))}
        plain = [path for path, name in names.items() if name.lower() in ("", "image", "imaging", "img", "scan")]
        others = [path for path in files if path not in scans and path not in plain]
        organs = [] if labels else others
        # `CT_mask` is the label of one contrast, and `T1_raw` no organ.
        is_clear = not any(known_modality(word) for path in organs for word in re.split(r"[\W_]+", names[path]))
        if is_clear and len(labels) < 2 and len(set(scans.values())) == len(scans) and len(plain) + bool(scans) == 1:
            image = str(plain[0]) if plain else {name: str(path) for path, name in scans.items()}
            rows.append(
                {"image": image}
                | ({"label": str(labels[0])} if labels else {"label": list(map(str, organs))} if organs else {})
            )
    return rows


def name_unused(folder: Path, used: Collection[Path]) -> None:
    """Warn of everything visible in the folder that is not among ``used``, and holds none of it."""
    known = {folder / "dataset.json", *used}
    known |= {path.parent / (volume_stem(path) + suffix) for path in used for suffix in _DETACHED_VOXELS}
    parents = {parent for path in used for parent in path.parents}

    def unused(within: Path) -> Iterable[str]:
        for path in visible(within):
            if path in parents and path not in known and path.is_dir():
                yield from unused(path)
            elif path not in known and path.name != "DICOMDIR":
                yield str(path.relative_to(folder)) + "/" * path.is_dir()

    if folder not in known and (names := list(unused(folder))):
        logger.warning("In %s, these are left out: %s. A data list can name any file.", folder, brief(names, 100))

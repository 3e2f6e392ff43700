"""Folders as data lists: a row for each scan, with the labels that lie where their tools put them."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from monai_gen.data.io.formats import list_volumes, volume_stem
from monai_gen.data.io.tables import Row
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)

_FOLDER_PAIRS = (("imagesTr", "labelsTr"), ("images", "labels"), ("images", "masks"))
_DETACHED_VOXELS = (".img", ".img.gz", ".raw", ".raw.gz", ".zraw")


class NumberedFiles(dict[int, str]):
    """nnU-Net's ``NAME_0000``, ``NAME_0001`` and so on, by number."""


def folder_rows(folder: Path, *, masks_only: bool, numbered: bool = False) -> list[Row]:
    """``numbered`` says that ``_0000`` is a channel's number even in a scan that has no label."""
    pairs = [(folder / images, folder / labels) for images, labels in _FOLDER_PAIRS]
    if present := [pair for pair in pairs if pair[masks_only].is_dir()]:
        image_dir, label_dir = max(present, key=lambda pair: pair[1].is_dir())
        cells = _paired(image_dir, label_dir, masks_only, numbered)
        name_unused(folder, [*_paths(cells), *[image_dir] * masks_only])
    else:
        cells = [{"label" if masks_only else "image": str(path)} for path in list_volumes(folder)]
        name_unused(folder, _paths(cells))
    return [Row(f"An entry of {folder}", own) for own in cells]


def _paths(value: Any) -> list[Path]:
    if isinstance(value, dict | list):
        return [path for item in (value.values() if isinstance(value, dict) else value) for path in _paths(item)]
    return [Path(value)]


def _by_stem(paths: Iterable[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if found.setdefault(stem := volume_stem(path), path) != path:
            raise UserError(f"{found[stem]} and {path} are the same case in two files. Remove one.")
    return found


def _paired(image_dir: Path, label_dir: Path, masks_only: bool, numbered: bool) -> list[dict[str, Any]]:
    labels = _by_stem(list_volumes(label_dir)) if label_dir.is_dir() else {}
    if masks_only:
        return [{"label": str(path)} for path in labels.values()]
    rows: dict[str, dict[str, Any]] = defaultdict(dict)
    for stem, path in _by_stem(list_volumes(image_dir)).items():
        channel = re.fullmatch(r"(.*)_([0-9]{4})", stem, re.S)
        if channel and stem not in labels and (numbered or channel[1] in labels):
            files = rows[channel[1]].setdefault("image", NumberedFiles())
            if not isinstance(files, NumberedFiles):
                raise UserError(f"{files} and {path} are the same case in two files. Remove one.")
            files[int(channel[2])] = str(path)
        else:
            rows[stem]["image"] = str(path)
    if labels and (bare := [name for name in rows if name not in labels]):
        logger.warning("%s has no label for %s, which are taken as unlabelled.", label_dir, brief(bare))
    for name, path in labels.items():
        rows[name]["label"] = str(path)
    return list(rows.values())


def name_unused(folder: Path, used: Collection[Path]) -> None:
    """Warn of everything visible in the folder that is not among ``used``, and holds none of it."""
    known = {folder / "dataset.json", *used}
    known |= {path.with_name(volume_stem(path) + suffix) for path in used for suffix in _DETACHED_VOXELS}
    parents = {parent for path in used for parent in path.parents}

    def unused(within: Path) -> Iterable[str]:
        for path in sorted(within.iterdir()):
            if path in parents and path not in known and path.is_dir():
                yield from unused(path)
            elif path not in known and not path.name.startswith("."):
                yield str(path.relative_to(folder)) + "/" * path.is_dir()

    if names := list(unused(folder)):
        logger.warning("In %s, these are left out: %s. A data list can name any file.", folder, brief(names, 30))

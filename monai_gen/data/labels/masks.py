"""A case's labels, from one file or many, as one label map."""

import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from monai_gen.data.io.alignment import align_label
from monai_gen.data.io.bitmaps import is_bitmap
from monai_gen.data.io.columns import organ_of
from monai_gen.data.io.dicom.files import contours_below, visible
from monai_gen.data.io.formats import read_label
from monai_gen.data.io.listing import is_dicom_folder, list_volumes, volume_stem
from monai_gen.data.labels.mask_files import MaskFile, Segment, describe_mask_file
from monai_gen.data.labels.rtstruct import scan_grid
from monai_gen.data.volume import Grid, Volume, present_labels
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Masks:
    """The ``files`` behind a case's ``label``, which is ``path``.

    Attributes:
        scans: where contours and cropped masks get their grid.
        by_size: where segments of one rank overlap, the smaller wins. Otherwise the later does,
            unless that would hide one wholly.
        white: the label of all that is not black, in a black-and-white picture.
    """

    path: Path
    files: tuple[MaskFile, ...]
    scans: tuple[Path, ...] = ()
    by_size: bool = False
    white: int | None = None

    @property
    def is_one_map(self) -> bool:
        return len(self.files) == 1 and self.files[0].kind in ("plain", "named")

    @property
    def paths(self) -> list[Path]:
        """All that reading may open."""
        return [self.path, *(file.path for file in self.files), *(() if self.is_one_map else self.scans)]

    def read(self) -> Volume:
        """On the files' own grid, or else on the scan's: for DICOM, and for files whose grids differ."""
        if self.is_one_map:
            mask = read_label(self.files[0].path)
            white = self.white and Volume((mask.array > 0) * np.uint8(self.white), mask.affine)
            return _renumbered(self.files[0], white or mask)
        scans = [scan for scan in self.scans if os.path.exists(scan)]
        merged = self._merged(scans, None, self.by_size)
        if merged is None:
            grids = (scan_grid(scans[0]),) if scans else (self._grid_of(file) for file in self.files)
            largest = max(grids, key=lambda grid: math.prod(grid[0]) * abs(np.linalg.det(grid[1])))
            merged = self._merged(scans, largest, self.by_size)
        assert merged is not None
        if scans and all(file.kind == "SEG" for file in self.files):
            return _on(merged, scan_grid(scans[0]), (self.path, scans[0]))
        return merged

    def _grid_of(self, file: MaskFile) -> Grid:
        _, piece = next(file.pieces(()))
        return piece.shape, piece.affine

    def _merged(self, scans: Sequence[Path], grid: Grid | None, by_size: bool) -> Volume | None:
        """Without a grid, None if the pieces do not share one. Only one piece is in memory at a time."""
        # Each voxel has the index of the segment that holds it so far.
        holders, segments, priorities = None, [Segment("", label=0)], [(-math.inf, 0.0)]
        for file in self.files:
            for segment, piece in file.pieces(scans):
                if holders is None:
                    shape, affine = grid or (piece.shape, piece.affine)
                    holders = Volume(np.zeros((1, *shape), np.int16), affine)
                if segment.dropped or not piece.array.any():
                    continue
                if not piece.has_grid(holders.shape, holders.affine):
                    if grid is None:
                        return None
                    piece = _on(piece, grid, (file.path, (*scans, self.path)[0]))
                _check_known(file, [segment])
                inside = piece.array.astype(bool, copy=False)
                under = holders.array[inside]
                priority = segment.rank, -under.size if by_size else 0
                loses = np.array([own <= priority for own in priorities])
                holders.array[inside] = np.where(loses[under], len(segments), under)
                segments.append(segment)
                priorities.append(priority)
        assert holders is not None
        labels = [segment.label or 0 for segment in segments]
        merged = Volume(np.array(labels, np.uint8 if max(labels) < 256 else np.int16)[holders.array], holders.affine)
        left = {0, *present_labels(merged.array)}
        if hidden := [segment.name for segment in segments if segment.label not in left]:
            if not by_size:
                return self._merged(scans, grid, by_size=True)
            logger.warning(
                "In %s, other labels cover all of %s. Set label_order to change that.", self.path, brief(hidden)
            )
        return merged


def _on(mask: Volume, grid: Grid, paths: tuple[Path, Path]) -> Volume:
    like = Volume(np.broadcast_to(np.uint8(0), (1, *grid[0])), grid[1])
    ras, own = like.to_ras(), Volume(mask.array.view(np.uint8) if mask.array.dtype == bool else mask.array, mask.affine)
    return like.from_ras(align_label(own.to_ras(), ras.shape, ras.affine, paths=paths).array)


def _check_known(file: MaskFile, segments: Sequence[Segment]) -> None:
    if unknown := [f"'{segment.name}'" for segment in segments if segment.label is None and not segment.dropped]:
        raise UserError(
            f"{file.path} has {brief(unknown)}, for which the model has no label. Read it as one of the model's "
            "with aliases, or name it under drop_labels in a JSON list, or convert the masks with the maisi "
            "bundle's map_masks.yaml."
        )


def _renumbered(file: MaskFile, mask: Volume) -> Volume:
    """A value that the file does not name stays as it is."""
    if all(segment.label == segment.number and not segment.dropped for segment in file.segments):
        return mask
    present = present_labels(mask.array)
    _check_known(file, [segment for segment in file.segments if segment.number in present])
    moves = {segment.number: 0 if segment.dropped else segment.label or 0 for segment in file.segments}
    if clashes := [value for value in present if value and value not in moves and value in moves.values()]:
        raise UserError(
            f"{file.path} has the unnamed label(s) {brief(clashes)}, whose ids its named ones take. Name them."
        )
    table = np.zeros(max(present) + 1, np.int16)
    table[present] = [moves.get(value, value) for value in present]
    return Volume(table.astype(np.uint8 if table.max() < 256 else np.int16)[mask.array], mask.affine)


def organ_name(path: Path, owners: Sequence[Path]) -> str | None:
    """``liver`` for ``liver.nii``, ``liver_mask.nii``, or ``p1_liver.nii`` of the scan or folder ``p1``.

    None if nothing is left, as of ``p1_seg.nii``.
    """
    stem = without_prefix(volume_stem(path), [path.parent.name, *map(volume_stem, owners)])
    organ = organ_of(stem)
    return (stem if organ is None else organ) or None


def without_prefix(stem: str, others: Sequence[str]) -> str:
    """Less the case's id: the leading words that it shares with one of ``others``, if they have a digit or are all."""
    words = re.split(r"(?<=[_ .-])", stem)
    for count in range(len(words), 0, -1):
        prefix = "".join(words[:count]).rstrip("_ .-")
        pattern = re.escape(prefix) + ("([_ .-].*)?" if re.search(r"\d", prefix) else "")
        if any(re.fullmatch(pattern, other, re.S) for other in others) and (
            count < len(words) or re.search(r"\d", prefix)
        ):
            return "".join(words[count:])
    return stem


def find_masks(given: Path | Sequence[Path] | Mapping[str, Path], scans: Sequence[Path] = ()) -> Masks:
    """From a file, a folder, a list of files or a table of them by name. An error continues a sentence on a row."""
    if isinstance(given, Mapping):
        path, files = (
            next(iter(given.values())),
            [_named(describe_mask_file(own, name), name) for name, own in given.items()],
        )
    elif not isinstance(given, Path):
        path, files = given[0], [describe_mask_file(own, organ_name(own, scans)) for own in given]
    elif given.is_dir():
        path, files = given, _in_folder(given, scans)
    else:
        path, files = given, [describe_mask_file(given)]
    if len(files) > 1:
        _check_not_slices(files, scans)
        _check_distinct(files)
    if not scans and any(file.kind == "RTSTRUCT" for file in files):
        near = (path, path.parent) if path.is_dir() else (path.parent, path.parent.parent)
        scans = [folder for folder in near[: 1 + (len(visible(near[0])) < 3)] if is_dicom_folder(folder)][:1]
    is_folder = len(files) > 1 and isinstance(given, Path)
    return Masks(path, tuple(files), tuple(scans), by_size=is_folder or all(file.is_dicom for file in files))


def _named(file: MaskFile, name: str) -> MaskFile:
    return replace(file, segments=(replace(file.segments[0], name=name),)) if len(file.segments) == 1 else file


def _in_folder(folder: Path, scans: Sequence[Path]) -> list[MaskFile]:
    if contours := contours_below(folder):
        paths = contours
    elif is_dicom_folder(folder) and folder not in scans:
        return [MaskFile(folder)]
    else:
        paths = [path for path in list_volumes(folder) if path not in scans and path.is_file()]
    if not paths:
        raise UserError(f"has the folder {folder} as its label, which holds no mask, RTSTRUCT or DICOM-SEG.")
    others = [] if contours else [path.name for path in visible(folder) if path.is_dir() and path not in scans]
    if others := others + [
        path.name for path in list_volumes(folder) if path.is_file() and path not in (*paths, *scans)
    ]:
        logger.warning("In the labels of %s, these are left out: %s.", folder, brief(others))
    return [describe_mask_file(path, organ_name(path, [*scans, folder.parent])) for path in paths]


def _check_not_slices(files: Sequence[MaskFile], scans: Sequence[Path]) -> None:
    """Pictures do not say which slice they belong to, and a guess could turn the label upside down."""
    if scans and all(is_bitmap(file.path) for file in files) and 1 not in scan_grid(scans[0])[0]:
        raise UserError(
            f"has its label as {len(files)} pictures of slices in {files[0].path.parent}, which have no place in "
            "space. Stack them in the scan's order, and save them as NIfTI with the scan's affine."
        )


def _check_distinct(files: Sequence[MaskFile]) -> None:
    owners: dict[str, MaskFile] = {}
    for file in files:
        if file.kind == "plain":
            raise UserError(f"has several label files, and {file.path} names no organ. Give each its name in a table.")
        for segment in file.segments:
            if (other := owners.setdefault(segment.name, file)) is not file:
                raise UserError(f"has '{segment.name}' in both {other.path} and {file.path}. List only one of them.")

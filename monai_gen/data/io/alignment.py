"""Putting a label map or a second scan on a scan's grid, and noticing when the headers cannot be trusted for that."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.orientations import aff2axcodes, inv_ornt_aff, io_orientation
from scipy import ndimage

from monai_gen.data.io.bitmaps import is_bitmap
from monai_gen.data.io.dicom.files import is_dicom_file
from monai_gen.data.io.dicom.series import open_series
from monai_gen.data.io.nifti import Forms, declared_affine, nifti_forms, read_nifti
from monai_gen.data.volume import Volume, present_labels, share_inside
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)

_LEAST_OVERLAP = 0.9
_LEAST_OVERLAP_OF_SCANS = 0.25


def align_label(label: Volume, shape: Sequence[int], affine: np.ndarray, *, paths: tuple[Path, Path]) -> Volume:
    """A RAS label map on its image's RAS grid. ``paths`` are the label's file and the image's."""
    label = _matched_by_qform(label, shape, affine, paths=paths)
    if label.has_grid(shape, affine):
        _check_picture_order(paths)
        return Volume(label.array, affine)
    if (drawn := _drawn_on_the_scan(label, paths)) is not None and drawn.has_grid(shape, affine):
        return Volume(drawn.array, affine)
    grids = (label.shape, label.affine), (shape, affine)
    shares = share_inside(*grids[0], *grids[1]), share_inside(*grids[1], *grids[0])
    _check_headers(label, shape, affine, min(shares) >= _LEAST_OVERLAP, paths)
    if max(shares) < _LEAST_OVERLAP:
        raise UserError(
            f"{paths[0]} and {paths[1]} cover different places (they overlap by {max(shares):.0%}). "
            "Check that they belong together and that both headers are right."
        )
    logger.info("%s is on another grid than %s, and is resampled to it.", *paths)
    aligned = label.resampled(shape, affine)
    _name_losses(label, aligned, paths)
    return aligned


def align_contrast(other: Volume, first: Volume, *, paths: tuple[Path, Path]) -> np.ndarray:
    """A contrast on the first one's RAS grid, with its lowest value where it has none. ``paths`` are their files."""
    other = _matched_by_qform(other.to_ras(), first.shape, first.affine, paths=paths)
    if other.has_grid(first.shape, first.affine):
        return other.array
    if first.shape == other.shape and any(np.array_equal(own.affine, np.eye(4)) for own in (first, other)):
        raise UserError(
            f"{paths[0]} and {paths[1]} have the same size, but one seems to have lost its header: its voxels are "
            "1 mm, from the origin. Save it with the other's affine."
        )
    covered = covered_share(other, first, paths=paths)
    logger.info("%s is on another grid than %s, and is resampled to it. It covers %.0f%% of it.", *paths, 100 * covered)
    # How many of its voxels one step of the first grid spans, along each of its own axes.
    steps = np.linalg.norm(np.linalg.solve(other.affine, first.affine)[:3, :3], axis=1)
    smooth = ndimage.gaussian_filter(other.array, [0, *np.sqrt(np.maximum(steps**2 - 1, 0)) / 2], mode="nearest")
    grid = first.shape, first.affine
    inside = Volume(np.ones((1, *other.shape), np.uint8), other.affine).resampled(*grid).array
    return np.where(inside, Volume(smooth, other.affine).resampled(*grid, linear=True).array, other.array.min())


def covered_share(other: Volume, first: Volume, *, paths: tuple[Path, Path]) -> float:
    """The share of the first scan that the other covers. Scans that hardly overlap are refused."""
    grids = (first.shape, first.affine), (other.shape, other.affine)
    covered = share_inside(*grids[0], *grids[1])
    if (overlap := max(covered, share_inside(*grids[1], *grids[0]))) < _LEAST_OVERLAP_OF_SCANS:
        raise UserError(
            f"{paths[0]} and {paths[1]} cover different places (they overlap by {overlap:.0%}). Register them, so that "
            "their affines agree."
        )
    return covered


def _matched_by_qform(volume: Volume, shape: Sequence[int], affine: np.ndarray, *, paths: tuple[Path, Path]) -> Volume:
    """A RAS volume, moved onto a scan if the qform of either file shows that they match voxel for voxel.

    We read the sform. Tools that are built on ITK may read the qform instead, and copy it to what they write.
    ``shape`` and ``affine`` are the scan's RAS grid, and ``paths`` are the volume's file and the scan's.
    """
    own, other = map(nifti_forms, paths)
    if volume.has_grid(shape, affine):
        _check_mirrors(own, other, paths)
        return volume
    readings = [volume]
    if own and own.disagree and _has_ras_grid(volume, own.shape, own.sform):
        readings.append(_with_other_form(volume, own.sform, own.qform))
    for reading in readings:
        if reading.has_grid(shape, affine):
            return reading
        if other and other.disagree and _has_ras_grid(reading, other.shape, other.qform):
            moved = _with_other_form(reading, other.qform, other.sform)
            if share_inside(shape, affine, moved.shape, moved.affine) >= _LEAST_OVERLAP:
                return moved
    return volume


def _has_ras_grid(volume: Volume, shape: Sequence[int], form: np.ndarray) -> bool:
    if abs(np.linalg.det(form)) < 1e-12:
        return False
    change = io_orientation(form)
    return volume.has_grid(np.take(shape, change[:, 0].argsort()).tolist(), form @ inv_ornt_aff(change, shape))


def _with_other_form(volume: Volume, form: np.ndarray, other: np.ndarray) -> Volume:
    """A RAS volume whose file was read by one form, as it is by the other."""
    return Volume(Volume(volume.array, form).from_ras(volume.array).array, other).to_ras()


def _check_mirrors(own: Forms | None, other: Forms | None, paths: tuple[Path, Path]) -> None:
    """Two files may fit by their sforms and by their qforms, with the voxels in another order each time."""
    if own and other and own.shape == other.shape and np.allclose(own.qform, other.qform, atol=1e-3):
        codes = ["".join(map(str, aff2axcodes(form))) for form in (own.sform, other.sform, own.qform)]
        if codes[0] != codes[1]:
            raise UserError(
                f"{paths[0]} and {paths[1]} are {codes[0]} and {codes[1]} by their sforms, but both are {codes[2]} by "
                "their qforms, so one may be mirrored. Save each with its right form as both sform and qform."
            )


def _check_picture_order(paths: tuple[Path, Path]) -> None:
    """An array saved with an identity affine has a picture's grid, though its rows may be the picture's columns."""
    others = [path for path in paths if not is_bitmap(path)]
    if len(others) == 1 and (own := declared_affine(others[0])) is not None and np.array_equal(own, np.eye(4)):
        raise UserError(
            f"{paths[0]} and {paths[1]} are a picture and a NIfTI file with a blank header, so nothing says which way "
            "up they match. Save both in one format."
        )


def _drawn_on_the_scan(label: Volume, paths: tuple[Path, Path]) -> Volume | None:
    """The label on the scan's grid, if its file shows that it was drawn voxel for voxel on the scan's."""
    if is_bitmap(paths[0]):
        if not (paths[1].is_dir() or is_dicom_file(paths[1])):
            return None
        return Volume(label.array[:, :, ::-1], open_series(paths[1]).affine).to_ras()
    own, other = map(declared_affine, paths)
    if own is None or other is None or not np.allclose(own, other):
        return None
    # A copied affine comes without the unit, or without the qform that mended it.
    stored = [read_nifti(path) for path in paths]
    return _with_other_form(label, stored[0].affine, stored[1].affine)


def _check_headers(
    label: Volume, shape: Sequence[int], affine: np.ndarray, same_extent: bool, paths: tuple[Path, Path]
) -> None:
    """Resampling by a header that was lost would move or shrink every label."""
    both = f"{paths[0]} and {paths[1]}"
    if any(map(is_bitmap, paths)):
        raise UserError(
            f"{both} differ in size or format ({label.shape} and {tuple(shape)}), and a picture has no header to "
            "align them by. Save both as pictures of one size."
        )
    blank = _has_blank_header(label.shape, label.affine), _has_blank_header(shape, affine)
    same_shape = sorted(label.shape) == sorted(shape)
    sizes = [np.sort(voxel_sizes(grid)[np.greater(s, 1)]) for s, grid in ((label.shape, label.affine), (shape, affine))]
    if same_shape and not np.allclose(sizes[0], sizes[1], rtol=0.02):
        spacings = " and ".join(" x ".join(f"{size:.3g}" for size in voxel_sizes(a)) for a in (label.affine, affine))
        cause = f"have one shape, but voxels of {spacings} mm, so one of them has lost its header"
    elif blank[0] != blank[1] and (same_shape or not same_extent):
        cause = f"do not agree, and {paths[blank[1]].name} has a blank header (1 mm voxels at the origin)"
    elif all(blank):
        cause = f"have the shapes {label.shape} and {tuple(shape)}, and blank headers that cannot align them"
    else:
        return
    raise UserError(f"{both} {cause}. Save the label map with the scan's affine.")


def _has_blank_header(shape: Sequence[int], affine: np.ndarray) -> bool:
    """Whether this is an identity affine, in RAS or LPS, brought to RAS."""
    corners = apply_affine(affine, list(itertools.product(*[(0, size - 1) for size in shape])))
    return bool(np.allclose(affine[:3, :3], np.eye(3)) and np.abs(corners).max(axis=1).min() < 1e-6)


def _name_losses(label: Volume, aligned: Volume, paths: tuple[Path, Path]) -> None:
    matrix, outside = np.linalg.solve(aligned.affine, label.affine), 0
    for index, plane in enumerate(label.array[0]):
        moved = apply_affine(matrix, np.insert(np.argwhere(plane), 0, index, axis=1))
        outside += int(((moved < -1) | (moved > aligned.shape)).any(axis=1).sum())
    if outside:
        logger.warning("%s has %d labelled voxels outside %s, which are left out.", paths[0], outside, paths[1])
    if lost := sorted(set(present_labels(label.array)) - {0, *present_labels(aligned.array)}):
        logger.warning("%s has labels that are gone on the grid of %s: %s.", *paths, brief(lost))

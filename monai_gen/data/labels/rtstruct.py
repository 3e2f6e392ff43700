"""DICOM structure sets: contours in a patient's space, drawn onto the slices of their scan."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import affines

from monai_gen.data.io.dicom.files import dicom_damage_named, is_dicom_file, read_dicom
from monai_gen.data.io.dicom.series import open_series
from monai_gen.data.io.formats import read_volume
from monai_gen.data.labels.polygons import filled_polygons
from monai_gen.data.volume import Grid, Volume
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)


# In slices.
_FLATNESS = 0.25


def scan_grid(scan: Path) -> Grid:
    """The shape and affine of a scan, in its own orientation."""
    own = open_series(scan) if scan.is_dir() or is_dicom_file(scan) else read_volume(scan)
    return tuple(own.shape), own.affine


def _closed(roi: Any) -> list[Any]:
    contours = roi.get("ContourSequence") or ()
    return [own for own in contours if own.get("ContourGeometricType", "CLOSED").startswith("CLOSED")]


def structure_names(path: Path) -> dict[int, str]:
    """By ROI number, the structures that enclose something. Others, such as points, are named as left out."""
    item = read_dicom(path)
    with dicom_damage_named(path):
        drawn = {int(roi.ReferencedROINumber) for roi in item.get("ROIContourSequence") or () if _closed(roi)}
        rois = {int(roi.ROINumber): roi for roi in item.get("StructureSetROISequence") or ()}
        names = {number: str(roi.get("ROIName") or f"ROI {number}").strip() for number, roi in rois.items()}
    if empty := [name for number, name in names.items() if number not in drawn]:
        logger.warning("%s has no closed contour for %s, which are left out.", path, brief(empty))
    return {number: names.get(number, f"ROI {number}") for number in sorted(drawn)}


def drawn_structures(path: Path, numbers: Sequence[int], scans: Sequence[Path]) -> Iterator[Volume]:
    """A boolean volume for each ROI, on the first of ``scans`` in whose slices the contours lie."""
    if not scans:
        raise UserError(f"{path} has contours, which need their scan's grid. List that scan beside it, under image.")
    item, outlines = read_dicom(path), defaultdict[int, list[np.ndarray]](list)
    with dicom_damage_named(path):
        for roi in item.ROIContourSequence:
            points = (np.array(own.ContourData, float).reshape(-1, 3) * [-1, -1, 1] for own in _closed(roi))
            # A contour that is stored twice would otherwise be its own hole.
            outlines[int(roi.ReferencedROINumber)] += {own.tobytes(): own for own in points if len(own)}.values()
    scan, (shape, affine), axis = _fitting(path, [own for number in numbers for own in outlines[number]], scans)
    _check_frame_of_reference(path, item, scan)
    for number in numbers:
        array, slices = np.zeros(shape, bool), defaultdict(list)
        for outline in outlines[number]:
            voxels = affines.apply_affine(np.linalg.inv(affine), outline)
            slices[round(voxels[:, axis].mean())].append(np.delete(voxels, axis, axis=1))
        planes = np.moveaxis(array, axis, 0)
        for index in set(slices) & set(range(len(planes))):
            planes[index] = filled_polygons(slices[index], planes.shape[1:])
        if outside := set(slices) - set(range(len(planes))):
            logger.warning(
                "%s has ROI %d on %d slice(s) beyond %s, which are cut off.", path, number, len(outside), scan
            )
        yield Volume(array[None], affine)


def _fitting(path: Path, outlines: Sequence[np.ndarray], scans: Sequence[Path]) -> tuple[Path, Grid, int]:
    """The scan, its grid, and the axis across its slices."""
    overlaps = False
    for scan in scans:
        shape, affine = scan_grid(scan)
        voxels = [affines.apply_affine(np.linalg.inv(affine), outline) for outline in outlines]
        if not any(((own.max(0) > -0.5) & (own.min(0) < np.subtract(shape, 0.5))).all() for own in voxels):
            continue
        overlaps = True
        for axis in (2, 1, 0):
            if all(np.abs(own[:, axis] - round(own[:, axis].mean())).max() < _FLATNESS for own in voxels):
                return scan, (shape, affine), axis
    cause = "do not lie in the slices of" if overlaps else "lie outside"
    raise UserError(f"The contours of {path} {cause} {brief(scans)}. List the scan that they were drawn on.")


def _check_frame_of_reference(path: Path, item: Any, scan: Path) -> None:
    rois = item.get("StructureSetROISequence") or ()
    own = {str(uid) for roi in rois if (uid := roi.get("ReferencedFrameOfReferenceUID"))}
    if own and scan.is_dir() and (frame := open_series(scan).frame_of_reference) and frame not in own:
        logger.warning("%s has another frame of reference than %s. Check that they belong together.", path, scan)

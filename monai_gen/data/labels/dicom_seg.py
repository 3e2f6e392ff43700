"""DICOM segmentations: binary, fractional or label maps, with a frame only where there is something."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.data.io.dicom.files import dicom_damage_named, read_dicom
from monai_gen.data.io.dicom.frames import Frame, frames_of
from monai_gen.data.io.stored import LPS_TO_RAS, check_shape, formats_extra, grid_affine
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError

_SAME_PLACE_MM = 0.01


def segment_names(path: Path) -> dict[int, str]:
    item = read_dicom(path, pixels=False)
    with dicom_damage_named(path):
        segments = {int(segment.SegmentNumber): segment for segment in item.SegmentSequence}
        return {n: str(own.get("SegmentLabel") or f"Segment {n}").strip() for n, own in segments.items() if n}


def decoded_segments(path: Path, numbers: Sequence[int]) -> Iterator[Volume]:
    """A boolean volume for each segment, on one grid that spans the file's frames. Fractions count from one half."""
    item = read_dicom(path)
    shape, affine, depths = _lattice(path, frames_of(path, item))
    kind = item.get("SegmentationType", "BINARY")
    with dicom_damage_named(path):
        owners = [None if kind == "LABELMAP" else _owner(item, index) for index in range(len(depths))]
    for number in numbers:
        array = np.zeros(shape, bool)
        for index in (index for index, owner in enumerate(owners) if owner in (None, number)):
            with dicom_damage_named(path):
                values = _pixels(path, item, index).T
            half = (item.get("MaximumFractionalValue") or 1) / 2 if kind == "FRACTIONAL" else 0.5
            array[..., depths[index]] |= values == number if kind == "LABELMAP" else values >= half
        yield Volume(array[None], affine)


def _owner(item: Any, index: int) -> int:
    groups = [item.PerFrameFunctionalGroupsSequence[index], *(item.get("SharedFunctionalGroupsSequence") or ())]
    group = next(group for group in groups if group.get("SegmentIdentificationSequence"))
    return int(group.SegmentIdentificationSequence[0].ReferencedSegmentNumber)


def _pixels(path: Path, item: Any, index: int) -> np.ndarray:
    """One frame at a time, since all of them unpacked can take gigabytes."""
    if item.BitsAllocated != 1 or item.file_meta.TransferSyntaxUID.is_encapsulated:
        return formats_extra("pydicom.pixels", path).pixel_array(item, index=index)
    # Frames of single bits follow each other without padding, and pydicom 3.0 takes each to start at a whole byte.
    size = item.Rows * item.Columns
    first, skipped = divmod(index * size, 8)
    packed = np.frombuffer(item.PixelData, np.uint8, count=-(-(skipped + size) // 8), offset=first)
    return np.unpackbits(packed, bitorder="little")[skipped : skipped + size].reshape(item.Rows, item.Columns)


def _lattice(path: Path, frames: Sequence[Frame]) -> tuple[tuple[int, ...], np.ndarray, list[int]]:
    """The shape and RAS affine of an even stack that has every frame, and each frame's slice in it."""
    first = frames[0]
    if any(frame.position is None or not np.allclose(frame.axes, first.axes, atol=1e-3) for frame in frames):
        raise UserError(f"{path} has frames without a position, or that are not parallel. Export it with its geometry.")
    positions = np.array([frame.position for frame in frames])
    heights = positions @ first.normal
    low, span = positions[heights.argmin()], np.ptp(heights)
    gaps = np.diff(np.unique(heights))
    gap = min(gaps[gaps > _SAME_PLACE_MM], default=first.thickness)
    # Empty frames may be left out, so the slices can be closer than any two frames are.
    for parts in dict.fromkeys([max(round(gap / first.thickness), 1), *range(1, 9)]):
        count = round(span / gap * parts)
        step = (positions[heights.argmax()] - low) / count if count else first.normal * first.thickness
        depths = np.rint((heights - heights.min()) / (step @ first.normal)).astype(int)
        errors = np.linalg.norm(positions - low - depths[:, None] * step, axis=1)
        if errors.max() < 0.1 * min(np.linalg.norm([*first.axes, step], axis=1)):
            check_shape(path, (*first.size, count + 1))
            affine = LPS_TO_RAS @ grid_affine(np.array([*first.axes, step]), low)
            return (*first.size, count + 1), affine, depths.tolist()
    raise UserError(f"{path} has frames that lie on no evenly spaced stack. Export it on an even grid.")

"""From a folder's slices to one grid, by each slice's position and orientation."""

import filecmp
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.data.io.dicom.files import (
    CONTOUR_MODALITIES,
    Role,
    dicom_damage_named,
    dicom_files,
    first_role,
    folders_below,
    read_dicom,
    role_of,
)
from monai_gen.data.io.dicom.frames import Frame, frame_values, frames_of
from monai_gen.data.io.stored import LPS_TO_RAS, Stored, check_shape, grid_affine
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)

_SAME_PLACE_MM = 0.002
_ROUNDING_MM = 0.11
_VOXEL_TOLERANCE = 0.1
_MOST_STRAYS = 3


@dataclass(frozen=True)
class Series:
    """``slices`` has, for each position, a frame for each echo or time point. ``affine`` is to RAS."""

    slices: list[list[Frame]]
    affine: np.ndarray
    uid: str
    frame_of_reference: str
    instance_uids: frozenset[str]

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.slices[0][0].size, len(self.slices)


def open_series(path: Path) -> Series:
    """The one series in a file, in a folder, or else below the folder, from the headers alone."""
    items = _series_files(path)
    frames = [frame for file, item in items.items() for frame in frames_of(file, item)]
    slices = _by_position(path, _main_stack(path, frames))
    check_shape(path, (*slices[0][0].size, len(slices), len(slices[0])))
    first = items[slices[0][0].path]
    return Series(
        slices,
        LPS_TO_RAS @ _affine(path, [frames[0] for frames in slices]),
        uid=str(first.get("SeriesInstanceUID", "")),
        frame_of_reference=str(first.get("FrameOfReferenceUID", "")),
        instance_uids=frozenset(str(item.get("SOPInstanceUID", "")) for item in items.values()),
    )


def read_series(path: Path) -> Stored:
    """Echoes and time points become channels."""
    series = open_series(path)
    if not series.slices[0][0].is_calibrated:
        logger.warning("%s gives no size for its pixels, which are taken to be 1 mm wide. Set its PixelSpacing.", path)
    places: dict[Path, dict[Frame, tuple[int, int]]] = defaultdict(dict)
    for depth, frames in enumerate(series.slices):
        for volume, frame in enumerate(frames):
            places[frame.path][frame] = depth, volume
    count, array = len(series.slices[0]), np.empty((0,) * 5)
    for file, own in places.items():
        for (depth, volume), values in zip(own.values(), frame_values(file, list(own)), strict=True):
            if not array.size:
                array = np.empty((*series.shape, count, values.shape[2]), np.float32, order="F")
            array[:, :, depth, volume] = values
    if array.shape[4] > 1 and not (array == array[..., :1]).all():
        return Stored(array, series.affine, channels_are="colour channels")
    if count == 1 and (array.shape[4] > 1 or len(series.slices) == 1):  # It may be the grey one of a colour set.
        return Stored(array[..., 0], series.affine, channels_are="colour channels")
    return Stored(array[..., 0], series.affine, channels_are="volumes at repeated positions, such as echoes or times")


def _series_files(path: Path) -> dict[Path, Any]:
    """Each file's header, without what only lies beside a scan."""
    files = [path]
    if path.is_dir():
        folders = [path] if first_role(path) is Role.SCAN else folders_below(path)
        files = [file for folder in folders for file in dicom_files(folder)]
    if not files:
        raise UserError(f"{path} is a folder without DICOM files. Name a volume file or a DICOM series' folder.")
    by_role: dict[Role, dict[Path, Any]] = defaultdict(dict)
    for file in files:
        item = read_dicom(file, pixels=False)
        with dicom_damage_named(file):
            by_role[role_of(item)][file] = item
    role, *others = (role for role in Role if role in by_role)
    if role is Role.OTHER:
        raise _no_images(path, list(by_role[role].values()))
    _check_one_series(path, by_role[role])
    for other in set(others) - {Role.OTHER}:
        logger.warning("%s: a %s is left out of the scan (%s).", path, other.value, _names(list(by_role[other])))
    return _without_copies(path, by_role[role])


def _no_images(path: Path, items: Sequence[Any]) -> UserError:
    kinds = sorted({str(item.get("Modality") or "an index") for item in items})
    if set(kinds) & set(CONTOUR_MODALITIES):
        return UserError(f"{path} holds DICOM contours ({brief(kinds)}) and no scan. List it as a scan's label.")
    return UserError(f"{path} holds DICOM without images ({brief(kinds)}). Name the folder of a series.")


def _check_one_series(path: Path, items: dict[Path, Any]) -> None:
    series = {str(item.get("SeriesInstanceUID")): (file, item) for file, item in items.items()}
    if len(series) > 1:
        names = [
            f"{item.get('Modality')} {item.get('SeriesDescription') or item.get('SeriesNumber')} with "
            f"{file.relative_to(path)}"
            for file, item in series.values()
        ]
        raise UserError(
            f"{path} holds {len(series)} DICOM series ({brief(names, limit=4)}). Give each series a folder of its "
            "own, and name that."
        )


def _without_copies(path: Path, items: dict[Path, Any]) -> dict[Path, Any]:
    firsts: dict[str, Path] = {}
    copies = []
    for file, item in items.items():
        first = firsts.setdefault(f"{item.get('SOPInstanceUID')} {item.get('InstanceNumber')}", file)
        if first != file and filecmp.cmp(first, file, shallow=False):
            copies.append(file)
    if copies:
        logger.warning("%s: exact copies of other files are left out (%s).", path, _names(copies))
    return {file: item for file, item in items.items() if file not in copies}


def _names(files: Sequence[Path]) -> str:
    return brief(dict.fromkeys(file.name for file in files), limit=3)


def _main_stack(path: Path, frames: Sequence[Frame]) -> list[Frame]:
    """The frames with one size, orientation and pixel spacing. Scanners put a reference picture among them."""
    stacks: list[list[Frame]] = []
    for frame in frames:
        if stack := next((stack for stack in stacks if _parallel(stack[0], frame)), None):
            stack.append(frame)
        else:
            stacks.append([frame])
    main, *others = sorted(stacks, key=len, reverse=True)
    strays = [frame.path for stack in others for frame in stack]
    turned = [abs(stack[0].normal @ main[0].normal) < 0.9 for stack in others]
    if not all(turned) or len(strays) > min(_MOST_STRAYS, len(main) / 4):
        raise UserError(
            f"{path} holds {len(stacks)} stacks that differ in orientation, size or pixel spacing (compare "
            f"{_names([stack[0].path for stack in stacks])}). Give each stack a folder of its own."
        )
    if strays:
        logger.warning("%s: slices in another orientation, as scouts are, are left out (%s).", path, _names(strays))
    return main


def _parallel(first: Frame, second: Frame) -> bool:
    """Whether the far corners would lie within a fraction of a pixel of each other."""
    apart = np.linalg.norm(first.axes - second.axes, axis=1) * first.size / np.linalg.norm(first.axes, axis=1)
    return first.size == second.size and bool(apart.max() < 2 * _VOXEL_TOLERANCE)


def _by_position(path: Path, frames: Sequence[Frame]) -> list[list[Frame]]:
    if len(frames) > 1 and any(frame.position is None for frame in frames):
        raise UserError(
            f"{path} has {len(frames)} frames without a position or an orientation (ImagePositionPatient, "
            "ImageOrientationPatient), so they cannot be stacked. Export the scan with its geometry."
        )
    normal = frames[0].normal
    depths = np.array([_position(frame) @ normal for frame in frames])
    order = np.argsort(depths, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(depths[order]) > _SAME_PLACE_MM) + 1)
    slices = [sorted((frames[index] for index in group), key=lambda frame: frame.time) for group in groups]
    counts = [len(group) for group in slices]
    if max(counts) == 1:
        return slices
    contrasts = Counter(frame.contrast for frame in slices[0])
    for group in slices:
        if Counter(frame.contrast for frame in group) != contrasts:
            raise UserError(
                f"{path} has slices repeated at some positions ({min(counts)} to {max(counts)} at each) that do not "
                "form whole volumes: acquisitions overlap, or files are missing. Export one whole acquisition."
            )
        if np.ptp([_position(frame) for frame in group], axis=0).max() > _ROUNDING_MM:
            raise UserError(f"{path} has repeated slices that lie side by side. Export one acquisition.")
    return [sorted(group, key=lambda frame: list(contrasts).index(frame.contrast)) for group in slices]


def _position(frame: Frame) -> np.ndarray:
    return np.zeros(3) if frame.position is None else frame.position


def _affine(path: Path, frames: Sequence[Frame]) -> np.ndarray:
    """To LPS. A tilted gantry gives a sheared affine, so that no voxel is interpolated."""
    first, positions = frames[0], np.array([_position(frame) for frame in frames])
    if len(frames) == 1:
        return grid_affine(np.array([*first.axes, first.thickness * first.normal]), positions[0])
    step = (positions[-1] - positions[0]) / (len(frames) - 1)
    pixel = np.linalg.norm(first.axes, axis=1).min()
    off_line = positions - positions[0] - np.arange(len(frames))[:, None] * step
    along = off_line @ first.normal
    if np.abs(along).max() > _tolerance(step @ first.normal):
        raise _uneven(path, frames, np.diff(positions @ first.normal))
    if np.linalg.norm(off_line - along[:, None] * first.normal, axis=1).max() > 2 * _tolerance(pixel):
        raise UserError(f"{path} has slices that are shifted sideways against each other. Export one straight stack.")
    upright = np.linalg.norm(step) * first.normal
    if np.linalg.norm(step - upright) * (len(frames) - 1) < _VOXEL_TOLERANCE * pixel:
        step = upright
    return grid_affine(np.array([*first.axes, step]), positions[0])


def _tolerance(voxel: float) -> float:
    """Some exporters round positions to a tenth of a millimetre."""
    return max(_VOXEL_TOLERANCE * voxel, min(_ROUNDING_MM, voxel / 4))


def _uneven(path: Path, frames: Sequence[Frame], gaps: np.ndarray) -> UserError:
    multiples = gaps / gaps.min()
    start = f"{path} has unevenly spaced slices, from {gaps.min():.2f} to {gaps.max():.2f} mm apart"
    if np.abs(multiples - multiples.round()).max() < 0.1 and 0 < (multiples > 1.5).mean() <= 0.25:
        after = _names([frame.path for frame, multiple in zip(frames, multiples, strict=False) if multiple > 1.5])
        return UserError(f"{start}: some are missing, after {after}. Export the whole series.")
    return UserError(
        f"{start}: the spacing changes, or some are missing. Export the whole series, or resample it to one "
        "spacing, as dcm2niix does."
    )

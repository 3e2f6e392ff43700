"""The slices in one DICOM file, each with its own place: single, enhanced, or tiled into a mosaic."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.data.io.dicom.files import dicom_damage_named, read_dicom
from monai_gen.data.io.stored import check_shape, formats_extra
from monai_gen.errors import UserError

# A radiograph has no orientation in space. This shows it as a viewer does.
_AS_A_PICTURE = (-1, 0, 0, 0, 1, 0)
_UIH_GROUP, _UIH_CREATOR, _UIH_SLICES = 0x0065, "Image Private Header", 0x51
_CENTIMETRES, _SPATIAL_REGION = 3, 1


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice. Places are in LPS millimetres.

    Attributes:
        index: which frame of the file.
        size: columns and rows.
        position: the first pixel's centre, if the file gives it.
        axes: (2, 3), the step to the next column and to the next row.
        thickness: the distance to a next slice, for a slice that has none.
        rescale: the slope and the intercept.
        contrast: tells echoes, phase images and diffusion directions at one position apart.
        time: orders the slices of one contrast at one position.
        is_calibrated: whether the file gives the size of its pixels.
        corner: the column and row at which a mosaic's tile starts.
    """

    path: Path
    index: int
    size: tuple[int, int]
    position: np.ndarray | None
    axes: np.ndarray
    thickness: float
    rescale: tuple[float, float]
    contrast: tuple[str, ...]
    time: tuple[float, ...]
    is_calibrated: bool = True
    corner: tuple[int, int] = (0, 0)

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.axes)
        return normal / np.linalg.norm(normal)


class _Tags:
    """A frame's tags: from its own functional groups, else the shared ones, else the file's top level."""

    def __init__(self, item: Any, index: int) -> None:
        own, shared = item.get("PerFrameFunctionalGroupsSequence"), item.get("SharedFunctionalGroupsSequence")
        self.groups = [*([own[index]] if own else ()), *(shared or ())]
        self.top = [item, *(item.get("DetectorInformationSequence") or ())]

    def get(self, group: str, keyword: str, default: Any = None) -> Any:
        holders = [inner for outer in self.groups for inner in outer.get(f"{group}Sequence") or ()]
        values = (holder.get(keyword) for holder in (*holders, *self.top))
        return next((value for value in values if value not in (None, "")), default)


def frames_of(path: Path, item: Any) -> list[Frame]:
    """From the header alone."""
    with dicom_damage_named(path):
        count = int(item.get("NumberOfFrames") or 1)
        check_shape(path, (item.Columns, item.Rows, 1))
        check_shape(path, (2, 2, math.isqrt(count), math.isqrt(count)))
        frames = [_frame(path, item, index) for index in range(count)]
        kinds = item.get("ImageType") or ()
        if "MOSAIC" in kinds:
            return _siemens_tiles(frames[0], item)
        return _uih_tiles(frames[0], item) if "VFRAME" in kinds else frames


def _frame(path: Path, item: Any, index: int) -> Frame:
    tags = _Tags(item, index)
    position = tags.get("PlanePosition", "ImagePositionPatient")
    orientation = tags.get("PlaneOrientation", "ImageOrientationPatient")
    spacing = _pixel_spacing(tags, item)
    if position and orientation and not spacing:
        raise UserError(f"{path} has no PixelSpacing. Export it again with its geometry.")
    directions = np.array(orientation or _AS_A_PICTURE, float).reshape(2, 3)
    lengths = np.array(spacing or _pixel_shape(item), float)[::-1, None]
    if not np.linalg.norm(np.cross(*directions)) > 0.5 or not (lengths > 0).all():
        raise UserError(f"{path} has an impossible ImageOrientationPatient or PixelSpacing. Correct its header.")
    between = float(tags.get("PixelMeasures", "SpacingBetweenSlices", 0))
    slope = tags.get("PixelValueTransformation", "RescaleSlope") or item.get("DoseGridScaling") or 1
    frame = Frame(
        path,
        index,
        size=(item.Columns, item.Rows),
        position=np.array(position, float).reshape(3) if position and orientation else None,
        axes=directions / np.linalg.norm(directions, axis=1, keepdims=True) * lengths,
        thickness=abs(between) or abs(float(tags.get("PixelMeasures", "SliceThickness", 0))) or 1.0,
        rescale=(float(slope), float(tags.get("PixelValueTransformation", "RescaleIntercept", 0))),
        contrast=_contrast(tags),
        time=_time(tags, index),
        is_calibrated=bool(spacing),
    )
    if index and frame.position is not None and not item.get("PerFrameFunctionalGroupsSequence"):
        return replace(frame, position=frame.position + _offset(item, index, between) * frame.normal)
    return frame


def _pixel_spacing(tags: _Tags, item: Any) -> Sequence[float] | None:
    """Millimetres between rows and between columns, from the tag that this kind of image has them in."""
    stated = (
        tags.get("PixelMeasures", "PixelSpacing")
        or tags.get("FramePixelDataProperties", "ImagerPixelSpacing")
        or item.get("ImagePlanePixelSpacing")
        or item.get("NominalScannedPixelSpacing")
    )
    regions = [region for region in item.get("SequenceOfUltrasoundRegions") or () if _shows_anatomy(region)]
    if stated or not regions:
        return stated
    largest = max(regions, key=_area)
    return 10 * abs(largest.PhysicalDeltaY), 10 * abs(largest.PhysicalDeltaX)


def _shows_anatomy(region: Any) -> bool:
    """An ultrasound's other regions are traces and Doppler spectra, which have time along an axis."""
    return region.get("RegionSpatialFormat", _SPATIAL_REGION) == _SPATIAL_REGION and all(
        region.get(f"PhysicalUnits{axis}Direction") == _CENTIMETRES and region.get(f"PhysicalDelta{axis}")
        for axis in "XY"
    )


def _area(region: Any) -> int:
    sides = (region.get(f"RegionLocationMax{axis}1", 0) - region.get(f"RegionLocationMin{axis}0", 0) for axis in "XY")
    return math.prod(sides)


def _pixel_shape(item: Any) -> tuple[float, float]:
    """The height and the width of a pixel that is taken to be 1 mm wide."""
    height, width = item.get("PixelAspectRatio") or (1, 1)
    return height / width if height and width else 1, 1


def _offset(item: Any, index: int, between: float) -> float:
    """Multi-frame files from before the enhanced ones place only their first frame. A cine's frames stay there."""
    if offsets := item.get("GridFrameOffsetVector"):
        return float(offsets[index] - offsets[0])
    if slices := item.get("SliceVector"):
        return (slices[index] - slices[0]) * between
    return 0.0 if "FrameTime" in item or "FrameTimeVector" in item else index * between


def _contrast(tags: _Tags) -> tuple[str, ...]:
    keywords = [
        ("MREcho", "EffectiveEchoTime"),
        ("MREcho", "EchoNumbers"),
        ("MRImageFrameType", "FrameType"),
        ("MRImageFrameType", "ImageType"),
        ("MRDiffusion", "DiffusionBValue"),
        ("MRDiffusion", "DiffusionGradientOrientation"),
    ]
    return tuple(str(tags.get(*pair)) for pair in keywords)


def _time(tags: _Tags, index: int) -> tuple[float, ...]:
    keywords = ("TemporalPositionIndex", "TemporalPositionIdentifier", "TriggerTime", "InstanceNumber")
    return *(float(tags.get("FrameContent", keyword, 0)) for keyword in keywords), index


def _siemens_tiles(frame: Frame, item: Any) -> list[Frame]:
    """A mosaic's position is that of one large slice with the same centre as the first tile."""
    with warnings.catch_warnings(action="ignore"):  # The package warns of its other readers when it is imported.
        from nibabel.nicom import csareader

    try:
        header = csareader.get_csa_header(item)
    except csareader.CSAError:
        header = None
    count, normal = (csareader.get_n_mosaic(header), csareader.get_slice_normal(header)) if header else (None, None)
    if not count or normal is None or frame.position is None:
        raise _undescribed_mosaic(frame)
    across = math.ceil(math.sqrt(count))
    size = frame.size[0] // across, frame.size[1] // across
    first = frame.position + np.subtract(frame.size, size) / 2 @ frame.axes
    step = np.sign(normal @ frame.normal) * frame.thickness * frame.normal
    return _tiles(frame, size, [first + number * step for number in range(count)])


def _uih_tiles(frame: Frame, item: Any) -> list[Frame]:
    try:
        slices = item.get_private_item(_UIH_GROUP, _UIH_SLICES, _UIH_CREATOR).value
        positions = [np.array(tile.ImagePositionPatient, float) for tile in slices]
    except (KeyError, AttributeError) as error:
        raise _undescribed_mosaic(frame) from error
    across = math.ceil(math.sqrt(len(positions)))
    return _tiles(frame, (frame.size[0] // across, frame.size[1] // math.ceil(len(positions) / across)), positions)


def _undescribed_mosaic(frame: Frame) -> UserError:
    return UserError(
        f"{frame.path} is a mosaic of slices whose private tags, which place them, are gone. Export it with those "
        "tags, or with a file for each slice."
    )


def _tiles(frame: Frame, size: tuple[int, int], positions: Sequence[np.ndarray]) -> list[Frame]:
    across = frame.size[0] // size[0]
    return [
        replace(frame, size=size, position=position, corner=(number % across * size[0], number // across * size[1]))
        for number, position in enumerate(positions)
    ]


def _has_physical_units(item: Any) -> bool:
    """Values such as HU stay as they are, however a viewer is asked to show them."""
    return item.get("Modality") in ("CT", "PT", "RTDOSE") or item.get("RescaleType") == "HU"


def frame_values(path: Path, frames: Sequence[Frame]) -> Iterator[np.ndarray]:
    """(columns, rows, samples) for each of one file's frames, in the units of its modality."""
    pixels, item = formats_extra("pydicom.pixels", path), read_dicom(path)
    with dicom_damage_named(path):
        syntax = item.file_meta.TransferSyntaxUID
        try:
            decodable = pixels.get_decoder(syntax).is_available
        except NotImplementedError:
            decodable = False
        if not decodable:
            raise UserError(
                f"{path} is compressed as '{syntax.name}', for which pydicom has no decoder here. Install the "
                "'formats' extra, or export it uncompressed."
            )
        stored = item.pixel_array
        if item.get("PhotometricInterpretation") == "PALETTE COLOR":
            stored = pixels.apply_color_lut(stored, item)
        if tables := item.get("ModalityLUTSequence"):
            stored = pixels.apply_modality_lut(stored, item)
        if item.get("PhotometricInterpretation") == "MONOCHROME1" and not _has_physical_units(item):
            bits = tables[0].LUTDescriptor[2] if tables else item.BitsStored
            stored = (-1 if item.PixelRepresentation and not tables else 2**bits - 1) - stored
        stored = stored.reshape(int(item.get("NumberOfFrames") or 1), item.Rows, item.Columns, -1).swapaxes(1, 2)
    for frame in frames:
        (left, top), (slope, intercept) = frame.corner, frame.rescale
        yield stored[frame.index, left : left + frame.size[0], top : top + frame.size[1]] * slope + intercept

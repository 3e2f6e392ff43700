"""Reading and writing volume files. Every refusal names the file and the cause."""

import logging
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from monai.data import ITKReader
from monai.utils import optional_import
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from monai_gen import __version__
from monai_gen.data.io.bitmaps import BITMAP_SUFFIXES, is_bitmap, read_bitmap
from monai_gen.data.volume import Volume, share_inside
from monai_gen.errors import UserError, brief
from monai_gen.files import atomic_path

logger = logging.getLogger(__name__)

MAX_AXIS_SIZE = 16384
MAX_VOXELS = 2048**3
MAX_LABEL = 2**15 - 1

_ITK_SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
VOLUME_SUFFIXES = (".nii.gz", ".nii", ".mgz", ".mgh", ".hdr", *_ITK_SUFFIXES)
_READ_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zlib.error, ImageFileError, HeaderDataError)
_DEFLATE_RATIO = 1040


def volume_stem(path: Path) -> str:
    """The file's name without its volume suffix."""
    known = (*VOLUME_SUFFIXES, *BITMAP_SUFFIXES, ".img", ".dcm")
    suffix = next((suffix for suffix in known if path.name.lower().endswith(suffix)), "")
    return path.name.removesuffix(path.name[len(path.name) - len(suffix) :])


def is_dicom_folder(path: Path) -> bool:
    if not path.is_dir():
        return False
    for file in sorted(path.iterdir())[:8]:
        if file.is_file() and not file.name.startswith("."):
            with file.open("rb") as stream:
                if stream.read(132)[128:] == b"DICM":
                    return True
    return False


def list_volumes(folder: Path) -> list[Path]:
    """The volume files and DICOM folders directly in ``folder``, without hidden ones.

    Pictures count only where there is no volume, here or deeper: beside volumes they are screenshots and the like.
    """
    visible = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    volumes = [path for path in visible if path.name.lower().endswith(VOLUME_SUFFIXES) or is_dicom_folder(path)]
    if volumes or any(path.name.lower().endswith(VOLUME_SUFFIXES) for path in folder.rglob("[!.]*")):
        return volumes
    return [path for path in visible if is_bitmap(path)]


def read_volume(path: Path, *, label: bool = False) -> Volume:
    """Every channel of a file or DICOM folder, in its own orientation, with the header's scaling applied.

    A picture or a single slice has Z = 1.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    try:
        if path.is_dir() or path.name.lower().endswith((*_ITK_SUFFIXES, ".dcm")):
            array, affine = _read_with_itk(path)
        else:
            array, affine = read_bitmap(path, label=label) if is_bitmap(path) else _read_with_nibabel(path)
    except UserError:
        raise
    except _READ_ERRORS as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path} is truncated, damaged or not a volume ({cause}). Export it again.") from error
    if array.dtype.kind not in "biuf":
        raise UserError(f"{path} holds colour or complex values. Save one real value for each voxel.")
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) < 1e-12:
        raise UserError(f"{path} has no usable affine or voxel spacing. Correct its header.")
    array = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(*(*array.shape, 1)[:3], -1)
    return Volume(np.moveaxis(array, -1, 0), np.asarray(affine, dtype=np.float64))


def _check_shape(path: Path, shape: Sequence[int]) -> None:
    shape = tuple(int(size) for size in shape)
    if sum(size > 1 for size in shape[:3]) < 2 or 0 in shape:
        raise UserError(f"{path} has shape {shape}, which is neither a 3D volume nor a slice.")
    if max(shape) > MAX_AXIS_SIZE or math.prod(shape) > MAX_VOXELS:
        raise UserError(
            f"{path} declares shape {shape}. The limits are {MAX_AXIS_SIZE} voxels an axis and 2048^3 in all. "
            "Crop it, or repair its header."
        )


def _read_with_nibabel(path: Path) -> tuple[np.ndarray, np.ndarray]:
    image: Any = nib.load(path, mmap=False)
    _check_shape(path, image.shape)
    stored = Path(image.file_map["image"].filename)
    capacity = stored.stat().st_size * (_DEFLATE_RATIO if stored.suffix.lower() in (".gz", ".mgz") else 1)
    if math.prod(map(int, image.shape)) * image.get_data_dtype().itemsize > capacity:
        raise EOFError("the file is smaller than its header declares")
    return np.asarray(image.dataobj), image.affine


def _read_with_itk(path: Path) -> tuple[np.ndarray, np.ndarray]:
    itk, installed = optional_import("itk")
    if not installed:
        raise UserError(f"{path} is NRRD, MHA or DICOM, which need the 'formats' extra: pip install itk-io")
    _check_shape(path, _dicom_shape(itk, path) if path.is_dir() else _itk_shape(itk, path))
    reader = ITKReader()
    array, meta = reader.get_data(reader.read(path))
    if array.ndim == 4 and len(meta["spatial_shape"]) == 3 and tuple(array.shape[:3]) != tuple(meta["spatial_shape"]):
        array = np.moveaxis(array, 0, -1)
    return np.array(array), meta["affine"]


def _itk_header(itk: Any, path: Path | str) -> Any:
    header = itk.ImageIOFactory.CreateImageIO(str(path), itk.CommonEnums.IOFileMode_ReadMode)
    if header is None:
        raise ValueError("its header is not recognised")
    header.SetFileName(str(path))
    header.ReadImageInformation()
    return header


def _itk_shape(itk: Any, path: Path | str) -> list[int]:
    header = _itk_header(itk, path)
    return [*map(header.GetDimensions, range(header.GetNumberOfDimensions())), header.GetNumberOfComponents()]


def _dicom_shape(itk: Any, folder: Path) -> list[int]:
    """The series' shape from its headers. ITK would take the first of several series, and stretch over a gap."""
    if not is_dicom_folder(folder):
        raise UserError(f"{folder} is a folder without DICOM files. Name a volume file or a DICOM series' folder.")
    names = itk.GDCMSeriesFileNames.New()
    names.SetUseSeriesDetails(True)
    names.SetDirectory(str(folder))
    series = names.GetSeriesUIDs()
    if len(series) != 1:
        raise UserError(f"{folder} holds {len(series)} DICOM series. Give each series a folder of its own.")
    files = names.GetFileNames(series[0])
    shape = _itk_shape(itk, files[0])
    if len(files) > 2:
        origins = [list(map(_itk_header(itk, file).GetOrigin, range(3))) for file in files]
        gaps = np.linalg.norm(np.diff(origins, axis=0), axis=1)
        if gaps.max() > 1.1 * gaps.min():
            raise UserError(
                f"{folder} has slices from {gaps.min():.2f} to {gaps.max():.2f} mm apart, so some are missing or "
                "repeated. Export the whole series."
            )
    return [*shape[:2], shape[2] * len(files), *shape[3:]]


def read_image(path: Path, channels: Sequence[int] | None = None) -> Volume:
    """A scan in float32. A file with several channels needs ``channels``."""
    volume = read_volume(path)
    count = len(volume.array)
    if channels is None and count > 1:
        raise UserError(f"{path} has {count} channels. Choose among 0-{count - 1}, for example with --channels 0.")
    if channels is not None and max(channels) >= count:
        raise UserError(f"{path} has {count} channel(s), but the channels setting asks for {list(channels)}.")
    array = (volume.array if channels is None else volume.array[list(channels)]).astype(np.float32, copy=False)
    if bad := int(array.size - np.isfinite(array).sum()):
        raise UserError(f"{path} has {bad} NaN or infinite voxels. Replace them, for example with the background.")
    if any(channel.min() == channel.max() for channel in array):
        raise UserError(f"{path} is empty or constant. Remove it from the data.")
    return Volume(array, volume.affine)


def read_label(path: Path) -> Volume:
    """A label map in uint8, or in int16 where its values need that."""
    volume = read_volume(path, label=True)
    array = volume.array
    if len(array) > 1:
        raise UserError(f"{path} has {len(array)} channels. A label map needs one, with a whole number for each label.")
    if array.dtype.kind == "f":
        rounded = np.rint(array)
        fractional = ~(np.abs(array - rounded) <= 0.01)
        if fractional.any():
            values = brief((f"{value:.4g}" for value in np.unique(array[fractional])), limit=3)
            raise UserError(f"{path} has labels that are not whole ({values}). Resample labels by nearest neighbour.")
        array = rounded
    for value in (array.min(), array.max()):
        if not 0 <= value <= MAX_LABEL:
            raise UserError(f"{path} has the label {int(value)}. Renumber the labels within 0-{MAX_LABEL}.")
    return Volume(array.astype(np.uint8 if array.max() < 256 else np.int16), volume.affine)


def align_label(label: Volume, shape: Sequence[int], affine: np.ndarray, *, paths: tuple[Path, Path]) -> Volume:
    """A RAS label map on its image's RAS grid. ``paths`` names the label and the image in messages."""
    if label.has_grid(shape, affine):
        return Volume(label.array, affine)
    grids = (label.shape, label.affine), (shape, affine)
    overlap = max(share_inside(*grids[0], *grids[1]), share_inside(*grids[1], *grids[0]))
    if overlap < 0.9:
        raise UserError(
            f"{paths[0]} and {paths[1]} cover different places (they overlap by {overlap:.0%}). "
            "Check that they belong together and that both headers are right."
        )
    logger.info("%s is on another grid than %s, and is resampled to it.", *paths)
    return label.resampled(shape, affine)


def write_volume(path: Path, volume: Volume, *, synthetic: bool = False, from_scan: bool = False) -> None:
    """Write a NIfTI file whole or not at all. The header says if it is ``synthetic``, and if so ``from_scan``."""
    array = volume.array[0] if len(volume.array) == 1 else np.moveaxis(volume.array, 0, -1)
    image = nib.Nifti1Image(array, volume.affine)
    image.set_qform(volume.affine, code="aligned")
    image.header.set_xyzt_units("mm")
    if synthetic:
        image.header["descrip"] = (
            f"synthetic, {'made from' if from_scan else 'not'} a patient scan; monai_gen {__version__}"
        )
    with atomic_path(path) as partial:
        nib.save(image, partial)

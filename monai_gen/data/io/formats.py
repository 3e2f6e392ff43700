"""Reading and writing volume files. Every refusal names the file and the cause."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.filename_parser import splitext_addext

from monai_gen.data.io.bitmaps import is_bitmap, read_bitmap
from monai_gen.data.io.dicom.files import is_dicom_file
from monai_gen.data.io.dicom.series import read_series
from monai_gen.data.io.from_patient import header_text
from monai_gen.data.io.itk_files import METAIMAGE_SUFFIXES, read_with_itk
from monai_gen.data.io.listing import (
    FORMAT_ADVICE,
    is_volume_file,
)
from monai_gen.data.io.nifti import read_nifti
from monai_gen.data.io.nrrd_files import NRRD_SUFFIXES, merged_layers, read_nrrd
from monai_gen.data.io.plain_nifti import read_plain_nifti
from monai_gen.data.io.stored import Stored
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, brief
from monai_gen.utils.files import atomic_path

MAX_LABEL = 2**15 - 1
_NIBABEL_EXTENSIONS = {extension for kind in nib.all_image_classes for extension in kind.valid_exts}


def _stored(path: Path, label: bool) -> Stored:
    if path.name.lower().endswith((".nii", ".nii.gz")) and (plain := read_plain_nifti(path)):
        return plain
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_dir() or (not is_volume_file(path) and is_dicom_file(path)):
        return read_series(path)
    if is_bitmap(path):
        return read_bitmap(path, label=label)
    if path.suffix.lower() in NRRD_SUFFIXES:
        return read_nrrd(path)
    if path.suffix.lower() in METAIMAGE_SUFFIXES:
        return read_with_itk(path)
    if splitext_addext(path.name)[1].lower() in _NIBABEL_EXTENSIONS:
        return read_nifti(path)
    raise UserError(f"{path} is in a format that is not read. {FORMAT_ADVICE}")


def _read(path: Path, label: bool = False) -> Stored:
    """With the array as (channels, X, Y, Z)."""
    stored = _stored(path, label)
    array, affine = stored.array, np.asarray(stored.affine, dtype=np.float64)
    if array.dtype.kind not in "biuf":
        raise UserError(f"{path} holds colour or complex values. Save one real value for each voxel.")
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) < 1e-12:
        raise UserError(f"{path} has no usable affine or voxel spacing. Correct its header.")
    array = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(*(*array.shape, 1)[:3], -1)
    return Stored(array.transpose(3, 0, 1, 2), affine, stored.scaling, stored.channels_are)


def read_volume(path: Path) -> Volume:
    """Every channel of a file or DICOM folder, in its own orientation, with the header's scaling applied.

    A picture or a single slice has Z = 1.
    """
    stored = _read(path)
    return Volume(stored.array, stored.affine)


def read_image(path: Path | str, channels: Sequence[int] | None = None) -> Volume:
    """Read a scan as float32, in its own orientation and units. A file that cannot be a scan is refused.

    Args:
        path: a NIfTI, NRRD, MHA, DICOM or picture file, or the folder of a DICOM series.
        channels: the indices of the channels to read. A file with several channels needs them.

    Example::

        scan = read_image("p1/ct.nii.gz").to_ras()
        scan.shape, scan.spacing
    """
    stored = _read(Path(path))
    if stored.channels_are == "colour channels" and len(stored.array) == 1 and max(channels or [0]) in (1, 2):
        stored = replace(stored, array=stored.array.repeat(3, axis=0))  # A grey picture in a colour set.
    count = len(stored.array)
    if channels is None and count > 1:
        raise UserError(
            f"{path} has {count} {stored.channels_are}. Choose among 0-{count - 1}, for example with --channels 0."
        )
    if channels is not None and max(channels) >= count:
        raise UserError(f"{path} has {count} channel(s), but the channels setting asks for {list(channels)}.")
    array = (stored.array if channels is None else stored.array[list(channels)]).astype(np.float32, copy=False)
    if bad := int(array.size - np.isfinite(array).sum()):
        raise UserError(f"{path} has {bad} NaN or infinite voxels. Replace them, for example with the background.")
    if any(channel.min() == channel.max() for channel in array):
        raise UserError(f"{path} is empty or constant. Remove it from the data.")
    return Volume(array, stored.affine)


def read_label(path: Path | str) -> Volume:
    """Read a label map in its own orientation, as uint8, or as int16 where its values need that.

    Args:
        path: a file of whole numbers, in a format that ``read_image`` reads. A Slicer file's layers are merged.

    Example::

        label = read_label("p1/mask.nii.gz")
        np.unique(label.array)
    """
    path = path if isinstance(path, Path) else Path(path)
    stored = _read(path, label=True)
    array = stored.array
    if len(array) > 1:
        merged = merged_layers(path, array) if path.suffix.lower() in NRRD_SUFFIXES else None
        if merged is None:
            raise UserError(
                f"{path} has {len(array)} {stored.channels_are}. A label map needs one, with a whole number for each "
                "label."
            )
        array = merged
    return Volume(whole_labels(path, array, stored.scaling), stored.affine)


def whole_labels(path: Path, array: np.ndarray, scaling: tuple[float, float] | None = None) -> np.ndarray:
    """A file's values as labels. Those stored with the ``scaling`` (slope, intercept) are off by half a slope."""
    scaled = (
        " Its header scales it by a slope of {:.4g} and an intercept of {:.4g}.".format(*scaling) if scaling else ""
    )
    if array.dtype.kind == "f":
        rounded = np.rint(array)
        slope = abs(scaling[0]) if scaling and abs(scaling[0]) < 1 else 0
        fractional = ~(np.abs(array - rounded) <= max(0.01, 0.51 * slope))
        if fractional.any():
            values = brief((f"{value:.4g}" for value in np.unique(array[fractional])), limit=3)
            raise UserError(
                f"{path} has labels that are not whole ({values}).{scaled} Resample labels by nearest neighbour, and "
                "save them as integers."
            )
        array = rounded
    if array.dtype == np.uint8:
        return array.copy("K")
    for value in (array.min(), highest := array.max()):
        if not 0 <= value <= MAX_LABEL:
            raise UserError(f"{path} has the label {int(value)}.{scaled} Renumber the labels within 0-{MAX_LABEL}.")
    return array.astype(np.uint8 if highest < 256 else np.int16)


def write_volume(path: Path, volume: Volume, *, from_patient: str | None = None) -> None:
    """Write a NIfTI file whole or not at all. For a synthetic one, the header says what it took ``from_patient``."""
    array = volume.array[0] if len(volume.array) == 1 else np.moveaxis(volume.array, 0, -1)
    image = nib.Nifti1Image(array, volume.affine)
    image.set_qform(volume.affine, code="aligned")
    image.header.set_xyzt_units("mm")
    if from_patient:
        image.header["descrip"] = header_text(from_patient)
    with atomic_path(path) as partial:
        nib.save(image, partial)

"""NIfTI, Analyze and MGH files, read by NiBabel."""

import gzip
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage

from monai_gen.data.io.stored import Stored, check_shape, damage_named
from monai_gen.errors import UserError

logger = logging.getLogger(__name__)

NIBABEL_SUFFIXES = (".nii.gz", ".nii", ".mgz", ".mgh", ".hdr")
_DEFLATE_RATIO = 1040
_METRES, _MICRONS = 1, 3
_LARGEST_VOXEL_MM = 50


class _Image(NamedTuple):
    """An open file's header, and its voxels, which are read from ``file`` when they are asked for."""

    header: Any
    affine: np.ndarray
    voxels: Any
    file: Path


def read_nifti(path: Path) -> Stored:
    with _opened(path) as image:
        voxels, file = image.voxels, image.file
        check_shape(path, voxels.shape)
        ratio = {".gz": _DEFLATE_RATIO, ".mgz": _DEFLATE_RATIO, ".bz2": math.inf}.get(file.suffix.lower(), 1)
        if math.prod(map(int, voxels.shape)) * voxels.dtype.itemsize > file.stat().st_size * ratio:
            raise EOFError("the file is smaller than its header declares")
        affine = image.affine
        if isinstance(image.header, nib.Nifti1Header):
            affine = _in_millimetres(path, image.header, _chosen_form(path, image))
        scaling = float(getattr(voxels, "slope", 1)), float(getattr(voxels, "inter", 0))
        scaled = scaling != (1, 0) and voxels.dtype.kind in "iu"
        return Stored(np.asarray(voxels), affine, scaling if scaled else None)


def declared_affine(path: Path) -> np.ndarray | None:
    """The affine as tools copy it from a scan to its mask: without units or repairs. None for other formats."""
    if not (path.is_file() and path.name.lower().endswith(NIBABEL_SUFFIXES)):
        return None
    with _opened(path) as image:
        return image.affine


class Forms(NamedTuple):
    """A NIfTI file's grid, in millimetres, by each of its two affines. One that is not set stands for the other."""

    shape: tuple[int, ...]
    sform: np.ndarray
    qform: np.ndarray

    @property
    def disagree(self) -> bool:
        return not np.allclose(self.sform, self.qform, atol=1e-3)


def nifti_forms(path: Path) -> Forms | None:
    """None for other formats."""
    if not (path.is_file() and path.name.lower().endswith(NIBABEL_SUFFIXES)):
        return None
    with _opened(path) as image:
        if not isinstance(header := image.header, nib.Nifti1Header):
            return None
        qform = header.get_qform() if header["qform_code"] else image.affine
        forms = (_in_millimetres(path, header, form) for form in (image.affine, qform))
        return Forms((*image.voxels.shape, 1)[:3], *forms)


@contextmanager
def _opened(path: Path) -> Iterator[_Image]:
    with damage_named(path, ImageFileError, HeaderDataError):
        if path.name.lower().endswith((".nii", ".nii.gz")):
            # nib.load would open the file three times, and looks for `a.nii.gz` when it is given `a.Nii.gz`.
            with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
                start = stream.read(nib.Nifti2Header.sizeof_hdr)
                stream.seek(0)
                for kind in (nib.Nifti1Header, nib.Nifti2Header):
                    if kind.may_contain_header(start):
                        header = kind.from_fileobj(stream)
                        yield _Image(header, header.get_best_affine(), ArrayProxy(stream, header, mmap=False), path)
                        return
        image = nib.load(path, mmap=False)
        if not isinstance(image, SpatialImage):
            raise UserError(f"{path} is a surface or a table, and not a volume.")
        yield _Image(image.header, image.affine, image.dataobj, Path(str(image.file_map["image"].filename)))


def _chosen_form(path: Path, image: _Image) -> np.ndarray:
    """The sform, as NiBabel takes it, unless it has lost what the rest of the header still says."""
    header, shape = image.header, image.voxels.shape
    if not header["sform_code"]:
        if not header["qform_code"] and len(shape) > 2 and shape[2] > 1:
            logger.warning("%s has neither an sform nor a qform, so left and right are a guess.", path)
        return image.affine
    sform, qform = image.affine, header.get_qform() if header["qform_code"] else image.affine
    differ = qform is not sform and not np.allclose(sform, qform, atol=1e-3)
    axes = [axis for axis, size in enumerate(shape[:3]) if size > 1]
    sizes, stated = voxel_sizes(sform), header["pixdim"][1:4].astype(float)
    agree = all(abs(sizes[axis] - stated[axis]) <= 0.01 * stated[axis] for axis in axes)
    unscaled = not agree and np.allclose(sizes, 1, atol=1e-4)
    if differ and (unscaled or np.array_equal(sform, np.eye(4)) or not sizes.all()):
        logger.warning("%s has an sform that lost its scale or its place. Its qform is used.", path)
        return qform
    if unscaled:
        logger.warning("%s has an sform with steps of 1, but a pixdim of %s, which is used.", path, _sizes(stated))
        return sform * [*stated, 1]
    if not agree:
        message = "%s has voxels of %s by its sform, which is used, but of %s by its pixdim."
        logger.warning(message, path, _sizes(sizes), _sizes(stated))
    elif differ and nib.aff2axcodes(sform) != nib.aff2axcodes(qform):
        codes = ("".join(map(str, nib.aff2axcodes(form))) for form in (sform, qform))
        logger.warning("%s is %s by its sform, which is used, but %s by its qform.", path, *codes)
    return sform


def _sizes(sizes: np.ndarray) -> str:
    return " x ".join(f"{size:.4g}" for size in sizes)


def _in_millimetres(path: Path, header: Any, affine: np.ndarray) -> np.ndarray:
    scale = {_METRES: 1e3, _MICRONS: 1e-3}.get(int(header["xyzt_units"]) & 7, 1.0)
    if scale > 1 and voxel_sizes(affine).min() * scale > _LARGEST_VOXEL_MM:
        logger.warning("%s has voxels of %s metres. The unit is taken to be mm.", path, _sizes(voxel_sizes(affine)))
        return affine
    return affine * [[scale], [scale], [scale], [1]]

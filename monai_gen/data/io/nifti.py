"""NIfTI, Analyze and MGH files, read by NiBabel."""

import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError, SpatialImage

from monai_gen.data.io.stored import Stored, check_shape, damage_named
from monai_gen.errors import UserError

logger = logging.getLogger(__name__)

NIBABEL_SUFFIXES = (".nii.gz", ".nii", ".mgz", ".mgh", ".hdr")
_DEFLATE_RATIO = 1040
_METRES, _MICRONS = 1, 3
_LARGEST_VOXEL_MM = 50


def read_nifti(path: Path) -> Stored:
    with damage_named(path, ImageFileError, HeaderDataError):
        image = _load(path)
        check_shape(path, image.shape)
        file = Path(image.file_map["image"].filename)
        ratio = {".gz": _DEFLATE_RATIO, ".mgz": _DEFLATE_RATIO, ".bz2": math.inf}.get(file.suffix.lower(), 1)
        if math.prod(map(int, image.shape)) * image.get_data_dtype().itemsize > file.stat().st_size * ratio:
            raise EOFError("the file is smaller than its header declares")
        affine = image.affine
        if isinstance(image.header, nib.Nifti1Header):
            affine = _in_millimetres(path, image.header, _chosen_form(path, image))
        scaling = float(getattr(image.dataobj, "slope", 1)), float(getattr(image.dataobj, "inter", 0))
        scaled = scaling != (1, 0) and image.get_data_dtype().kind in "iu"
        return Stored(np.asarray(image.dataobj), affine, scaling if scaled else None)


def declared_affine(path: Path) -> np.ndarray | None:
    """The affine as tools copy it from a scan to its mask: without units or repairs. None for other formats."""
    return _load(path).affine if path.is_file() and path.name.lower().endswith(NIBABEL_SUFFIXES) else None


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
    with damage_named(path, ImageFileError, HeaderDataError):
        image = _load(path)
        if not isinstance(header := image.header, nib.Nifti1Header):
            return None
        qform = header.get_qform() if header["qform_code"] else image.affine
        return Forms((*image.shape, 1)[:3], *(_in_millimetres(path, header, form) for form in (image.affine, qform)))


def _load(path: Path) -> Any:
    if path.name.lower().endswith((".nii", ".nii.gz")):
        # nib.load looks for `a.nii.gz` when it is given `a.Nii.gz`.
        with ImageOpener(str(path)) as stream:
            start = stream.read(nib.Nifti2Header.sizeof_hdr)
        for kind in (nib.Nifti1Image, nib.Nifti2Image):
            if kind.header_class.may_contain_header(start):
                return kind.from_file_map(kind.make_file_map({"image": str(path)}), mmap=False)
    image = nib.load(path, mmap=False)
    if not isinstance(image, SpatialImage):
        raise UserError(f"{path} is a surface or a table, and not a volume.")
    return image


def _chosen_form(path: Path, image: Any) -> np.ndarray:
    """The sform, as NiBabel takes it, unless it has lost what the rest of the header still says."""
    header = image.header
    if not header["sform_code"]:
        if not header["qform_code"] and len(image.shape) > 2 and image.shape[2] > 1:
            logger.warning("%s has neither an sform nor a qform, so left and right are a guess.", path)
        return image.affine
    sform, qform = image.affine, header.get_qform() if header["qform_code"] else None
    axes = [axis for axis, size in enumerate(image.shape[:3]) if size > 1]
    sizes, stated = voxel_sizes(sform), header["pixdim"][1:4].astype(float)
    agree = np.allclose(sizes[axes], stated[axes], rtol=0.01)
    blank = np.array_equal(sform, np.eye(4)) or not sizes.all()
    unscaled = not agree and np.allclose(sizes, 1, atol=1e-4)
    if qform is not None and (blank or unscaled) and not np.allclose(sform, qform, atol=1e-3):
        logger.warning("%s has an sform that lost its scale or its place. Its qform is used.", path)
        return qform
    if unscaled:
        logger.warning("%s has an sform with steps of 1, but a pixdim of %s, which is used.", path, _sizes(stated))
        return sform * [*stated, 1]
    if not agree:
        message = "%s has voxels of %s by its sform, which is used, but of %s by its pixdim."
        logger.warning(message, path, _sizes(sizes), _sizes(stated))
    elif qform is not None and nib.aff2axcodes(sform) != nib.aff2axcodes(qform):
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

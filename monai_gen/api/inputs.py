"""Images in memory as files, which is all that the rest of the package reads."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nibabel as nib
import numpy as np
from monai.data import MetaTensor
from monai.data.utils import orientation_ras_lps
from nibabel.spatialimages import SpatialImage

from monai_gen.data.io.formats import volume_stem
from monai_gen.errors import UserError

Image = str | os.PathLike | MetaTensor | SpatialImage

_IMAGE_SETTINGS = {"masks": "mask", "scans": "scan", "label": "label", "lesion_mask": "lesion_mask"}


def name_of(image: MetaTensor | SpatialImage, default: str) -> str:
    """That of the file that it was read from. A sample's noise depends on it."""
    file = image.meta.get("filename_or_obj") if isinstance(image, MetaTensor) else image.get_filename()
    return volume_stem(Path(file)) if isinstance(file, str | os.PathLike) else default


def _as_nifti(image: Any, kind: str) -> nib.Nifti2Image:
    """NIfTI-2 keeps the affine in float64."""
    if isinstance(image, SpatialImage) and image.affine is not None:
        array, affine = np.asanyarray(image.dataobj), image.affine
    elif isinstance(image, MetaTensor):
        if image.ndim not in (3, 4) or (image.ndim == 4 and len(image) > min(image.shape[1:])):
            raise UserError(f"The {kind} has shape {tuple(image.shape)}. Give one volume, as (channels, X, Y, Z).")
        array, affine = image.as_tensor().detach().float().cpu().numpy(), image.affine.cpu().numpy()
        array = np.moveaxis(array, 0, -1) if array.ndim == 4 else array
        affine = orientation_ras_lps(affine) if str(image.meta.get("space")).endswith("LPS") else affine
    else:
        raise UserError(
            f"The {kind} is a {type(image).__name__}, with no affine to give its spacing. Give a path, a nibabel "
            "image, or MetaTensor(array, affine=affine)."
        )
    return nib.Nifti2Image(array.astype(np.float32), affine)


@contextmanager
def as_files(settings: Mapping[str, Any], *, unnamed: str = "") -> Iterator[dict[str, Any]]:
    """The settings, with each image in memory as a temporary file. ``unnamed`` ends the name of one that has none."""
    with TemporaryDirectory(prefix="monai_gen-") as scratch:
        files = dict(settings)
        for key, kind in _IMAGE_SETTINGS.items():
            if not isinstance(image := settings.get(key), str | os.PathLike | None):
                nifti = _as_nifti(image, kind)
                files[key] = Path(scratch, kind, f"{name_of(image, kind + unnamed)}.nii")
                files[key].parent.mkdir()
                nib.save(nifti, files[key])
        try:
            yield files
        except UserError as error:
            raise UserError(str(error).replace(f"{scratch}{os.sep}", "the given ")) from None

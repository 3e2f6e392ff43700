"""Images in memory as files, which is all that the rest of the package reads."""

import operator
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import orientation_ras_lps, to_affine_nd
from nibabel.spatialimages import SpatialImage
from torch import Tensor

from monai_gen.data.io.listing import volume_stem
from monai_gen.errors import UserError
from monai_gen.utils.files import write_json
from monai_gen.weights.manifest import Manifest

Image = str | os.PathLike | Tensor | np.ndarray | SpatialImage

_IMAGE_SETTINGS = {"masks": "mask", "scans": "scan", "label": "label", "lesion_mask": "lesion_mask"}


def whole_number(name: str, value: Any) -> int:
    """An integer of Python, NumPy or PyTorch, as a plain one."""
    with suppress(TypeError):
        if (number := operator.index(value)) >= 0:
            return number
    raise UserError(f"{name} is {value!r}. Give a whole number from 0.")


def file_of(image: Any) -> Path | None:
    """The file that an image is, or was read from. A sample's noise depends on its name."""
    if isinstance(image, MetaTensor):
        image = image.meta.get("filename_or_obj")
    elif isinstance(image, SpatialImage):
        image = image.get_filename()
    return Path(os.path.abspath(os.path.expanduser(image))) if isinstance(image, str | os.PathLike) else None


def _as_in_training(image: Any, kind: str, manifest: Manifest) -> Any:
    """A tensor as a loader gives it, as one volume with an affine. Only a model with one spacing can supply that."""
    if isinstance(image, MetaTensor):
        values, affine, meta = image.as_tensor(), image.affine.reshape(-1, *image.affine.shape[-2:])[0], image.meta
        unplaced = manifest.scans and manifest.scans.unplaced_spacing
        if unplaced and np.array_equal(affine, np.eye(len(affine))):
            affine = torch.from_numpy(np.diag([*unplaced, 1.0]))  # The identity is what a MetaTensor has by default.
    elif isinstance(image, Tensor | np.ndarray) and (spacing := manifest.target_spacing):
        # In 2D, a thick last axis is taken for the stack's.
        affine, meta = torch.from_numpy(np.diag([*spacing, max(spacing)][:3] + [1.0])), {}
        values = image if isinstance(image, Tensor) else torch.from_numpy(image.astype(np.float32))
    else:
        return image
    dims = manifest.spatial_dims
    # A file with one sagittal slice looks like a picture with its channel first.
    is_stack = np.array_equal(meta.get("spatial_shape", ()), values.shape[-3:]) and values.ndim > 2
    if values.ndim == dims + 2 and len(values) == 1 and (dims == 3 or (values.shape[1] == 1 and not is_stack)):
        values = values[0]  # It is a batch of one.
    one_hot = getattr(manifest.with_role("mask"), "channel_labels", ()) if kind == "mask" else ()
    if values.ndim == dims + 1 and len(values) == len(one_hot) and values.max() <= 1:
        values = (values.cpu().movedim(0, -1) * torch.tensor(one_hot)).sum(-1)[None]
    if dims == 2 and values.shape[:-2] in ((), (1,)) and not is_stack:
        values = values.reshape(1, *values.shape[-2:], 1)
    return MetaTensor(values, affine=to_affine_nd(3, affine), meta={"space": meta.get("space", "RAS")})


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


def _as_file(image: Any, kind: str, manifest: Manifest, folder: Path, name: str | None) -> Path | None:
    file = file_of(image)
    if not isinstance(image, str | os.PathLike):
        file = folder / f"{name or (volume_stem(file) if file else kind)}.nii"
        folder.mkdir(parents=True)
        nib.save(_as_nifti(_as_in_training(image, kind, manifest), kind), file)
    return file


def _as_data_list(contrasts: Mapping[Any, Any], manifest: Manifest, folder: Path, name: str | None) -> Path:
    """A list of one case, from its images by contrast. None stands for a missing one."""
    row: dict[str, str | None] = dict.fromkeys(map(str, contrasts))
    for place, (contrast, image) in enumerate(contrasts.items()):
        if image is not None:
            # A case whose files are named only after their contrasts takes their folder's name.
            parent = file.parent.name if (file := file_of(image)) else "scan"
            row[str(contrast)] = str(_as_file(image, "scan", manifest, folder / str(place) / parent, name))
    write_json(path := folder / "contrasts.json", [{"image": row}])
    return path


@contextmanager
def as_files(arguments: Mapping[str, Any], manifest: Manifest, *, name: str | None = None) -> Iterator[dict[str, Any]]:
    """The arguments, with each image as a path. One in memory becomes a temporary file, called ``name`` if given."""
    with TemporaryDirectory(prefix="monai_gen-") as scratch:
        files = dict(arguments)
        for key in _IMAGE_SETTINGS.keys() & arguments.keys():
            image, kind = arguments[key], _IMAGE_SETTINGS[key]
            if key == "scans" and isinstance(image, Mapping):
                files[key] = _as_data_list(image, manifest, Path(scratch), name)
            else:
                files[key] = _as_file(image, kind, manifest, Path(scratch, kind), name)
        try:
            yield files
        except UserError as error:
            raise UserError(str(error).replace(f"{scratch}{os.sep}", "the given ")) from None

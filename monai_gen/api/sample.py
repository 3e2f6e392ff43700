"""One generated sample."""

import io
import os
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from monai.data import MetaTensor

from monai_gen.data.intensity import Channel
from monai_gen.data.io.bitmaps import BITMAP_SUFFIXES
from monai_gen.data.io.listing import VOLUME_SUFFIXES, volume_stem
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError
from monai_gen.generation.maker import MadeSample
from monai_gen.generation.sample_folder import VOLUME_KINDS, SampleFolder, write_sample_volume
from monai_gen.generation.sheet import sample_sheet
from monai_gen.utils.output_folder import OutputFolder

_OTHER_SUFFIXES = (".dcm", ".img", ".npy", ".npz", ".pt", ".h5", ".gz", ".zip", ".json", *BITMAP_SUFFIXES)


class Sample:
    """An image with its label map, as ``Model.generate`` returns it.

    Args:
        made: the volumes and the record that generation gave.
        label_names: the name of each label, by id.

    Attributes:
        image: a (channels, X, Y, Z) float32 MetaTensor on the mask's grid; HU for CT, and else about 0-1000.
        label: a (1, X, Y, Z) MetaTensor on the same grid, or None for a sample without a mask.
        difference: a counterfactual less its scan, like ``image``; or None for any other sample.
        name: the mask's name and the sample's index.
        record: the seed, solver, guidance and all else that ``dataset.json`` says of a sample.

    Example::

        sample = monai_gen.load("run/model").generate("mask.nii.gz")
        sample.picture().save("sample.png")
        sample.save("samples")
    """

    def __init__(self, made: MadeSample, label_names: dict[int, str]) -> None:
        self.name, self.record, self.label_names = made.name, made.record, label_names
        self.image = self._tensor(made.image)
        self.label = None if made.label is None else self._tensor(made.label)
        self.difference = self._tensor(made.companions["difference"]) if "difference" in made.companions else None
        self._companions = made.companions

    def _tensor(self, volume: Volume) -> MetaTensor:
        meta = {"filename_or_obj": self.name, "original_channel_dim": 0}
        return MetaTensor(torch.from_numpy(volume.array), affine=torch.from_numpy(volume.affine.copy()), meta=meta)

    def _volumes(self) -> dict[str, Volume]:
        """As they are now, since the user may have changed them."""
        tensors = {"image": self.image, "label": self.label}
        own = {key: Volume(x.cpu().numpy(), x.affine.numpy()) for key, x in tensors.items() if x is not None}
        return own | self._companions

    def picture(self) -> PIL.Image.Image:
        """Three orthogonal slices of the mask and the image, with a legend."""
        channels = [Channel(**channel) for channel in self.record.get("channels", ())]
        return sample_sheet([(self.record | {"name": self.name}, self._volumes())], self.label_names, channels)

    def show(self) -> None:
        """Display ``picture()`` in the notebook, or else in the system's viewer."""
        self.picture().show()

    def _repr_png_(self) -> bytes:
        stream = io.BytesIO()
        self.picture().save(stream, "PNG")
        return stream.getvalue()

    def __repr__(self) -> str:
        return f"Sample({self.name!r}, shape={tuple(self.image.shape)}, labels={self.record['labels']})"

    def save(self, path: str | os.PathLike, *, output_format: str = "nifti") -> Path:
        """Add the sample to a folder laid out as ``generate.yaml``'s, and return its image's file.

        A name that is taken gets a number. A path ending in ``.nii`` or ``.nii.gz`` is the image's own file, and the
        label map goes beside it as ``NAME_label``. ``output_format="dicom"`` adds ``dicom/NAME/`` to a folder. A file
        that monai_gen did not write, or that has changed since, is never replaced.
        """
        path = Path(path).expanduser()
        if path.name.lower().endswith((".nii", ".nii.gz")):
            if output_format != "nifti":
                raise UserError(f"{path} is a NIfTI file's name. For the output_format {output_format}, give a folder.")
            return self._save_files(path)
        if path.name.lower().endswith((*VOLUME_SUFFIXES, *_OTHER_SUFFIXES)) and not path.is_dir():
            raise UserError(f"A sample cannot be saved as {path.name}. Give a name that ends in .nii.gz, or a folder.")
        folder = SampleFolder(path, output_format=output_format)
        folder.label_names = self.label_names
        volumes = self._volumes()
        edited = {"labels": np.unique(volumes["label"].array).astype(int).tolist()} if "label" in volumes else {}
        return folder.add(self.name, volumes, self.record | edited)

    def _save_files(self, path: Path) -> Path:
        stem, output, volumes = volume_stem(path), OutputFolder(path.parent), self._volumes()
        names = {key: f"{stem}_{key}{path.name.removeprefix(stem)}" for key in VOLUME_KINDS} | {"image": path.name}
        with output.turn():
            output.check(names[key] for key in volumes)
            for key, name in names.items():
                if key in volumes:
                    write_sample_volume(output, name, volumes[key], self.record["from_patient"])
                elif output.is_ours(name):
                    output.remove(name)  # It belonged to the image that this one replaces.
        return path

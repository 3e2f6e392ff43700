"""One generated sample."""

import io
import os
from itertools import count
from pathlib import Path

import PIL.Image
import torch
from monai.data import MetaTensor

from monai_gen.data.io.formats import volume_stem, write_volume
from monai_gen.data.modality import Channel
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError
from monai_gen.files import array_checksum
from monai_gen.generation import MadeSample, SampleFolder
from monai_gen.generation.sheet import sample_sheet


class Sample:
    """An image with its label map.

    Attributes:
        image: a (channels, X, Y, Z) float32 MetaTensor on the mask's grid; HU for CT, and else about 0-1000.
        label: a (1, X, Y, Z) MetaTensor on the same grid, or None for a sample without a mask.
        name: the mask's name and the sample's index.
        record: the seed, solver, guidance and all else that ``dataset.json`` says of a sample.
    """

    def __init__(self, made: MadeSample, label_names: dict[int, str]) -> None:
        self.name, self.record, self.label_names = made.name, made.record, label_names
        self.image = self._tensor(made.image)
        self.label = None if made.label is None else self._tensor(made.label)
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
        label map goes beside it as ``NAME_label``. ``output_format="dicom"`` adds ``dicom/NAME/`` to a folder.
        """
        path, volumes = Path(path).expanduser(), self._volumes()
        if path.name.endswith((".nii", ".nii.gz")):
            if output_format != "nifti":
                raise UserError(f"{path} is a NIfTI file's name. For the output_format {output_format}, give a folder.")
            stem = volume_stem(path)
            for key, volume in volumes.items():
                file = path if key == "image" else path.with_name(f"{stem}_{key}{path.name.removeprefix(stem)}")
                write_volume(file, volume, synthetic=True, from_scan="from_scan" in self.record)
            return path
        folder = SampleFolder(path, output_format=output_format)
        folder.label_names = self.label_names
        if path.is_file() or not folder.takes_single_samples:
            raise UserError(f"{path} holds other data, or the samples of a generate.yaml run. Choose another folder.")
        record = self.record | {"image_digest": array_checksum(volumes["image"].array)[:12]}
        names = (f"{self.name}_{number}" if number > 1 else self.name for number in count(1))
        name = next(n for n in names if (folder.record(n) or record).get("image_digest") == record["image_digest"])
        folder.write(name, volumes.pop("image"), volumes.pop("label", None), record, **volumes)
        folder.write_index(self.label_names)
        return path / "imagesTr" / f"{name}.nii.gz"

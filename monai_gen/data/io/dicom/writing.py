"""A generated sample as DICOM: a series for each channel, and a segmentation. No tag comes from a patient."""

import math
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from monai_gen import __version__
from monai_gen.data.intensity import Channel
from monai_gen.data.io.dicom.segmentation import segmentation_of
from monai_gen.data.io.dicom.tags import KINDS, SYNTHETIC_TAGS, long_string
from monai_gen.data.io.from_patient import statement
from monai_gen.data.io.stored import LPS_TO_RAS, formats_extra
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError
from monai_gen.utils.files import array_checksum, content_checksum
from monai_gen.utils.modalities import is_ct
from monai_gen.utils.output_folder import OutputFolder

_SETTING = "output_format: dicom"
_RIGHT_ANGLE = 1e-4
# The smallest power of two whose digits fit a decimal string of 16 characters.
_FINEST_EXACT_SLOPE = 2.0**-15


def require_dicom_writer() -> None:
    formats_extra("highdicom", _SETTING)


def write_dicom(
    folder: Path,
    image: Volume,
    label: Volume | None = None,
    *,
    channels: Sequence[Channel],
    label_names: Mapping[int, str] | None = None,
    from_patient: str = "nothing",
    output: OutputFolder | None = None,
) -> Volume:
    """Write ``image/`` (or ``image_0/`` and so on) and ``segmentation.dcm`` in ``folder``.

    Returns the image as the files hold it, in 16 bits. UIDs are a hash of the content, so the same sample gives the
    same files, and any other gives other UIDs.

    Args:
        from_patient: what the sample took from a real patient, which its descriptions state.
        output: the user's folder that ``folder`` lies in; by default its parent. An earlier series that was written
            through it is replaced, and any other file in ``folder`` stops the write.
    """
    require_dicom_writer()
    _check(folder, image, label)
    packed = [_packed(values, channel) for values, channel in zip(image.array, channels, strict=True)]
    arrays = [array_checksum(volume.array) for volume in (image, label) if volume is not None]
    study = content_checksum(__version__, arrays, image.affine.tolist(), channels, label_names, from_patient)
    folder = folder.absolute()
    output = output or OutputFolder(folder.parent)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        series = []
        for number, (channel, (stored, slope)) in enumerate(zip(channels, packed, strict=True)):
            tags = _series_tags(study, number, channel, from_patient) | _grid_tags(image)
            subfolder = Path(scratch, "image" if len(channels) == 1 else f"image_{number}")
            affine = LPS_TO_RAS @ image.affine
            series.append(_write_series(subfolder, stored, affine, tags | {"RescaleSlope": repr(slope)}))
        if label is not None:
            uids = [_uid(study, "segmentation", part) for part in range(3)]
            item = segmentation_of(series[0], label.array[0], label_names or {}, uids, number=len(series) + 1)
            item.save_as(Path(scratch, "segmentation.dcm"), enforce_file_format=True)
        _move_into_place(Path(scratch), folder, output)
    return Volume(np.stack([(stored * slope).astype(np.float32) for stored, slope in packed]), image.affine)


def _move_into_place(finished: Path, folder: Path, output: OutputFolder) -> None:
    """No slice of an earlier series stays, since a reader would take it for one of this series."""
    with output.turn():
        output.check([folder])
        output.remove(folder)
        for file in sorted(finished.rglob("*.dcm")):
            with output.writing(folder / file.relative_to(finished)) as partial:
                file.replace(partial)


def _check(folder: Path, image: Volume, label: Volume | None) -> None:
    across, down = (axis / np.linalg.norm(axis) for axis in image.affine[:3, :2].T)
    if abs(across @ down) > _RIGHT_ANGLE:
        raise UserError(
            f"{folder.name} cannot be DICOM: its first two axes meet at {np.degrees(np.arccos(across @ down)):.2f} "
            "degrees, and a DICOM slice has right angles. Resample the mask or scan to a grid without that shear, or "
            "use --output_format nifti."
        )
    if not np.isfinite(image.array).all():
        raise UserError(f"{folder.name} has NaN or infinite voxels, which DICOM cannot hold.")
    if label is not None and not label.has_grid(image.shape, image.affine):
        raise UserError(f"The label map of {folder.name} is not on its image's grid, as a DICOM-SEG must be.")


def _packed(values: np.ndarray, channel: Channel) -> tuple[np.ndarray, float]:
    """16-bit integers and their slope. CT is in whole HU. A power of two gives every reader exactly the same values."""
    kind = np.int16 if is_ct(channel.modality) or values.min() < 0 else np.uint16
    least = float(np.abs(values).max()) / np.iinfo(kind).max or 1.0
    slope = 2.0 ** math.ceil(math.log2(max(least, 1) if is_ct(channel.modality) else least))
    if not _FINEST_EXACT_SLOPE <= slope < 1e13:
        slope = float(f"{slope * 1.01:.2e}")
    return np.rint(values / slope).astype(kind), slope


def _uid(*parts: object) -> str:
    """In the root for UUIDs, which needs no registration."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, content_checksum(*parts)).int}"


def _decimals(values: Any) -> list[str]:
    return [f"{value + 0.0:.10g}" if abs(value) > 1e-4 else f"{value + 0.0:.12f}" for value in np.ravel(values)]


def _series_tags(study: str, number: int, channel: Channel, from_patient: str) -> dict[str, Any]:
    """A sample's name is left out, since it contains its source's, which may be a patient's."""
    origin = statement(from_patient).capitalize()
    return {
        **SYNTHETIC_TAGS,
        **KINDS.get(channel.modality.partition("_")[0], KINDS["unknown"]),
        "PatientName": f"SYNTHETIC^{study[:12]}",
        "PatientID": f"SYNTHETIC-{study[:12]}",
        "StudyInstanceUID": _uid(study),
        "FrameOfReferenceUID": _uid(study, "frame of reference"),
        "SeriesInstanceUID": _uid(study, "series", number),
        "SeriesNumber": number + 1,
        "SeriesDescription": long_string(f"Synthetic {channel.name}"),
        "StudyDescription": origin,
        "DerivationDescription": f"{origin}. Generated by monai_gen {__version__}. Not for clinical use.",
    }


def _grid_tags(image: Volume) -> dict[str, Any]:
    steps = (LPS_TO_RAS @ image.affine)[:3, :3].T
    sizes = np.linalg.norm(steps[:2], axis=1)
    directions = steps[:2] / sizes[:, None]
    (apart,) = _decimals(abs(np.cross(*directions) @ steps[2]))
    return {
        "ImageOrientationPatient": _decimals(directions),
        "PixelSpacing": _decimals(sizes[::-1]),
        "SliceThickness": apart,
        "SpacingBetweenSlices": apart,
    }


def _write_series(folder: Path, stored: np.ndarray, affine: np.ndarray, tags: Mapping[str, Any]) -> list[Any]:
    """A file for each slice of the third axis. Returns their headers. ``affine`` is to LPS."""
    pydicom, headers, count = formats_extra("pydicom", _SETTING), [], stored.shape[2]
    folder.mkdir(parents=True)
    for index in range(count):
        item = pydicom.Dataset()
        item.update(tags)
        item.set_pixel_data(np.ascontiguousarray(stored[..., index].T), "MONOCHROME2", 16, generate_instance_uid=False)
        item.SOPInstanceUID, item.InstanceNumber = _uid(tags["SeriesInstanceUID"], index), index + 1
        item.ImagePositionPatient = _decimals((affine @ [0, 0, index, 1])[:3])
        if item.Modality == "PT":
            item.NumberOfSlices, item.ImageIndex = count, index + 1
        item.save_as(folder / f"{index + 1:05d}.dcm", enforce_file_format=True)
        del item.PixelData
        headers.append(item)
    return headers

"""A folder of generated samples, laid out as a Decathlon data set."""

import gzip
import io
import logging
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen import __version__
from monai_gen.data.io import pictures
from monai_gen.data.io.dicom.writing import require_dicom_writer, write_dicom
from monai_gen.data.io.formats import read_volume, write_volume
from monai_gen.data.modality import Channel, IntensityRule
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, brief
from monai_gen.files import content_checksum, move_aside, path_inside, read_json, write_json
from monai_gen.generation.sheet import sample_sheet

logger = logging.getLogger(__name__)

# The part of a record that is only of use in this folder, and is not in ``dataset.json``.
PRIVATE = "private"
_SHEET_SAMPLES = 12
_PICTURED = ("image", "label", "input", "region")
_KINDS = {"ct": "CT", "pet": "PET"}
_SUMMARIZED = ("translation", "restoration")


def _unpacks(path: Path) -> bool:
    try:
        with gzip.open(path) as stream:
            return stream.seek(0, io.SEEK_END) > 0
    except (OSError, EOFError, zlib.error):
        return False


def _row(record: Mapping[str, Any]) -> dict[str, Any]:
    """MONAI's Auto3DSeg takes every item of a row's lists for a path, so they are text. The index has the channels."""
    row = {key: value for key, value in record.items() if key != "channels"}
    return {key: list(map(str, value)) if isinstance(value, list) else value for key, value in row.items()}


def _channels(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Decathlon's ``modality`` for each channel, and nnU-Net's ``channel_names`` where there are several."""
    if not (channels := records[0].get("channels") if records else None):
        kinds = {_KINDS.get(record["modality"].partition("_")[0], "MRI") for record in records} or {"CT"}
        return {"modality": {"0": kinds.pop() if len(kinds) == 1 else "MRI"}}
    return {
        "modality": {str(index): channel["modality"] for index, channel in enumerate(channels)},
        "channel_names": {str(index): channel["name"] for index, channel in enumerate(channels)},
        "channels": channels,
    }


class SampleFolder:
    """``imagesTr/``, ``labelsTr/`` and ``dataset.json``. A sample is finished once its record is written.

    Samples that are no longer listed move to ``superseded/``. With the ``output_format`` ``dicom``, each sample is
    also in ``dicom/NAME/``, with segments named by ``label_names``, and its NIfTI has the same 16-bit values.
    """

    def __init__(self, path: Path | str, *, output_format: str = "nifti") -> None:
        if output_format not in ("nifti", "dicom"):
            raise UserError(f"output_format is {output_format!r}. Use nifti or dicom.")
        if output_format == "dicom":
            require_dicom_writer()
        self.path, self.output_format = Path(path), output_format
        self.label_names: Mapping[int, str] = {}
        self.contact_sheet = self.path / "contact_sheet.png"
        self._records = self.path / "records" / "samples"

    @property
    def has_data(self) -> bool:
        return any((self.path / name).exists() for name in ("dataset.json", "imagesTr", "labelsTr"))

    @property
    def takes_single_samples(self) -> bool:
        """Not if it is someone's own data set, or a run's, whose samples all have that run's settings."""
        return not (self.path / "records" / "generate.json").exists() and (self._records.exists() or not self.has_data)

    def record(self, name: str) -> dict[str, Any] | None:
        """None unless the sample is finished and its files are still there."""
        path = self._records / f"{name}.json"
        try:
            record = read_json(path)
        except UserError:
            return None
        return record if all(file.exists() for file in self._files(record)) else None

    def records(self) -> list[dict[str, Any]]:
        """Of every finished sample."""
        return [record for path in sorted(self._records.glob("[!.]*.json")) if (record := self.record(path.stem))]

    def _files(self, record: Mapping[str, Any]) -> list[Path]:
        files = (file for key, file in record.items() if str(file).startswith((f"./{key}sTr/", f"./{key}/")))
        return [path_inside(self.path, file) for file in files]

    def _stamps(self, record: Mapping[str, Any]) -> list[list[int]]:
        return [[(info := file.stat()).st_size, info.st_mtime_ns] for file in self._files(record)]

    def damaged(self) -> list[str]:
        """The samples with a file that does not unpack. Only files that were touched since their record are read."""
        return [record["name"] for record in self.records() if not self._is_whole(record)]

    def _is_whole(self, record: Mapping[str, Any]) -> bool:
        private = record.get(PRIVATE, {})
        if private.get("dicom_bytes") != self._dicom_bytes(record):
            return False
        files = [file for file in self._files(record) if not file.is_dir()]
        return private.get("stamps") == self._stamps(record) or all(map(_unpacks, files))

    def _dicom_bytes(self, record: Mapping[str, Any]) -> int | None:
        folders = [file for file in self._files(record) if file.is_dir()]
        return sum(file.stat().st_size for file in folders[0].rglob("[!.]*.dcm")) if folders else None

    def note_origin(self, name: str, origin: Mapping[str, str]) -> None:
        """A finished sample belongs to the list that last asked for it."""
        record = self.record(name)
        if record and not origin.items() <= (private := record.get(PRIVATE, {})).items():
            write_json(self._records / f"{name}.json", record | {PRIVATE: private | dict(origin)})

    def set_aside(self, names: Sequence[str], reason: str) -> None:
        """Take samples off the list, and keep their files. ``reason`` continues "These samples"."""
        if not names:
            return
        history = self.path / "superseded" / content_checksum([self.record(name) for name in names])[:12]
        logger.warning("These samples %s, and move to %s: %s.", reason, history, brief(names))
        (self.path / "dataset.json").unlink(missing_ok=True)
        for name in names:
            for path in (self._records / f"{name}.json", *self._files(self.record(name) or {})):
                move_aside(path, history / path.relative_to(self.path))

    def write(
        self, name: str, image: Volume | None, label: Volume | None, details: Mapping[str, Any], **companions: Volume
    ) -> None:
        """Without an image, only the record is written: the sample was rejected. A companion goes to ``KEYsTr/``."""
        files, dicom = {}, self.path / "dicom" / name
        if image is not None and (self.output_format == "dicom" or dicom.exists()):
            files["dicom"] = f"./dicom/{name}"
            image = self._write_dicom(dicom, image, label, details)
        for key, volume in (*companions.items(), ("label", label), ("image", image)):
            if image is not None and volume is not None:
                files[key] = f"./{key}sTr/{name}.nii.gz"
                write_volume(self.path / files[key], volume, synthetic=True, from_scan="from_scan" in details)
        record = {**dict(sorted(files.items())), "name": name, **details}
        record[PRIVATE] = {**record.get(PRIVATE, {}), "stamps": self._stamps(record)}
        record[PRIVATE] |= {"dicom_bytes": self._dicom_bytes(record)} if "dicom" in files else {}
        write_json(self._records / f"{name}.json", record)

    def _write_dicom(self, folder: Path, image: Volume, label: Volume | None, details: Mapping[str, Any]) -> Volume:
        channels = [Channel(**channel) for channel in details.get("channels", ())]
        channels = channels or IntensityRule().channels_of(details["modality"], len(image.array))
        from_scan = "from_scan" in details
        return write_dicom(folder, image, label, channels=channels, label_names=self.label_names, from_scan=from_scan)

    def write_index(self, label_names: Mapping[int, str]) -> dict[str, Any]:
        """Write ``dataset.json`` and the contact sheet for every finished sample, and return the first."""
        self.set_aside(self.damaged(), "are damaged")
        records = [{key: value for key, value in own.items() if key != PRIVATE} for own in self.records()]
        saved = [record for record in records if "image" in record]
        labels = sorted({0, *label_names, *(label for record in saved for label in record.get("labels", ()))})
        origin = "from real scans. These are patient data" if any("from_scan" in record for record in saved) else None
        index = {
            "name": "Synthetic scans",
            "description": f"Generated by monai_gen {__version__}"
            + (f" {origin}." if origin else ". These are not patient scans."),
            "synthetic": True,
            "tensorImageSize": "3D",
            **_channels(records),
            "labels": {
                str(label): label_names.get(label, f"label {label}" if label else "background") for label in labels
            },
            "numTraining": len(saved),
            "numTest": 0,
            "training": list(map(_row, saved)),
            "test": [],
            "rejected": [record for record in records if "image" not in record],
        }
        if summaries := self._summarize([record for record in saved if record.get("from_scan") in _SUMMARIZED]):
            index["summaries"] = summaries
        if saved:
            self._draw(saved[:_SHEET_SAMPLES], label_names)
        write_json(self.path / "dataset.json", index)
        return index

    def _summarize(self, records: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, str]]:
        """For each scan with several samples, write their mean and their standard deviation, voxel by voxel."""
        by_case, written = defaultdict(list), {}
        for record in records:
            by_case[record["case"]].append(self.path / record["image"])
        for case, paths in by_case.items():
            if len(paths) > 1:
                first = read_volume(paths[0])
                total, squares = np.zeros((2, *first.array.shape))
                for path in paths[1:]:
                    difference = read_volume(path).array - first.array
                    total, squares = total + difference, squares + difference**2
                variance = (squares - total**2 / len(paths)).clip(0) / (len(paths) - 1)
                written[case] = {key: f"./{key}/{case}.nii.gz" for key in ("mean", "uncertainty")}
                for file, array in zip(
                    written[case].values(), (first.array + total / len(paths), variance**0.5), strict=True
                ):
                    write_volume(
                        self.path / file, Volume(array.astype(np.float32), first.affine), synthetic=True, from_scan=True
                    )
        return written

    def _draw(self, records: Sequence[Mapping[str, Any]], label_names: Mapping[int, str]) -> None:
        samples = (
            (record, {key: read_volume(self.path / record[key]) for key in _PICTURED if key in record})
            for record in records
        )
        channels = [Channel(**channel) for channel in records[0].get("channels", ())]
        pictures.write_picture(self.contact_sheet, sample_sheet(samples, label_names, channels))

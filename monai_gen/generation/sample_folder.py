"""A folder of generated samples, laid out as a Decathlon data set."""

import glob
import gzip
import io
import logging
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from monai_gen.data.intensity import Channel, IntensityRule
from monai_gen.data.io.dicom.writing import require_dicom_writer, write_dicom
from monai_gen.data.io.formats import read_volume, write_volume
from monai_gen.data.volume import Volume, mean_and_deviation
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.generation.sample_index import (
    PRIVATE,
    Record,
    from_patient_of,
    index_row,
    label_table,
    sample_index,
    shared_part,
)
from monai_gen.generation.sheet import sample_sheet
from monai_gen.utils.file_notes import notes_on
from monai_gen.utils.files import array_checksum, content_checksum, move_aside, path_inside, read_json, write_json
from monai_gen.utils.output_folder import BOOKKEEPING, OutputFolder

logger = logging.getLogger(__name__)

_SHEET_SAMPLES = 12
VOLUME_KINDS = ("image", "label", "input", "region", "difference")
_SUMMARIZED = ("translation", "restoration")
_NIFTI_HEADER_BYTES = 348


def short_checksum(checksum: str) -> str:
    """The first 16 bits of a checksum. That tells a changed input, and is too little to look a patient up by."""
    return checksum[:4]


def write_sample_volume(output: OutputFolder, path: Path | str, volume: Volume, from_patient: str) -> None:
    with output.writing(path) as partial:
        write_volume(partial, volume, from_patient=from_patient)


def _unpacks(path: Path) -> bool:
    try:
        with gzip.open(path) as stream:
            return stream.seek(0, io.SEEK_END) > 0
    except (OSError, EOFError, zlib.error):
        return False


def _has_our_header(path: Path) -> bool:
    with suppress(OSError, EOFError, zlib.error), gzip.open(path) as stream:
        return b"; monai_gen " in stream.read(_NIFTI_HEADER_BYTES)
    return False


def _earlier_private_part(record: Record) -> dict[str, Any]:
    """Earlier releases kept it in the record itself, with whole checksums."""
    private = {key: value for key, value in record.get(PRIVATE, {}).items() if key != "source"}
    checksums = {"digest": record.get("mask_digest"), "listing": private.get("listing")}
    return private | {key: short_checksum(str(value)) for key, value in checksums.items() if value}


class SampleFolder:
    """``imagesTr/``, ``labelsTr/`` and ``dataset.json``. A sample is finished once its record is written.

    Samples that are no longer listed move to ``superseded/``, and so does a ``dataset.json`` that was edited. With the
    ``output_format`` ``dicom``, each sample is also in ``dicom/NAME/``, with segments named by ``label_names``, and
    its NIfTI has the same 16-bit values.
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
        self._output = OutputFolder(path, keep_aside=True)

    @property
    def has_data(self) -> bool:
        return any((self.path / name).exists() for name in ("dataset.json", "imagesTr", "labelsTr"))

    def record(self, name: str) -> dict[str, Any] | None:
        """None unless the sample is finished and its files are still there."""
        record = self._stored_record(name)
        return record if record and all(file.exists() for file in self._files(record)) else None

    def records(self) -> list[dict[str, Any]]:
        """Of every finished sample."""
        return [record for name in self._names() if (record := self.record(name))]

    def _names(self) -> list[str]:
        return [name.removesuffix(".json") for name in sorted(glob.glob("*.json", root_dir=self._records))]

    def _stored_record(self, name: str) -> dict[str, Any]:
        record = {}
        with suppress(UserError):
            stored = read_json(self._records / f"{name}.json")
            # The name is used in paths, and a user's own JSON file is no record.
            if isinstance(stored, dict) and stored.get("name") == name:
                record = stored | {PRIVATE: _earlier_private_part(stored)}
                record[PRIVATE] = read_json(self._private_file(name))
        return record

    def _private_file(self, name: str) -> Path:
        return self.path / BOOKKEEPING / "samples" / f"{name}.json"

    def _write_record(self, record: Record) -> None:
        write_json(self._private_file(record["name"]), record[PRIVATE])
        self._output.write_json(f"records/samples/{record['name']}.json", shared_part(record))

    def _files(self, record: Record) -> list[Path]:
        files = (file for key, file in record.items() if str(file).startswith((f"./{key}sTr/", f"./{key}/")))
        return [path_inside(self.path, file) for file in files]

    def _places(self, name: str) -> list[str]:
        """Where a sample of this name may be written."""
        return [f"{key}sTr/{name}.nii.gz" for key in VOLUME_KINDS] + [f"dicom/{name}"] * (self.output_format == "dicom")

    def _stamps(self, record: Record) -> list[list[int]]:
        return [[(info := file.stat()).st_size, info.st_mtime_ns] for file in self._files(record)]

    def damaged(self) -> list[str]:
        """The samples with a file that does not unpack. Only files that were touched since their record are read."""
        return [record["name"] for record in self.records() if not self._is_whole(record)]

    def _is_whole(self, record: Record) -> bool:
        private = record[PRIVATE]
        if "dicom_bytes" in private and private["dicom_bytes"] != self._dicom_bytes(record):
            return False
        files = [file for file in self._files(record) if not file.is_dir()]
        return private.get("stamps") == self._stamps(record) or all(map(_unpacks, files))

    def _dicom_bytes(self, record: Record) -> int | None:
        folders = [file for file in self._files(record) if file.is_dir()]
        return sum(file.stat().st_size for file in folders[0].rglob("[!.]*.dcm")) if folders else None

    def adopt_earlier_release(self) -> None:
        """Take over the records of a folder from before checksums were kept, and an index that still matches them."""
        kept = set(glob.glob("*.json", root_dir=self.path / BOOKKEEPING / "samples"))
        records = [own for name in self._names() if f"{name}.json" not in kept and (own := self.record(name))]
        if not records:
            return
        index_file = self.path / "dataset.json"
        if index_file.exists() and self._matches(index := read_json(index_file), records):
            summaries = [file for own in index.get("summaries", {}).values() for file in own.values()]
            for name in ("contact_sheet.png", *summaries, "dataset.json"):
                # These were written before the index, so a later time means an edit.
                file = path_inside(self.path, name)
                if file.is_file() and file.stat().st_mtime <= index_file.stat().st_mtime + 1:
                    self._output.adopt(name)
        for record in records:
            self._output.adopt(f"records/samples/{record['name']}.json")
            self._write_record(record)

    def _matches(self, index: Any, records: Sequence[Record]) -> bool:
        saved = [{key: value for key, value in own.items() if key != PRIVATE} for own in records if "image" in own]
        expected = sample_index(records, self.label_names)
        return (
            isinstance(index, dict)
            and index.keys() <= {*expected, "summaries"}
            and str(index.get("description")).startswith("Generated by monai_gen")
            and all(index.get(key) == expected[key] for key in ("name", "modality", "test"))
            and index.get("labels") in (expected["labels"], {"0": "background"})
            and index.get("training") in (saved, list(map(index_row, saved)))
        )

    def amend(self, record: Record, missing: Record, private: Record) -> None:
        """Give a finished sample's record the entries of ``missing`` that it lacks, and update its private part."""
        added = {key: value for key, value in missing.items() if key not in record}
        if (amended := {**record, **added, PRIVATE: {**record[PRIVATE], **private}}) != record:
            self._write_record(amended)

    def make_room(self, names: Iterable[str]) -> None:
        """Set aside what is left of earlier samples of these names, and refuse if the user's files are in their way."""
        names = list(names)
        self.set_aside([name for name in names if "image" in self._stored_record(name)], "have lost a file")
        in_the_way = self._output.foreign(place for name in names for place in self._places(name))
        self._output.check(file for file in in_the_way if not _has_our_header(file))

    def set_aside(self, names: Sequence[str], reason: str) -> None:
        """Take samples off the list, and keep their files. ``reason`` continues "These samples"."""
        if not names:
            return
        self.adopt_earlier_release()
        records = {name: self._stored_record(name) for name in names}
        history = self.path / "superseded" / content_checksum(list(records.values()))[:12]
        logger.warning("These samples %s, and move to %s: %s.", reason, history, brief(names))
        with self._output.turn():
            if self._output.remove("dataset.json"):
                move_aside(self.path / "dataset.json", history / "dataset.json")
            for name, record in records.items():
                for path in (self._records / f"{name}.json", *self._files(record)):
                    move_aside(path, history / path.relative_to(self.path))
                self._private_file(name).unlink(missing_ok=True)

    def write(
        self, name: str, image: Volume | None, label: Volume | None, details: Record, **companions: Volume
    ) -> None:
        """Without an image, only the record is written: the sample was rejected. A companion goes to ``KEYsTr/``."""
        files = {}
        if image is not None and self.output_format == "dicom":
            files["dicom"] = f"./dicom/{name}"
            image = self._write_dicom(self.path / "dicom" / name, image, label, details)
        for key, volume in (*companions.items(), ("label", label), ("image", image)):
            if image is not None and volume is not None:
                files[key] = f"./{key}sTr/{name}.nii.gz"
                write_sample_volume(self._output, files[key], volume, from_patient_of(details))
        record = {**dict(sorted(files.items())), "name": name, **details}
        record[PRIVATE] = {**record.get(PRIVATE, {}), "stamps": self._stamps(record)}
        record[PRIVATE] |= {"dicom_bytes": self._dicom_bytes(record)} if "dicom" in files else {}
        self._write_record(record)

    def _write_dicom(self, folder: Path, image: Volume, label: Volume | None, details: Record) -> Volume:
        channels = [Channel(**channel) for channel in details.get("channels", ())]
        return write_dicom(
            folder,
            image,
            label,
            channels=channels or IntensityRule().channels_of(details["modality"], len(image.array)),
            label_names=self.label_names,
            from_patient=from_patient_of(details),
            output=self._output,
        )

    def add(self, name: str, volumes: Mapping[str, Volume], details: Record) -> Path:
        """Add one sample and list it, and return its image's file. A name that is taken gets a number."""
        # A run's samples all have that run's settings.
        is_of_a_run = (self.path / "records" / "generate.json").exists()
        if self.path.is_file() or is_of_a_run or (self.has_data and not self._records.exists()):
            raise UserError(
                f"{self.path} holds other data, or the samples of a generate.yaml run. Choose another folder."
            )
        contents = {key: (array_checksum(volume.array), volume.affine.tolist()) for key, volume in volumes.items()}
        details = {**details, PRIVATE: {"content": content_checksum(contents)}}
        with self._output.turn():
            self._records.mkdir(parents=True, exist_ok=True)
            label_names = self._shared_label_names(details)
            self.adopt_earlier_release()
            numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
            name = next(own for own in numbered if self._is_free(own, details[PRIVATE]["content"]))
            companions = {key: volume for key, volume in volumes.items() if key not in ("image", "label")}
            if not (record := self.record(name)) or (self.output_format == "dicom" and "dicom" not in record):
                self.write(name, volumes["image"], volumes.get("label"), details, **companions)
            self.write_index(label_names)
        return self.path / "imagesTr" / f"{name}.nii.gz"

    def _is_free(self, name: str, content: str) -> bool:
        """Whether the name is unused, or has this very sample, unchanged."""
        record = self._stored_record(name)
        is_another = record and record[PRIVATE].get("content") != content
        return not is_another and not self._output.foreign([*self._places(name), f"records/samples/{name}.json"])

    def _shared_label_names(self, details: Record) -> dict[int, str]:
        """The folder's label names with this sample's. A label or a channel must mean one thing in a data set."""
        index = read_json(self.path / "dataset.json") if (self.path / "dataset.json").exists() else {}
        known, own = index.get("labels", {}), label_table(self.label_names, [details])
        problems = [
            f"Label {label} is '{known[label]}' there, and '{name}' in this sample."
            for label, name in own.items()
            if known.get(label, name) != name
        ]
        if index.get("training") and index.get("channels") != details.get("channels"):
            problems.append("Its images have other channels.")
        raise_problems(f"This sample does not fit those in {self.path}. Choose another folder:", problems)
        return {int(label): name for label, name in (known | own).items()}

    def write_index(self, label_names: Mapping[int, str]) -> dict[str, Any]:
        """Write ``dataset.json`` and the contact sheet for every finished sample, and return the first."""
        with self._output.turn():
            records = self._listed_records()
            saved, index = [record for record in records if "image" in record], sample_index(records, label_names)
            if summaries := self._summarize([record for record in saved if record.get("from_scan") in _SUMMARIZED]):
                index["summaries"] = summaries
            if saved:
                self._derive([self.contact_sheet.name], saved[:_SHEET_SAMPLES], self._draw, dict(label_names))
            self._output.write_json("dataset.json", index)
        return index

    def _listed_records(self) -> list[Record]:
        """Set damaged samples aside, and give what is shared of the others. Each is read once, however many follow."""
        notes, listed, damaged = notes_on(self._output.path), list[Record](), []
        for name in self._names():
            if shared := notes.get(name):
                listed.append(shared)
            elif (record := self.record(name)) and self._is_whole(record):
                listed.append(shared_part(record) | {"from_patient": from_patient_of(record)})
                notes.note(
                    name, listed[-1], [self._records / f"{name}.json", self._private_file(name), *self._files(record)]
                )
            elif record:
                damaged.append(name)
        self.set_aside(damaged, "are damaged")
        return listed

    def _derive(self, files: Sequence[str], records: Sequence[Record], write: Callable[..., None], *more: Any) -> None:
        """``write(files, records, *more)``, unless this process has done so and nothing has changed since."""
        notes, key = notes_on(self._output.path), tuple(files)
        if notes.get(key) != (records, more):
            write(files, records, *more)
            sources = (file for record in records for file in self._files(record))
            notes.note(key, (records, more), [*(self.path / file for file in files), *sources])

    def _summarize(self, records: Sequence[Record]) -> dict[str, dict[str, str]]:
        """For each scan with several samples, write their mean and their standard deviation, voxel by voxel."""
        by_case, written = defaultdict(list), {}
        for record in records:
            by_case[record["case"]].append(record)
        for case, own in by_case.items():
            if len(own) > 1:
                written[case] = {key: f"./{key}/{case}.nii.gz" for key in ("mean", "uncertainty")}
                self._derive(list(written[case].values()), own, self._write_moments)
        return written

    def _write_moments(self, files: Sequence[str], records: Sequence[Record]) -> None:
        volumes = (read_volume(path_inside(self.path, record["image"])) for record in records)
        for file, volume in zip(files, mean_and_deviation(volumes), strict=True):
            write_sample_volume(self._output, file, volume, "scan")

    def _draw(self, files: Sequence[str], records: Sequence[Record], label_names: Mapping[int, str]) -> None:
        samples = (
            (record, {key: read_volume(path_inside(self.path, record[key])) for key in VOLUME_KINDS if key in record})
            for record in records
        )
        channels = [Channel(**channel) for channel in records[0].get("channels", ())]
        with self._output.writing(files[0]) as partial:
            sample_sheet(samples, label_names, channels).save(partial)

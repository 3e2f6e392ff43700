"""Where a run's scans are, so that its samples can be checked against them later. It is private to the run."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from monai_gen import distributed
from monai_gen.data.cases import DataList
from monai_gen.data.io.sources import read_data_list
from monai_gen.data.patients import is_patient_column
from monai_gen.data.training.dataset import TrainingData
from monai_gen.errors import UserError
from monai_gen.utils.files import read_json
from monai_gen.utils.output_folder import OutputFolder

_LIST = TypeAdapter(DataList)


def write_scan_record(data: TrainingData, output_dir: Path) -> None:
    cases = []
    for case in data.cases:
        ids = {column: str(value) for column, value in case.fields.items() if is_patient_column(column)}
        cases.append(replace(case, fields={"patient": data.patients[case.name], **ids}))
    if distributed.is_main():
        listed = DataList(cases, data.label_names, channels=data.intensity.channels)
        OutputFolder(output_dir, keep_aside=True).write_bytes("records/scans.json", _LIST.dump_json(listed, indent=2))


def scans_of_run(output_dir: Path) -> DataList | None:
    """The run's cases whose scans are still there, or None if there are none or the records do not tell."""
    with suppress(UserError, ValidationError, OSError):
        path = output_dir / "records" / "scans.json"
        listed = _LIST.validate_json(path.read_bytes()) if path.exists() else _from_settings(output_dir)
        if cases := [case for case in listed.cases if case.images and all(file.exists() for file in case.files)]:
            return replace(listed, cases=cases, problems=[])
    return None


def _from_settings(output_dir: Path) -> DataList:
    """A run from before that record has only its ``data`` setting, or its phantoms."""
    settings = read_json(output_dir / "records" / "config.json")
    source = settings.get("data") if isinstance(settings, dict) else None
    source = source or next(output_dir.glob("phantoms/*"), None)
    return read_data_list(source) if isinstance(source, str | Path) else DataList([])

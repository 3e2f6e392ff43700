"""Which scans trained a model. Whoever holds a scan could look it up here, so this stays out of the model folder."""

from pathlib import Path

from monai_gen.utils.files import content_checksum, write_json
from monai_gen.weights.manifest import CaseHashes, Manifest
from monai_gen.weights.safe_load import read_document, validated


def _record(run: Path, manifest: Manifest) -> Path:
    """It is named after all the model's weights, so no other model can take it for its own."""
    weights = content_checksum({part: stored.sha256 for part, stored in manifest.networks.items()})
    return run / "records" / "training_cases" / f"{weights[:24]}.json"


def read_cases(run: Path, manifest: Manifest) -> CaseHashes | None:
    path = _record(run, manifest)
    return validated(CaseHashes, read_document(path), source=path) if path.is_file() else None


def write_cases(run: Path, manifest: Manifest, cases: CaseHashes | None) -> None:
    """Record the scans behind the weights of ``manifest``, if they are known."""
    if cases is not None and cases != read_cases(run, manifest):
        write_json(_record(run, manifest), cases.model_dump())

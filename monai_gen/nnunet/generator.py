"""The model that made the samples: which real patients it may have seen, and how its run told patients apart."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_gen.data.training.split import begun_split
from monai_gen.errors import UserError
from monai_gen.nnunet.cases import CaseSet
from monai_gen.utils.files import read_json
from monai_gen.weights import ModelFolder
from monai_gen.weights.manifest import CaseHashes


@dataclass(frozen=True)
class Generator:
    """``trained_on`` is None if its training scans are not known. ``held_out`` is its run's split, by case name.

    ``other_patients`` is the user's word that it saw none of these patients, but for scans that are found to match.
    """

    trained_on: CaseHashes | None = None
    group_by: str | None = None
    held_out: Mapping[str, bool] = field(default_factory=dict)
    other_patients: bool = False

    def seen(self, real: CaseSet, patients: Mapping[str, str]) -> set[str]:
        """The patients that it was trained on, or may have been. ``patients`` is by the cases' names in the export."""
        hashes = self.trained_on or CaseHashes()
        found = [item for item in real.cases if item.scan_digest in hashes]
        seen = {patients[item.name] for item in found}
        all_found = len({item.scan_digest for item in found}) == hashes.num_scans
        if self.other_patients or (self.trained_on is not None and all_found):
            return seen
        # Any other training scan may be of these patients, in other channels or from another visit.
        sides = [(patients[item.name], self.held_out.get(item.case.name)) for item in real.cases]
        unseen = {patient for patient, side in sides if side} - {patient for patient, side in sides if side is False}
        return seen | (set(patients.values()) - unseen)


def _record(folder: Path, name: str) -> dict[str, Any]:
    path = folder / "records" / f"{name}.json"
    return read_json(path) if path.is_file() else {}


def _made(model: ModelFolder, builds_on: dict[str, str]) -> bool:
    parts = model.manifest.checksums
    shared = parts.keys() & builds_on.keys()
    return bool(shared) and all(parts[part] == builds_on[part] for part in shared)


def _model_beside(folder: Path, builds_on: dict[str, str]) -> ModelFolder | None:
    try:
        model = ModelFolder.open(folder.parent / "model")
    except UserError:
        return None
    return model if _made(model, builds_on) else None


def find_generator(samples: Path | None, *, model_dir: Path | None = None, other_patients: bool = False) -> Generator:
    """Read the records of ``model_dir``'s run, or else of the run that holds ``samples``.

    Args:
        other_patients: the generator's unknown training scans are of none of the data's patients.
    """
    folder = samples and (samples if samples.is_dir() else samples.parent).resolve()
    builds_on = _record(folder, "generate").get("builds_on", {}) if folder else {}
    model = ModelFolder.open(model_dir) if model_dir else _model_beside(folder, builds_on) if folder else None
    if model is None:
        return Generator(other_patients=other_patients)
    if builds_on and not _made(model, builds_on):
        raise UserError(
            f"The samples were made with other weights than those in {model.path}, so it cannot tell which patients "
            "their generator saw. Correct model_dir, or generate the samples again."
        )
    run_dir = model.path.parent
    group_by = _record(run_dir, "config").get("group_by")
    is_plain = isinstance(group_by, str) and not group_by.startswith(("$", "@", "<"))
    trained_on = model.training_cases
    # A model without training scans was copied here, so the run beside it is not its own.
    held_out = {} if trained_on is None else begun_split(run_dir)
    return Generator(trained_on, group_by if is_plain else None, held_out, other_patients)

"""The model that made the samples: which real scans it saw, and how its run told patients apart."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_gen.errors import UserError
from monai_gen.files import read_json
from monai_gen.weights import ModelFolder
from monai_gen.weights.manifest import CaseHashes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Generator:
    """``trained_on`` is None if the model was not found, or does not list its training scans."""

    trained_on: CaseHashes | None = None
    group_by: str | None = None


def _record(folder: Path, name: str) -> dict[str, Any]:
    path = folder / "records" / f"{name}.json"
    return read_json(path) if path.is_file() else {}


def _made(model: ModelFolder, builds_on: dict[str, str]) -> bool:
    networks = model.manifest.networks
    shared = networks.keys() & builds_on.keys()
    return bool(shared) and all(networks[part].sha256 == builds_on[part] for part in shared)


def _recorded_model(folder: Path) -> ModelFolder | None:
    """The one beside the samples, or where generate.yaml found it, if its checksums are those in their record."""
    for path in filter(None, (folder.parent / "model", _record(folder, "config").get("model_dir"))):
        try:
            model = ModelFolder.open(path)
        except UserError:
            continue
        if _made(model, _record(folder, "generate").get("builds_on", {})):
            return model
    return None


def find_generator(samples: Path | None, *, model_dir: Path | None = None) -> Generator:
    """Read the manifest of ``model_dir``, or else of the model that the records of ``samples`` lead to."""
    folder = samples and (samples if samples.is_dir() else samples.parent).resolve()
    model = ModelFolder.open(model_dir) if model_dir else _recorded_model(folder) if folder else None
    if model is None:
        return Generator()
    builds_on = _record(folder, "generate").get("builds_on") if folder else None
    if builds_on and not _made(model, builds_on):
        logger.warning("The samples were made with other weights than those in %s. Check model_dir.", model.path)
    group_by = _record(model.path.parent, "config").get("group_by")
    is_plain = isinstance(group_by, str) and not group_by.startswith(("$", "@", "<"))
    return Generator(model.training_cases, group_by if is_plain else None)

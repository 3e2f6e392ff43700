"""Copying a model into a folder that the user names."""

import logging
import shutil
from pathlib import Path

from monai_gen.errors import UserError
from monai_gen.utils.files import file_checksum, json_bytes, path_inside
from monai_gen.utils.output_folder import OutputFolder
from monai_gen.weights.model_folder import ModelFolder

logger = logging.getLogger(__name__)

_MANIFEST = "manifest.json"


def save_model(model: ModelFolder, path: Path) -> None:
    """A model that was saved there before moves to ``NAME_superseded``, so that it is not shared with the folder."""
    path = path.expanduser().resolve()
    if path.is_file():
        raise UserError(f"{path} is a file, and a model is saved as a folder. Choose another name.")
    if any(ModelFolder(path / name).exists for name in ("model", "models")):
        raise UserError(f"{path} is a run or a bundle, with a model of its own. Choose another folder.")
    output, earlier, manifest = OutputFolder(path), ModelFolder(path), model.manifest
    files, content = _files_of(model), json_bytes(manifest.model_dump(mode="json"))
    with output.turn():
        is_same = earlier.exists and (path / _MANIFEST).read_bytes() == content
        output.check([] if is_same else [_MANIFEST, *files])
        replaced = _files_of(earlier) if earlier.exists and not is_same else set()
        if replaced:
            kept = path.with_name(f"{path.name}_superseded") / f"model-{file_checksum(path / _MANIFEST)[:12]}"
            if not kept.exists():
                earlier.copy_to(kept)
            logger.warning("%s had another model, which is kept in %s", path, kept)
        for file in files:
            with output.writing(file) as copy:
                shutil.copyfile(path_inside(model.path, file), copy)
        output.write_bytes(_MANIFEST, content)
        for file in replaced - files:
            output.remove(file)


def _files_of(model: ModelFolder) -> set[str]:
    return {stored.file for stored in model.manifest.networks.values()}

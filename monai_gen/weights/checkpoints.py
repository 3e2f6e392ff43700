"""A stage's checkpoints: written whole, checked when read, and pruned last."""

import logging
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from monai_gen.errors import UserError
from monai_gen.utils.files import atomic_path, check_format_version, move_aside
from monai_gen.weights.safe_load import load_torch_file

logger = logging.getLogger(__name__)

CHECKPOINT_FORMAT_VERSION = 1


class CheckpointFolder:
    """Files named ``step_N.pt``, of which the newest ``keep`` stay. One that the user has changed always stays."""

    def __init__(self, path: Path | str, *, keep: int = 2) -> None:
        self.path, self.keep = Path(path), keep

    def files(self) -> list[Path]:
        """The oldest first. A copy under another name, such as ``step_best.pt``, is the user's."""
        return sorted(path for path in self.path.glob("step_*.pt") if re.fullmatch(r"step_\d{9}", path.stem))

    def save(self, step: int, state: dict[str, Any]) -> Path:
        path = self.path / f"step_{step:09d}.pt"
        with atomic_path(path) as partial:
            with partial.open("wb") as stream:
                torch.save({"format_version": CHECKPOINT_FORMAT_VERSION, "state": state}, stream)
            with zipfile.ZipFile(partial, "a") as archive:
                archive.comment = _mark(path)
            if not _is_ours(path):
                move_aside(path, self.path / "superseded" / path.name)
        for old in filter(_is_ours, self.files()[: -self.keep]):
            old.unlink()
        return path

    def newest_sound_file(self) -> Path | None:
        """The newest checkpoint that reads back whole. Newer ones are renamed ``*.damaged``, with a warning."""
        damaged: list[Path] = []
        for path in reversed(self.files()):
            if _is_whole(path):
                for newer in damaged:
                    logger.warning("%s is damaged. Resuming from %s, the one before it.", newer, path.name)
                    move_aside(newer, newer.with_suffix(".damaged"))
                return path
            damaged.append(path)
        if damaged:
            raise UserError(f"Every checkpoint in {self.path} is damaged. Restore one, or remove them to start again.")
        return None

    @staticmethod
    def read(path: Path) -> dict[str, Any]:
        content = load_torch_file(path)
        version = content.get("format_version") if isinstance(content, dict) else None
        check_format_version(path, version, CHECKPOINT_FORMAT_VERSION)
        return content["state"]


def _mark(path: Path) -> bytes:
    """The archive's comment. A file that was saved again or renamed lacks it, and no weights are read to see that."""
    return f"monai_gen {path.name}".encode()


def _is_ours(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _mark(path)
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


def _is_whole(path: Path) -> bool:
    # torch.load does not test the archive's checksums, so it would read changed bytes as weights.
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return False

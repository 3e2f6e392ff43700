"""The data set's folder. It has a ``dataset.json`` only while it is whole."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from monai_gen.data.io.formats import write_volume
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError
from monai_gen.utils.files import (
    array_checksum,
    content_checksum,
    file_checksum,
    move_aside,
    read_json,
    remove_partial_files,
    write_json,
)
from monai_gen.utils.output_folder import BOOKKEEPING, OutputFolder

logger = logging.getLogger(__name__)

_TRAINING_FOLDERS = ("imagesTr", "labelsTr")
_VOLUME_FOLDERS = (*_TRAINING_FOLDERS, "imagesTs")
_DESCRIPTIONS = ("dataset.json", "splits_final.json", "provenance.json")


class DatasetFolder:
    """Writes what has changed, and removes what an earlier export wrote and this one does not.

    It refuses to start if a foreign or edited file is in the way, or lies where nnU-Net would train on it.
    """

    def __init__(self, path: Path | str) -> None:
        self.path, self._output = Path(path), OutputFolder(path)
        self._earlier_list = self.path / "records" / "exported_files.json"

    def _volumes(self, folders: Collection[str]) -> list[str]:
        return [f"{name}/{path.name}" for name in folders for path in sorted(self.path.glob(f"{name}/[!.]*"))]

    @contextmanager
    def rewriting(self, files: Collection[str], *, inputs: Collection[Path]) -> Iterator[None]:
        """Hold the folder for a block that writes ``files`` from ``inputs``, and ends with ``describe``."""
        own = {(self.path / name).resolve() for name in _VOLUME_FOLDERS}
        for path in (path for path in inputs if path.resolve().parent in own):
            raise UserError(f"{path} is an input, and lies in output_dir. Choose a new output_dir.")
        # The folder's own lock is for one thread, and several write here.
        with FileLock(self.path / BOOKKEEPING / "export.lock"):
            volumes = sorted({*files, *self._volumes(_TRAINING_FOLDERS)})
            if self._earlier_list.exists():
                self._take_over_earlier_release(volumes)
            self._output.check([*_DESCRIPTIONS, *volumes])
            remove_partial_files(self.path)
            for file in (*_DESCRIPTIONS, *set(self._volumes(_VOLUME_FOLDERS)).difference(files)):
                self._output.remove(file)
                self._note(file).unlink(missing_ok=True)
            yield

    def _take_over_earlier_release(self, needed: Collection[str]) -> None:
        """Its records prove which volumes are unchanged. Nothing proves that of the descriptions, so they are kept."""
        records = {file: self.path / "records" / f"{file}.json" for file in self._volumes(_VOLUME_FOLDERS)}
        for file, record in records.items():
            with suppress(UserError):
                if file_checksum(self.path / file) in read_json(record):
                    self._output.adopt(file)
        self._output.check(needed)
        history = self.path / "superseded"
        logger.warning("An earlier release wrote this folder. Its descriptions and folds move to %s", history)
        for path in (*(self.path / name for name in _DESCRIPTIONS), *records.values(), self._earlier_list):
            move_aside(path, history / path.relative_to(self.path))

    def _note(self, file: str) -> Path:
        return self.path / BOOKKEEPING / "volumes" / f"{file}.json"

    def write(self, file: str, volume: Volume, **header: Any) -> None:
        """``header`` is for ``write_volume``. A file that already holds this volume is left as it is."""
        path, note = self.path / file, self._note(file)
        content = content_checksum(array_checksum(volume.array), volume.array.dtype, volume.affine.tolist(), header)
        if not (path.exists() and note.exists() and read_json(note) == [content, file_checksum(path)]):
            with self._output.writing(file) as partial:
                write_volume(partial, volume, **header)
            write_json(note, [content, file_checksum(path)])

    def describe(self, *, dataset: Mapping[str, Any], splits: list[Any], provenance: Mapping[str, Any]) -> None:
        """``dataset.json`` comes last, so that nnU-Net never takes a folder without its folds."""
        for name, content in zip(reversed(_DESCRIPTIONS), (provenance, splits, dataset), strict=True):
            self._output.write_json(name, content)

"""The data set's folder. It has a ``dataset.json`` only while it is whole."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from monai_gen.data.io.formats import write_volume
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, brief
from monai_gen.files import (
    array_checksum,
    content_checksum,
    file_checksum,
    path_inside,
    read_json,
    remove_partial_files,
    write_json,
)

_VOLUME_FOLDERS = ("imagesTr", "labelsTr", "imagesTs")
_DESCRIPTIONS = ("dataset.json", "splits_final.json", "provenance.json")


class DatasetFolder:
    """Writes what has changed, and removes what an earlier export wrote and this one does not.

    It refuses a folder that holds another data set, and changes no file that it did not write.
    """

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self._list = self.path / "records" / "exported_files.json"
        self._refuse_foreign_files()

    def _own_files(self) -> set[str]:
        return set(read_json(self._list)) if self._list.exists() else set()

    def _refuse_foreign_files(self) -> None:
        found = {f"{name}/{path.name}" for name in _VOLUME_FOLDERS for path in self.path.glob(f"{name}/[!.]*")}
        found |= {name for name in _DESCRIPTIONS if (self.path / name).exists()}
        if foreign := sorted(found - self._own_files()):
            raise UserError(
                f"{self.path} holds files that this config did not write: {brief(foreign, 5)}. Choose a new "
                "output_dir, or move them away."
            )

    def _record(self, file: str) -> Path:
        return path_inside(self.path, f"records/{file}.json")

    @contextmanager
    def rewriting(self, files: Collection[str], *, inputs: Collection[Path]) -> Iterator[None]:
        """Lock the folder for a block that writes ``files`` from ``inputs``, and ends with ``describe``."""
        own = {(self.path / name).resolve() for name in _VOLUME_FOLDERS}
        for path in (path for path in inputs if path.resolve().parent in own):
            raise UserError(f"{path} is an input, and lies in output_dir. Choose a new output_dir.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Wait for it, or choose a new output_dir.") from None
        with lock:
            remove_partial_files(self.path)
            for file in (*_DESCRIPTIONS, *self._own_files().difference(files)):
                path_inside(self.path, file).unlink(missing_ok=True)
                self._record(file).unlink(missing_ok=True)
            write_json(self._list, sorted({*files, *_DESCRIPTIONS}))
            yield

    def write(self, file: str, volume: Volume, **header: bool) -> None:
        """``header`` is for ``write_volume``. A file that already holds this volume is left as it is."""
        path, record = self.path / file, self._record(file)
        content = content_checksum(array_checksum(volume.array), volume.array.dtype, volume.affine.tolist(), header)
        if not (path.exists() and record.exists() and read_json(record) == [content, file_checksum(path)]):
            write_volume(path, volume, **header)
            write_json(record, [content, file_checksum(path)])

    def describe(self, *, dataset: Mapping[str, Any], splits: list[Any], provenance: Mapping[str, Any]) -> None:
        """``dataset.json`` comes last, so that nnU-Net never takes a folder without its folds."""
        for name, content in zip(reversed(_DESCRIPTIONS), (provenance, splits, dataset), strict=True):
            write_json(self.path / name, content)

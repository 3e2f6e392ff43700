"""The one rule for a user's folders: only a file that this package wrote, and that is unchanged, is replaced."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from monai_gen.errors import UserError, raise_problems
from monai_gen.utils.files import atomic_path, file_checksum, json_bytes, move_aside

logger = logging.getLogger(__name__)

BOOKKEEPING = ".monai_gen"


class OutputFolder:
    """A folder that the user may also keep files in. It notes the checksum of each file that is written through it.

    Paths are relative to the folder, or absolute and inside it.

    Args:
        path: the folder, which is made on the first write.
        keep_aside: move a foreign or edited file to ``superseded/`` when it is in the way. The default refuses to
            write. It suits results that come at the end of long work, such as a report.
    """

    def __init__(self, path: Path | str, *, keep_aside: bool = False) -> None:
        self.path, self.keep_aside = Path(path).absolute(), keep_aside
        self._ledger = self.path / BOOKKEEPING / "written.jsonl"
        self._lock = FileLock(self._ledger.with_name("lock"))
        self._checksums: dict[str, set[str]] = defaultdict(set)
        self._bytes_read = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,), {"keep_aside": self.keep_aside}

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Make other writers wait. It can be nested on one instance."""
        self._ledger.parent.mkdir(parents=True, exist_ok=True)
        with self._lock:
            yield

    def has_written(self, path: Path | str) -> bool:
        """Whether a file of this name was ever written through this class."""
        self._read_ledger()
        return self._name(self.path / path) in self._checksums

    def is_ours(self, path: Path | str) -> bool:
        """Whether this is a file that was written through this class, and is unchanged."""
        path = self.path / path
        is_file = path.is_file() and not path.is_symlink()
        return is_file and self.has_written(path) and file_checksum(path) in self._checksums[self._name(path)]

    def foreign(self, paths: Iterable[Path | str]) -> list[Path]:
        """The files among these, and under those that are folders, that may not be replaced or deleted."""
        return [file for path in paths for file in _files_at(self.path / path) if not self.is_ours(file)]

    def check(self, paths: Iterable[Path | str]) -> None:
        """Refuse now, before any work, if writing these files or folders would be refused."""
        raise_problems(
            "These files are in the way, and monai_gen did not write them or they have changed since. Move them, or "
            "choose another folder:",
            [str(file) for file in self.foreign(paths)],
        )

    @contextmanager
    def writing(self, path: Path | str) -> Iterator[Path]:
        """Yield a hidden name to write one file to. On success that file becomes ``path``."""
        path = self.path / path
        self._name(path)
        with ExitStack() as until_renamed, atomic_path(path) as partial:
            yield partial
            checksum = file_checksum(partial)
            until_renamed.enter_context(self.turn())
            if not (path.is_file() and file_checksum(path) == checksum):
                self._make_way(path)
            # Noted before the rename, so that a kill leaves no file of ours that looks foreign.
            self._note(path, checksum)

    def write_bytes(self, path: Path | str, content: bytes) -> None:
        with self.writing(path) as partial:
            partial.write_bytes(content)

    def write_json(self, path: Path | str, content: Any) -> None:
        self.write_bytes(path, json_bytes(content))

    def adopt(self, path: Path | str) -> None:
        """Count a file as ours, where the package has written it in another way or an older record proves that."""
        with self.turn():
            self._note(self.path / path, file_checksum(self.path / path))

    def remove(self, path: Path | str) -> list[Path]:
        """Delete our files at or under ``path``, and the folders that this empties. Returns the files that stay."""
        path = self.path / path
        with self.turn():
            for file in filter(self.is_ours, _files_at(path)):
                file.unlink()
                for folder in (parent for parent in file.parents if parent.is_relative_to(path)):
                    with suppress(OSError):
                        folder.rmdir()
            return _files_at(path)

    def _make_way(self, path: Path) -> None:
        if not self.keep_aside:
            self.check([path])
        elif self.foreign([path]):
            history = self.path / "superseded" / "edited"
            logger.warning("%s is not as monai_gen wrote it, so it moves to %s", path, history)
            move_aside(path, history / self._name(path))

    def _name(self, path: Path) -> str:
        if not path.is_relative_to(self.path) or ".." in path.relative_to(self.path).parts:
            raise UserError(f"{path} lies outside {self.path}, so it is not written or deleted.")
        return path.relative_to(self.path).as_posix()

    def _note(self, path: Path, checksum: str) -> None:
        # The line break comes first, so that a line that a kill cut short spoils no later one.
        with self._ledger.open("a") as ledger:
            ledger.write("\n" + json.dumps([self._name(path), checksum]))

    def _read_ledger(self) -> None:
        size = self._ledger.stat().st_size if self._ledger.exists() else 0
        if size < self._bytes_read:
            self._checksums.clear()
            self._bytes_read = 0
        if size == self._bytes_read:
            return
        with self._ledger.open("rb") as ledger:
            ledger.seek(self._bytes_read)
            for line in ledger:
                with suppress(ValueError, TypeError):
                    name, checksum = json.loads(line)
                    self._checksums[name].add(checksum)
                    self._bytes_read = ledger.tell()


def _files_at(path: Path) -> list[Path]:
    found = sorted(path.rglob("*")) if path.is_dir() and not path.is_symlink() else [path]
    return [file for file in found if file.is_file() or file.is_symlink()]

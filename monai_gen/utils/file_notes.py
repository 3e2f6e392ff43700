"""What this process has found out about a folder's files, for as long as those stay untouched."""

import os
from collections.abc import Hashable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any


def _state(file: str) -> tuple[int, ...] | None:
    try:
        info = os.stat(file)
    except OSError:
        return None
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


class FileNotes:
    def __init__(self) -> None:
        self._notes: dict[Hashable, tuple[Any, dict[str, Any]]] = {}

    def note(self, key: Hashable, value: Any, files: Iterable[Path]) -> None:
        """Keep a value until one of the files, or anything under a folder among them, is touched."""
        every = (own for file in files for own in (file, *(file.rglob("*") if file.is_dir() else ())))
        self._notes[key] = value, {file: _state(file) for file in map(os.path.abspath, every)}

    def get(self, key: Hashable) -> Any:
        """None if there is no such note, or if it is out of date."""
        value, states = self._notes.get(key, (None, {}))
        return value if all(_state(file) == state for file, state in states.items()) else None


@lru_cache(maxsize=8)
def notes_on(folder: Path) -> FileNotes:
    """The same object for each use of an absolute path."""
    return FileNotes()

"""For commands that write outside a run's folder: clearing what a killed one left, and sparing one that still runs."""

import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from monai_gen.files import atomic_path

_LOCK = ".lock"


def _partials(folder: Path, pattern: str) -> list[Path]:
    return list(folder.glob(f".partial-{'?' * 8}-{pattern}"))


@contextmanager
def sole_writer(folder: Path, *patterns: str) -> Iterator[None]:
    """Wait for any other writer of ``folder``, and delete the partial copies of the files that ``patterns`` match."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        for pattern in map(Path, patterns):
            for left in _partials(folder / pattern.parent, pattern.name):
                left.unlink()
        yield


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """``atomic_path`` for a new folder. It first deletes the partial copies whose writers are gone."""
    for left in _partials(folder.parent, glob.escape(folder.name)):
        with suppress(Timeout):
            with FileLock(left / _LOCK, timeout=0):
                pass
            shutil.rmtree(left)
    with atomic_path(folder) as partial:
        partial.mkdir()
        with FileLock(partial / _LOCK):
            yield partial
        (partial / _LOCK).unlink(missing_ok=True)

"""New folders that appear whole or not at all, and clearing what a killed writer left."""

import errno
import glob
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from monai_gen.errors import UserError
from monai_gen.utils.files import atomic_path

_LOCK = ".lock"
_DISK_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def _partials(folder: Path, pattern: str) -> list[Path]:
    return list(folder.glob(f".partial-{'[0-9a-f]' * 8}-{pattern}"))


def remove_partial_copies(folder: Path, *patterns: str) -> None:
    """Delete the partial copies of the files that ``patterns`` match. The caller must hold the folder's turn."""
    for pattern in map(Path, patterns):
        for left in _partials(folder / pattern.parent, pattern.name):
            left.unlink()


def refuse_taken(folder: Path, setting: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty, and nothing is overwritten. Choose a new {setting}.")


@contextmanager
def atomic_folder(folder: Path, setting: str = "folder") -> Iterator[Path]:
    """Yield a hidden folder that becomes ``folder``, which must be new or empty. ``setting`` is its name in errors.

    The hidden folder is deleted after an error or SIGTERM, and after SIGKILL by the next call for the same ``folder``.
    """
    folder = folder.resolve()
    for left in _partials(folder.parent, glob.escape(folder.name)):
        with suppress(Timeout):
            with FileLock(left / _LOCK, timeout=0):
                pass
            shutil.rmtree(left)
    refuse_taken(folder, setting)
    try:
        with _sigterm_as_exit(), atomic_path(folder) as partial:
            partial.mkdir()
            with FileLock(partial / _LOCK):
                yield partial
            (partial / _LOCK).unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        refuse_taken(folder, setting)  # Another writer may have finished first.
        # PyTorch raises an error of its own while it handles the failed write.
        if {getattr(cause, "errno", None) for cause in (error, error.__context__)} & _DISK_FULL:
            raise UserError(
                f"The disk is full, so {folder} was not written. Free some space, or choose another {setting}."
            ) from None
        raise


@contextmanager
def _sigterm_as_exit() -> Iterator[None]:
    with ExitStack() as stack:
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            with suppress(ValueError):  # Only the main thread may set handlers.
                signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield

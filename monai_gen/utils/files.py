"""Files and folders that appear whole or not at all, and paths that stay in their folder."""

import errno
import glob
import hashlib
import json
import os
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from monai_gen.errors import UserError

_PARTIAL = f".partial-{'[0-9a-f]' * 8}-"
_LOCK = ".lock"
_SORTED_JSON = json.JSONEncoder(sort_keys=True, default=str)
_DISK_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def partial_prefix() -> str:
    """The start of the name of an unfinished file or folder, by which ``remove_partial_files`` knows it."""
    return f".partial-{uuid.uuid4().hex[:8]}-"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside ``path`` with the same suffix; on success, sync it and rename it to ``path``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(partial_prefix() + path.name)
    try:
        yield partial
        _sync(partial)
        os.replace(partial, path)
        _sync(path.parent)
    finally:
        _remove(partial)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_partial_files(folder: Path, *patterns: str) -> None:
    """Delete what killed writers left of the files that ``patterns`` match, or of any. The caller holds the lock."""
    for pattern in map(Path, patterns or ["**/*"]):
        for path in list(folder.glob(str(pattern.with_name(_PARTIAL + pattern.name)))):
            _remove(path)


def refuse_taken(folder: Path, setting: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty, and nothing is overwritten. Choose a new {setting}.")


@contextmanager
def atomic_folder(folder: Path, setting: str = "folder") -> Iterator[Path]:
    """Yield a hidden folder that becomes ``folder``, which must be new or empty. ``setting`` is its name in errors.

    The hidden folder is deleted after an error or SIGTERM, and after SIGKILL by the next call for the same ``folder``.
    """
    folder = folder.resolve()
    for left in list(folder.parent.glob(_PARTIAL + glob.escape(folder.name))):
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


def move_aside(path: Path, destination: Path) -> None:
    """Move a file or folder, if it exists, and never over another."""
    if path.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        taken = destination.exists()
        path.rename(destination.with_name(f"{time.time_ns()}-{destination.name}") if taken else destination)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2, default=str) + "\n").encode()


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json_bytes(content))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from error


def file_checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def array_checksum(array: np.ndarray) -> str:
    return content_checksum(array.shape, hashlib.sha256(np.ascontiguousarray(array).data).hexdigest())


def weights_checksum(network: Any) -> str:
    """The checksum of a PyTorch module's names and values."""
    state = network.state_dict()
    return content_checksum({key: array_checksum(value.cpu().double().numpy()) for key, value in state.items()})


def content_checksum(*parts: Any) -> str:
    """The SHA-256 of plain values, independent of the order of dictionary keys."""
    return hashlib.sha256(_SORTED_JSON.encode(parts).encode()).hexdigest()


def path_inside(folder: Path, name: str) -> Path:
    """``folder / name``, refused if the name or a link leads out of the folder."""
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"'{name}' points outside {folder}. Put the file itself, not a link, in that folder.")
    return path


def check_format_version(source: Path, found: object, supported: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{source} has no valid format version, so monai_gen did not write it.")
    if found > supported:
        raise UserError(
            f"{source} has format version {found}, and this monai_gen reads up to {supported}. Upgrade monai_gen."
        )

"""Files that appear whole or not at all, and paths that stay in their folder."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.errors import UserError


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


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left under ``folder``. The caller must hold the folder's lock."""
    for path in list(folder.rglob(f".partial-{'[0-9a-f]' * 8}-*")):
        _remove(path)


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
    """Of a PyTorch module's names and values."""
    state = network.state_dict()
    return content_checksum({key: array_checksum(value.cpu().double().numpy()) for key, value in state.items()})


def content_checksum(*parts: Any) -> str:
    """The SHA-256 of plain values, independent of the order of dictionary keys."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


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

"""A folder of tensor files, one for each key, from which a patch can be read alone."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from monai_gen.data.training.packing import packed_shape, unpacked
from monai_gen.errors import UserError
from monai_gen.utils.files import check_format_version, content_checksum, write_bytes

Key = TypeVar("Key")


class TensorFile:
    """An open safetensors file. A volume reads the same whether it is stored packed or plain."""

    def __init__(self, file: Any) -> None:
        self._file, self.names = file, file.keys()
        self.metadata: dict[str, str] = file.metadata() or {}

    def shape(self, name: str) -> list[int]:
        if name in self.names:
            return self._file.get_slice(name).get_shape()
        return packed_shape(self._file.get_slice, name)

    def read(self, name: str, start: Sequence[int] = (), size: Sequence[int] = ()) -> Tensor:
        """A whole tensor, or as much of a box as lies in its last three axes."""
        if name not in self.names:
            return unpacked(self._file.get_slice, name, start, size)
        if not size:
            return self._file.get_tensor(name).clone()
        limits = zip(start, size, self.shape(name)[-3:], strict=True)
        return self._file.get_slice(name)[..., *(slice(low, min(low + span, end)) for low, span, end in limits)].clone()


@contextmanager
def open_tensors(path: Path) -> Iterator[TensorFile]:
    try:
        with safe_open(path, "pt") as file:
            yield TensorFile(file)
    except FileNotFoundError as error:
        raise UserError(f"{path} is gone from the cache. Run again, and it is made again.") from error
    except (SafetensorError, zlib.error) as error:
        raise UserError(f"{path} is damaged. Delete it, and it is made again.") from error


class KeyedCache(Generic[Key]):
    """Files that are named after all that went into them, so that a stale one is never read.

    Args:
        maker: plain values that shape every file. With others, the cache is in another subfolder of ``folder``.
    """

    # Written into each file. A cache without one has its layout among the values of its maker.
    _version: int | None = None

    def __init__(self, folder: Path | str, *maker: object) -> None:
        self.folder = Path(folder) / content_checksum(*maker)[:12]

    def _stem(self, key: Key) -> str:
        """A file's name, with a digest of what went into this file alone."""
        raise NotImplementedError

    def path(self, key: Key) -> Path:
        return self.folder / f"{self._stem(key)}.safetensors"

    def has(self, key: Key) -> bool:
        """False for a damaged file too, so that it is made again."""
        try:
            with open_tensors(self.path(key)) as file:
                version = file.metadata.get("format_version", "")
        except (OSError, UserError):
            return False
        if self._version:
            check_format_version(self.path(key), int(version) if version.isdigit() else None, self._version)
        return True

    def read(self, key: Key, name: str, start: Sequence[int] = (), size: Sequence[int] = ()) -> Tensor:
        """A whole tensor, or as much of a box as lies in its spatial axes."""
        with open_tensors(self.path(key)) as file:
            return file.read(name, start, size)

    def _write(self, key: Key, tensors: Mapping[str, Tensor], **metadata: str) -> None:
        metadata |= {"format_version": str(self._version)} if self._version else {}
        content = {name: tensor.contiguous() for name, tensor in tensors.items()}
        write_bytes(self.path(key), save(content, metadata or None))

"""Volumes compressed without loss, in blocks, so that a patch is read without the rest.

A packed volume is a few named tensors, which a safetensors file holds. A scaled scan has no more distinct values than
its file had, so a channel is stored as places in a table of its values wherever that table is short.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Gives the part of a stored tensor that a slice asks for.
Reader = Callable[[str], Any]

_DTYPES = ("float32", "uint8", "int16", "bool", "int32", "int64", "float16", "float64")
_BLOCKS = {3: (32, 32, 32), 2: (128, 128, 1)}
_MAX_TABLE = 2**16
# Small steps either way then leave the high byte at 0.
_STEP_OFFSET = 128


def packed(key: str, volume: np.ndarray, *, spatial_dims: int = 3) -> dict[str, Tensor]:
    """The tensors that stand for a (C, X, Y, Z) array. In 2D, a block lies within one slice."""
    block = _BLOCKS[spatial_dims]
    tensors = {f"{key}/layout": torch.tensor([_DTYPES.index(volume.dtype.name), *volume.shape, *block])}
    for number, channel in enumerate(volume.view(f"u{volume.itemsize}")):
        table = _table(channel)
        pieces = [_deflated(channel[box], table) for box in _blocks(channel.shape, block)]
        tensors[f"{key}/{number}/table"] = torch.from_numpy(table.view(np.uint8))
        tensors[f"{key}/{number}/offsets"] = torch.tensor([0, *itertools.accumulate(map(len, pieces))])
        tensors[f"{key}/{number}/blocks"] = torch.frombuffer(bytearray().join(pieces), dtype=torch.uint8)
    return tensors


def packed_shape(read: Reader, key: str) -> list[int]:
    """(C, X, Y, Z)."""
    return read(f"{key}/layout")[:].tolist()[1:5]


def unpacked(read: Reader, key: str, start: Sequence[int] = (), size: Sequence[int] = ()) -> Tensor:
    """The whole (C, X, Y, Z) volume, or as much of a box as lies in it. Damaged blocks raise ``zlib.error``."""
    kind, channels, *sizes = read(f"{key}/layout")[:].tolist()
    shape, block = np.array(sizes[:3]), np.array(sizes[3:])
    low = np.minimum(start, shape) if size else 0 * shape
    high = np.minimum(low + size, shape) if size else shape
    result = np.empty((channels, *high - low), _DTYPES[kind])
    counts = (-(-shape // block)).tolist()
    overlaps = [list(_overlaps(*map(int, axis))) for axis in zip(low, high, block, shape, strict=True)]
    for number, channel in enumerate(result.view(f"u{result.itemsize}")):
        table = read(f"{key}/{number}/table")[:].numpy().view(channel.dtype)
        offsets, blocks = read(f"{key}/{number}/offsets")[:].numpy(), read(f"{key}/{number}/blocks")
        for parts in itertools.product(*overlaps):
            (x, y, z), extent, source, target = zip(*parts, strict=True)
            index = (x * counts[1] + y) * counts[2] + z
            codes = _inflated(blocks[int(offsets[index]) : int(offsets[index + 1])].numpy(), extent)[source]
            channel[target] = table.take(codes) if len(table) > 1 else codes
    return torch.from_numpy(result)


def rounded(values: np.ndarray, step: float) -> np.ndarray:
    """To multiples of ``step``, which pack well. For values whose last bits mean nothing."""
    result = np.divide(values, step, dtype=np.float32)
    return np.multiply(np.rint(result, out=result), step, out=result)


def _blocks(shape: Sequence[int], block: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    axes = zip(shape, block, strict=True)
    return itertools.product(*([slice(low, low + side) for low in range(0, size, side)] for size, side in axes))


def _overlaps(low: int, high: int, side: int, size: int) -> Iterator[tuple[int, int, slice, slice]]:
    """Along an axis, for each block in a range: its number and length, and their overlap in each one's own places."""
    for first in range(low // side * side, high, side):
        begin, end = max(first, low), min(first + side, high)
        yield first // side, min(side, size - first), slice(begin - first, end - first), slice(begin - low, end - low)


def _table(bits: np.ndarray) -> np.ndarray:
    """The sorted bit patterns of a channel. It is one zero where a table would save nothing."""
    table, none = np.empty(0, bits.dtype), np.zeros(1, bits.dtype)
    if bits.itemsize <= 2:
        return none
    for slab in np.array_split(bits, -(-bits.size // 2**22)):
        ordered = np.sort(np.concatenate([table, slab.ravel()]))
        table = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        if len(table) > min(_MAX_TABLE, bits.size // 4):
            return none
    return table


def _deflated(bits: np.ndarray, table: np.ndarray) -> bytes:
    """Values in runs, as in a mask, are compressed as they are, and others as the steps between neighbours."""
    codes = bits.ravel()
    if len(table) > 1:
        codes = table.searchsorted(codes).astype(np.min_scalar_type(len(table) - 1))
    steps = np.diff(codes, prepend=codes.dtype.type(0))
    if stepped := np.count_nonzero(steps) > len(codes) // 4:
        codes = steps + codes.dtype.type(_STEP_OFFSET)
    return zlib.compress(bytes([int(stepped)]) + codes.view(np.uint8).reshape(len(codes), -1).T.tobytes(), 1)


def _inflated(piece: np.ndarray, extent: Sequence[int]) -> np.ndarray:
    content = np.frombuffer(zlib.decompress(piece.data), np.uint8)
    planes = content[1:].reshape(-1, *extent)
    codes = np.stack(list(planes), axis=-1).view(f"u{len(planes)}")
    if content[0]:
        codes = np.cumsum(codes - codes.dtype.type(_STEP_OFFSET), dtype=codes.dtype)
    return codes.reshape(extent)

"""Attention on a grid, at a cost that grows in proportion to the grid."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_gen.utils.devices import without_cudnn_attention

HEAD_WIDTH = 32
# Neighbouring windows start at most this share of a window apart, so that no token is used from a window's rim.
_WINDOW_STEP = 0.75
# The fastest and slowest rotation, in radians for each token along an axis.
_FASTEST, _SLOWEST = math.pi / 2, math.pi / 32


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each is (B, tokens, heads, HEAD_WIDTH), and so is the result."""
    with without_cudnn_attention():
        query, key, value = (part.transpose(1, 2).to(value.dtype) for part in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2)


def rotated(heads: Tensor, size: Sequence[int]) -> Tensor:
    """Turn pairs of channels of (B, *size, heads, HEAD_WIDTH) by their place, so that attention sees only offsets.

    What is learnt on patches then holds anywhere in a larger volume.
    """
    pairs, device = HEAD_WIDTH // 2, heads.device
    rates = 10 ** torch.linspace(math.log10(_FASTEST), math.log10(_SLOWEST), -(-pairs // len(size)), device=device)
    places = torch.stack(torch.meshgrid(*(torch.arange(side, device=device) for side in size), indexing="ij"), dim=-1)
    angles = (rates[:, None] * places[..., None, :]).flatten(-2)[..., None, :pairs]
    first, second = heads.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


def _windows_along(side: int, window: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The places in each window, one window after another, and where in that list each place is most central."""
    count = math.ceil((side - window) / (_WINDOW_STEP * window)) + 1
    starts = torch.arange(count, device=device) * (side - window) // (count - 1)
    offsets = torch.arange(side, device=device)[:, None] - starts
    nearest = (2 * offsets - (window - 1)).abs().argmin(1, keepdim=True)
    places = starts[:, None] + torch.arange(window, device=device)
    return places.flatten(), (nearest * window + offsets.gather(1, nearest)).flatten()


def attend_in_windows(query: Tensor, key: Tensor, value: Tensor, window: int, axis: int = 1) -> Tensor:
    """Attention on (B, *size, heads, HEAD_WIDTH), in overlapping windows of at most ``window`` along each axis."""
    if axis == query.ndim - 2:
        return attend(*(part.flatten(1, -3) for part in (query, key, value))).reshape(value.shape)
    if query.shape[axis] <= window:
        return attend_in_windows(query, key, value, window, axis + 1)
    places, central = _windows_along(query.shape[axis], window, query.device)
    query, key, value = (
        part.index_select(axis, places).unflatten(axis, (-1, window)).movedim(axis, 1).flatten(0, 1)
        for part in (query, key, value)
    )
    attended = attend_in_windows(query, key, value, window, axis + 1).unflatten(0, (-1, len(places) // window))
    return attended.movedim(1, axis).flatten(axis, axis + 1).index_select(axis, central)

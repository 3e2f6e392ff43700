"""A convolution after upsampling, with a quarter of the arithmetic.

Mixing channels commutes with upsampling. So along Y and Z each of the kernel's nine taps is applied on the coarse grid,
and its result is then upsampled, shifted and summed. That changes only the rounding.
"""

import torch
from torch import Tensor

from monai_gen.inferers.streaming.layers import Layer
from monai_gen.networks.tuning.convolutions import convolve

# The sums cost as much for few input channels as for many, and eat up the saving in a narrow layer.
_MIN_CHANNELS = 64
# Of the coarse voxel that a fine one lies in. The rest is from the neighbour on its side, or at an edge from itself.
_OWN_WEIGHT = {"nearest": 1.0, "trilinear": 0.75}
_TAP_VALUES = 2**21


def is_worth_folding(layer: Layer, dtype: torch.dtype) -> bool:
    """Folding is only for float32, since a sum of rounded taps would lose precision that one convolution keeps."""
    conv = layer.conv
    plain = (conv.kernel_size[0], conv.stride[0], conv.padding[0], layer.norm) == (3, 1, 1, None)
    fits = layer.upsample in _OWN_WEIGHT and plain and conv.in_channels >= _MIN_CHANNELS
    return fits and dtype == torch.float32


def tap_kernel(weight: Tensor) -> Tensor:
    """(out, in, 3, 3, 3) as (9 * out, in, 3, 1, 1): a convolution along X for each tap along Y and Z."""
    return weight.permute(3, 4, 0, 1, 2).flatten(0, 2)[..., None, None].contiguous(memory_format=torch.channels_last_3d)


def folded_convolution(window: Tensor, taps: Tensor, bias: Tensor | None, mode: str) -> Tensor:
    """(planes + 2, Y, Z, in), upsampled along X only, to (planes, 2Y, 2Z, out). ``taps`` is from ``tap_kernel``."""
    planes, height, width, channels = len(window) - 2, *window.shape[1:3], len(taps) // 9
    output = window.new_empty(planes, 2 * height, 2 * width, channels)
    output[:] = 0 if bias is None else bias
    # The taps' results are over twice the size of the output, so they are made for a few planes at a time.
    together = max(_TAP_VALUES // (height * width * len(taps)), 1)
    for start in range(0, planes, together):
        part = window[None, start : start + together + 2].movedim(-1, 1)
        mixed = convolve(part, taps, None, (1, 1, 1), (0, 0, 0))[0].movedim(0, -1).unflatten(-1, (3, 3, channels))
        rows = mixed.new_zeros(len(mixed), 2 * height, width, 3, channels)
        _add_upsampled(rows, mixed, 1, _OWN_WEIGHT[mode])
        _add_upsampled(output[start : start + together], rows, 2, _OWN_WEIGHT[mode])
    return output


def _add_upsampled(total: Tensor, taps: Tensor, axis: int, own_weight: float) -> None:
    """Add each of the three taps in axis 3, upsampled along ``axis`` and read at its offset, with zeros beyond."""
    total, size = total.movedim(axis, 0), taps.shape[axis]
    for offset, tap in zip((-1, 0, 1), taps.unbind(3), strict=True):
        tap = tap.movedim(axis, 0)
        for phase, side in ((0, -1), (1, 1)):
            # Coarse voxel i gives the fine voxel 2i + phase, which this tap carries to 2i + phase - offset.
            shift = phase - offset
            low, high = int(shift < 0), size - int(shift > 1)
            target = total[2 * low + shift :: 2][: high - low]
            target.add_(tap[low:high], alpha=own_weight)
            if own_weight < 1:
                first, last = max(low, -side), min(high, size - side)
                target[first - low : last - low].add_(tap[first + side : last + side], alpha=1 - own_weight)
                if low <= (edge := 0 if side < 0 else size - 1) < high:
                    target[edge - low].add_(tap[edge], alpha=1 - own_weight)

"""One layer on an accelerator, a slab of planes at a time, without ever waiting for the device."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_gen.inferers.streaming.layers import Layer
from monai_gen.inferers.streaming.slabs import as_batch, as_slab
from monai_gen.utils.compiling import compiled

Read = Callable[[int, int], list[Tensor]]


def plane_moments(slab: Tensor) -> Tensor:
    """(2, planes, channels): each plane's variance and mean, so that the totals do not depend on the slab size."""
    return torch.stack(torch.var_mean(slab.float(), dim=(1, 2), correction=0))


def _activate(out: Tensor, piece: Tensor, gain: Tensor, offset: Tensor) -> None:
    """Compiled, this is one pass over the values."""
    out.copy_(F.silu(torch.addcmul(offset, piece, gain)))


def norm_affine(norm: nn.GroupNorm, moments: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The gain and offset of each channel. Every sum is of centred values, so float32 is accurate enough."""
    variances, means = torch.cat(list(moments), dim=1).unflatten(2, (norm.num_groups, -1))
    mean = means.mean((0, 2), keepdim=True)
    variance = (variances + (means - mean).square()).mean((0, 2), keepdim=True)
    gain, mean = (values[0].expand(means.shape[1:]).flatten() for values in ((variance + norm.eps).rsqrt(), mean))
    if not norm.affine:
        return gain, -mean * gain
    gain = gain * norm.weight.float()
    return gain, norm.bias.float() - mean * gain


def layout_of(layers: Sequence[Layer]) -> torch.memory_format:
    """Slabs follow the weights: contiguous as in stock MONAI, unless the caller has made them channels-last."""
    contiguous = all(layer.conv.weight.is_contiguous() for layer in layers)
    return torch.contiguous_format if contiguous else torch.channels_last_3d


class DeviceLayer:
    """Computes ranges of a layer's output planes, in order. Slabs are (planes, Y, Z, channels) in either layout.

    Args:
        source, skip: give planes of the layer's input, of ``depth`` planes, and of its shortcut's.
        affine: its GroupNorm, as a gain and an offset for each channel.
        compile: normalise and activate in one compiled kernel.
    """

    def __init__(
        self,
        layer: Layer,
        source: Read,
        skip: Read | None,
        *,
        depth: int,
        affine: tuple[Tensor, Tensor] | None,
        dtype: torch.dtype,
        layout: torch.memory_format,
        compile: bool = False,
    ) -> None:
        self._layer, self._source, self._skip, self._depth = layer, source, skip, depth
        self._affine, self._dtype, self._layout = affine, dtype, layout
        self._weights, self._fused = self._cast(layer.conv), compile and layer.silu and affine is not None
        self._shortcut = self._cast(layer.shortcut) if isinstance(layer.shortcut, nn.Conv3d) else None

    def _cast(self, conv: nn.Conv3d | nn.ConvTranspose3d) -> tuple[Tensor, Tensor | None]:
        weight = conv.weight.to(self._dtype, memory_format=self._layout)
        return weight, None if conv.bias is None else conv.bias.to(self._dtype)

    def __call__(self, start: int, stop: int) -> Tensor:
        slab = self._convolved(start, stop)
        if self._skip is not None:
            pieces = self._skip(start, stop)
            for part, piece in zip(slab.split([len(piece) for piece in pieces]), pieces, strict=True):
                part += piece if self._shortcut is None else as_slab(F.conv3d(as_batch(piece), *self._shortcut))
        return slab

    def _convolved(self, start: int, stop: int) -> Tensor:
        conv, (low, high) = self._layer.conv, self._layer.window(start, stop)
        stride, padding = conv.stride[0], int(conv.padding[0])
        if not conv.transposed:
            return as_slab(F.conv3d(self._window(low, high), *self._weights, stride, (0, padding, padding)))
        extra, first = conv.output_padding[0], start + padding - low * stride
        full = F.conv_transpose3d(
            self._window(low, high), *self._weights, stride, (0, padding, padding), (0, extra, extra)
        )
        return as_slab(full[:, :, first : first + stop - start].clone(memory_format=self._layout))

    def _window(self, low: int, high: int) -> Tensor:
        """The convolution's input as a batch of one, with zeros beyond the volume's ends."""
        start, stop = max(low, 0), min(high, self._depth * (2 if self._layer.upsample else 1))
        pieces = [self._upsampled(start, stop)] if self._layer.upsample else self._source(start, stop)
        (_, height, width, channels), edge = pieces[0].shape, self._layer.end_padding
        shape = (1, channels, high - low, height + edge, width + edge)
        batch = torch.empty(shape, dtype=self._dtype, device=pieces[0].device, memory_format=self._layout)
        window = as_slab(batch)
        for margin in (window[: start - low], window[stop - low :], window[:, height:], window[:, :, width:]):
            if margin.numel():
                margin.zero_()
        inner = window[start - low : stop - low, :height, :width]
        for part, piece in zip(inner.split([len(piece) for piece in pieces]), pieces, strict=True):
            if self._affine is None:
                part.copy_(piece)
            elif self._fused:  # Detached, they are no views, and the compiler does not look at what they are part of.
                compiled(_activate, dynamic=True)(part.detach(), piece.detach(), *self._affine)
            else:
                torch.addcmul(self._affine[1], piece, self._affine[0], out=part)
        # It leaves the zeros as they are.
        return F.silu(batch, inplace=True) if self._layer.silu and not self._fused else batch

    def _upsampled(self, start: int, stop: int) -> Tensor:
        first, last = max((start - 1) // 2, 0), min(stop // 2 + 1, self._depth)
        coarse = torch.cat([as_batch(piece) for piece in self._source(first, last)], dim=2)
        coarse = coarse.to(self._dtype).contiguous(memory_format=self._layout)
        fine = F.interpolate(coarse, scale_factor=2.0, mode=str(self._layer.upsample))
        return as_slab(fine)[start - 2 * first : stop - 2 * first]

"""One layer over a whole volume on a CPU, a slab of planes at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_gen.inferers.streaming.activations import CACHED_VALUES, Activation
from monai_gen.inferers.streaming.layers import Layer
from monai_gen.inferers.streaming.upsampling import folded_convolution, is_worth_folding, tap_kernel
from monai_gen.networks.tuning.convolutions import convolve


def as_batch(slab: Tensor) -> Tensor:
    """(planes, Y, Z, C) as a channels-last (1, C, planes, Y, Z), without a copy."""
    return slab[None].movedim(-1, 1)


def as_slab(batch: Tensor) -> Tensor:
    return batch.movedim(1, -1)[0]


class SlabPass:
    """Computes any range of a layer's output planes from the input planes that it depends on."""

    def __init__(self, layer: Layer, source: Activation, skip: Activation | None, dtype: torch.dtype) -> None:
        self.layer, self.source, self.skip, self.dtype = layer, source, skip, dtype
        self.weight, self.bias = self._parameters(layer.conv)
        self.shortcut = self._parameters(layer.shortcut) if isinstance(layer.shortcut, nn.Conv3d) else None
        self.taps = tap_kernel(self.weight) if is_worth_folding(layer, dtype) else None
        self.affine = None
        if (norm := layer.norm) is not None:
            mean, variance = source.group_statistics(norm.num_groups)
            gain = (variance + norm.eps).rsqrt() * (norm.weight.double() if norm.affine else 1)
            offset = (norm.bias.double() if norm.affine else 0) - mean * gain
            self.affine = gain.float(), offset.float()

    def _parameters(self, conv: nn.Conv3d | nn.ConvTranspose3d) -> tuple[Tensor, Tensor | None]:
        weight = conv.weight.to(self.dtype).contiguous(memory_format=torch.channels_last_3d)
        return weight, None if conv.bias is None else conv.bias.to(self.dtype)

    def slabs(self, thickness: int) -> Iterator[tuple[int, Tensor]]:
        """Each slab of the output, with the index of its first plane."""
        depth = self.layer.output_shape(self.source.shape[:1])[0]
        for start in range(0, depth, thickness):
            stop = min(start + thickness, depth)
            slab = as_slab(self._transposed(start, stop) if self.layer.conv.transposed else self._forward(start, stop))
            if self.skip is not None:
                skipped = self.skip.read(start, stop)
                if self.shortcut is not None:
                    skipped = F.linear(skipped, self.shortcut[0].flatten(1), self.shortcut[1])
                slab += skipped
            yield start, slab

    def _forward(self, start: int, stop: int) -> Tensor:
        conv, edge = self.layer.conv, self.layer.end_padding
        padding = int(conv.padding[0])
        window = self._window(*self.layer.window(start, stop))
        if self.taps is not None:
            return as_batch(folded_convolution(window, self.taps, self.bias, str(self.layer.upsample)))
        if edge:
            window = F.pad(window, (0, 0, 0, edge, 0, edge))
        return convolve(as_batch(window), self.weight, self.bias, conv.stride, (0, padding, padding))

    def _transposed(self, start: int, stop: int) -> Tensor:
        conv = self.layer.conv
        stride, padding, extra = conv.stride[0], int(conv.padding[0]), conv.output_padding[0]
        low, high = self.layer.window(start, stop)
        window = as_batch(self._window(low, high))
        full = F.conv_transpose3d(window, self.weight, self.bias, stride, (0, padding, padding), (0, extra, extra))
        first = start + padding - low * stride
        return full[:, :, first : first + stop - start]

    def _window(self, low: int, high: int) -> Tensor:
        """Planes of the convolution's input, with zeros beyond the volume's ends."""
        scale = 2 if self.layer.upsample else 1
        depth = self.source.shape[0]
        start, stop = max(low, 0), min(high, depth * scale)
        if mode := self.layer.upsample:
            first, last = max((start - 1) // 2, 0), min(stop // 2 + 1, depth)
            coarse = as_batch(self.source.read(first, last).to(self.dtype))
            factors = 2.0 if self.taps is None else (2.0, 1.0, 1.0)
            fine = as_slab(F.interpolate(coarse, scale_factor=factors, mode=mode))
            planes = fine[start - 2 * first : stop - 2 * first]
        else:
            planes = self.source.read(start, stop)
        if self.affine is None and (start, stop) == (low, high):
            return planes.to(self.dtype)
        window = torch.empty((high - low, *planes.shape[1:]), dtype=self.dtype)
        window[: start - low], window[stop - low :] = 0, 0
        inner = window[start - low : stop - low]
        if self.affine is None:
            inner.copy_(planes)
            return window
        gain, offset = self.affine
        voxels, results = planes.flatten(0, 2), inner.flatten(0, 2)
        step = CACHED_VALUES // len(gain)
        for values, result in zip(voxels.split(step), results.split(step), strict=True):
            torch.addcmul(offset, values, gain, out=result)
            if self.layer.silu:
                F.silu(result, inplace=True)
        return window

"""What a network's layers take on an accelerator, in bytes and arithmetic, worked out from shapes alone."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import nn

from monai_gen.inferers.streaming.layers import Layer

INPUT = -1
# Many CUDA and MPS kernels index with 32 bits.
_TOO_MANY_ELEMENTS = 2**31


class Geometry:
    """Activation ``i`` is the output of layer ``i``, and ``INPUT`` is the volume. Shapes are (X, Y, Z, channels).

    Args:
        shape: the input's spatial size.
        result_bytes: for each voxel of the last layer, what is left of it once it is finished.
    """

    def __init__(self, layers: Sequence[Layer], shape: Sequence[int], dtype: torch.dtype, result_bytes: int) -> None:
        self.layers, self.dtype, self.last = layers, dtype, len(layers) - 1
        self.shapes = {INPUT: (*shape, layers[0].conv.in_channels)}
        for index, layer in enumerate(layers):
            self.shapes[index] = (*layer.output_shape(self.shapes[index - 1][:3]), layer.conv.out_channels)
        self.depth = {index: size[0] for index, size in self.shapes.items()}
        self.plane_bytes = {
            index: math.prod(size[1:]) * (4 if index in (INPUT, self.last) else dtype.itemsize)
            for index, size in self.shapes.items()
        }
        self.result_plane_bytes = math.prod(self.shapes[self.last][1:3]) * result_bytes
        self.flops = [self._flops(index) for index in range(len(layers))]
        self.weight_bytes = [self._weights(index) * self.layer_dtype(index).itemsize for index in range(len(layers))]
        self._transients: dict[tuple[int, int], float] = {}

    def size(self, index: int) -> int:
        return self.depth[index] * self.plane_bytes[index]

    def layer_dtype(self, index: int) -> torch.dtype:
        """Reduced precision would round the input itself in the first layer, and band the image in the last."""
        return torch.float32 if index in (0, self.last) else self.dtype

    def is_measured(self, index: int) -> bool:
        return index < self.last and self.layers[index + 1].norm is not None

    def inputs(self, index: int) -> list[int]:
        return [index - 1] if self.layers[index].shortcut is None else [index - 1, index - 2]

    def chain(self, wanted: Collection[int], stored: Collection[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The layers to run to get the ``wanted`` activations, and the stored ones that they start from."""
        layers, sources, pending = set(), set(), list(wanted)
        while pending:
            if (index := pending.pop()) in stored:
                sources.add(index)
            elif index not in layers:
                layers.add(index)
                pending += self.inputs(index)
        return tuple(sorted(layers)), tuple(sorted(sources))

    def thickness(self, index: int, target: int, planes: int) -> int:
        """The planes of one activation that match ``planes`` of another."""
        return math.ceil(planes * self.depth[index] / self.depth[target])

    def span(self, index: int, planes: int) -> int:
        """The most planes of its input that a layer reads for so many of its output."""
        window = self._window_planes(index, planes)
        return min(window // 2 + 3 if self.layers[index].upsample else window, self.depth[index - 1])

    def overlap(self, index: int) -> int:
        """The most planes of its input that one slab shares with the next."""
        layer = self.layers[index]
        return layer.conv.kernel_size[0] // 2 + 2 if layer.upsample else layer.conv.kernel_size[0] - 1

    def transient_bytes(self, index: int, planes: int) -> float:
        """The peak while one slab is computed, measured and finished. Infinite if a tensor would be too long."""
        if (index, planes) not in self._transients:
            self._transients[index, planes] = self._transient_bytes(index, planes)
        return self._transients[index, planes]

    def _transient_bytes(self, index: int, planes: int) -> float:
        layer, (_, height, width, channels) = self.layers[index], self.shapes[index - 1]
        scale, edge, rows = 2 if layer.upsample else 1, layer.end_padding, self._window_planes(index, planes)
        window = rows * (height * scale + edge) * (width * scale + edge) * channels
        coarse = self.span(index, planes) * height * width * channels if layer.upsample else 0
        computed = rows * layer.conv.stride[0] + layer.conv.kernel_size[0] if layer.conv.transposed else planes
        output = computed * math.prod(self.shapes[index][1:])
        skip = planes * math.prod(self.shapes[index - 2][1:]) if isinstance(layer.shortcut, nn.Conv3d) else 0
        if max(window, 8 * coarse, output, skip) >= _TOO_MANY_ELEMENTS:
            return math.inf
        itemsize = self.layer_dtype(index).itemsize
        return max(
            (10 * coarse + window) * itemsize,
            2 * (window + output) * itemsize,  # cuDNN may copy both into the layout that it prefers.
            2 * (output + skip) * itemsize,
            output * (itemsize + 4) + (5 * planes * self.result_plane_bytes if index == self.last else 0),
        )

    def _window_planes(self, index: int, planes: int) -> int:
        layer = self.layers[index]
        low, high = layer.window(0, planes)
        return high - low + layer.conv.transposed  # A transposed layer's depends on where the slab starts.

    def _weights(self, index: int) -> int:
        parts = (self.layers[index].conv, self.layers[index].shortcut)
        return sum(weight.numel() for part in parts if part is not None for weight in part.parameters())

    def _flops(self, index: int) -> int:
        layer = self.layers[index]
        shortcut = layer.shortcut.weight.numel() if isinstance(layer.shortcut, nn.Conv3d) else 0
        voxels = math.prod(self.shapes[index - 1 if layer.conv.transposed else index][:3])
        return 2 * (layer.conv.weight.numel() + shortcut) * voxels

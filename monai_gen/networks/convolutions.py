"""Drop-in variants of ``nn.Conv3d`` with the same parameters and the same result."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_VOXELS = 256


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """``F.conv3d`` in the tensors' own type, through oneDNN even where a small float32 input would bypass it."""
    if input.is_cpu and input.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.mkldnn_convolution(input, weight, bias, padding, stride, (1, 1, 1), 1)
    return F.conv3d(input, weight, bias, stride, padding)


class TunedConv3d(nn.Conv3d):
    """Avoids the two slow paths of PyTorch's CPU convolution.

    In float32, a small input bypasses oneDNN. And a wide layer on few voxels spends its time rearranging its weights,
    so here it is one matrix product, for which channels-last weights are already laid out.
    """

    keeps_cast = False
    _cast: tuple[tuple, Tensor] | None = None

    def _kernel(self) -> Tensor:
        """The weight, or a frozen one's copy in autocast's type, which is renewed if the weight changes."""
        weight = self.weight
        if not self.keeps_cast or weight.requires_grad or not torch.is_autocast_enabled("cpu"):
            return weight
        dtype = torch.get_autocast_dtype("cpu")
        key = (dtype, weight.data_ptr(), weight._version)
        if self._cast is None or self._cast[0] != key:
            self._cast = key, weight.to(dtype)
        return self._cast[1]

    def forward(self, input: Tensor) -> Tensor:
        if input.device.type != "cpu" or input.ndim != 5 or not torch.backends.mkldnn.is_available():
            return super().forward(input)
        float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if input[:, 0].numel() <= min(_FEW_VOXELS, self.out_channels) * self.stride[0] ** 3:
            return self._as_product(input, float32)
        if float32:
            return convolve(input, self.weight, self.bias, self.stride, self.padding)  # type: ignore[arg-type]
        return self._conv_forward(input, self._kernel(), self.bias)

    def _as_product(self, input: Tensor, float32: bool) -> Tensor:
        sides = [side for axis in (2, 1, 0) for side in (int(self.padding[axis]),) * 2]
        patches = F.pad(input.movedim(1, -1), [0, 0, *sides])
        for axis, (size, stride) in enumerate(zip(self.kernel_size, self.stride, strict=True), start=1):
            patches = patches.unfold(axis, size, stride)
        patches, weight = patches.movedim(4, -1).flatten(4), self._kernel().movedim(1, -1).flatten(1)
        if not float32:
            return F.linear(patches.flatten(0, 3), weight, self.bias).view(*patches.shape[:4], -1).movedim(-1, 1)
        # oneDNN is up to twice as fast as BLAS. With the weights as a 1x1 convolution's image, it leaves them in place.
        product = F.conv2d(weight[None, :, None].movedim(-1, 1), patches.flatten(0, 3)[:, :, None, None])
        output = product[0, :, :, 0].contiguous().view(*patches.shape[:4], -1)
        return (output if self.bias is None else output + self.bias).movedim(-1, 1)


class Float32Conv3d(nn.Conv3d):
    """An output layer. With bf16's 8 bits it would band CT in steps of up to 8 HU."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


class Float32ConvTranspose3d(nn.ConvTranspose3d):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float(), output_size)


def is_plain(layer: nn.Module) -> bool:
    """Whether ``TunedConv3d`` can stand in for this layer."""
    if type(layer) is not nn.Conv3d:
        return False
    return (
        layer.groups == 1
        and layer.dilation == (1, 1, 1)
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )

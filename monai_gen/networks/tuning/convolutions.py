"""Drop-in variants of PyTorch's convolutions with the same parameters and the same result."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv3d_weight

from monai_gen.utils.devices import autocast
from monai_gen.utils.internals import version_of

_FEW_VOXELS = 256
_ONES = (1, 1, 1)
_CHANNELS_LAST = torch.channels_last_3d


def _may_call_onednn(input: Tensor) -> bool:
    # The compiler cannot trace mkldnn_convolution, and chooses its own kernels.
    return input.is_cpu and not torch.compiler.is_compiling() and torch.backends.mkldnn.is_available()


def _trains_on_a_thin_grid(layer: nn.Conv3d | nn.ConvTranspose3d, input: Tensor) -> bool:
    """On a grid thinner than the kernel, oneDNN's bf16 gradient of the weight reads and writes stray memory."""
    is_thin = any(side < size for side, size in zip(input.shape[-3:], layer.kernel_size, strict=True))
    return is_thin and layer.weight.requires_grad and torch.is_grad_enabled()


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """``F.conv3d`` in the tensors' own type, through oneDNN even where a small float32 input would bypass it."""
    if not (_may_call_onednn(input) and input.dtype == torch.float32):
        return F.conv3d(input, weight, bias, stride, padding)
    if len(input) == 1 and torch.is_grad_enabled():
        return _SingleVolume.apply(input, weight, bias, tuple(stride), tuple(padding))
    return torch.mkldnn_convolution(input, weight, bias, padding, stride, _ONES, 1)


class _SingleVolume(torch.autograd.Function):
    """PyTorch's float32 backward pass leaves oneDNN for a small batch of one, and is then up to 20 times as slow."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.stride, ctx.padding = stride, padding
        return torch.mkldnn_convolution(input, weight, bias, padding, stride, _ONES, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        arguments = (*ctx.saved_tensors, gradient.contiguous(memory_format=_CHANNELS_LAST), ctx.stride, ctx.padding)
        return (
            _input_gradient(*arguments) if ctx.needs_input_grad[0] else None,
            _weight_gradient(*arguments) if ctx.needs_input_grad[1] else None,
            arguments[2].movedim(1, -1).flatten(0, 3).sum(0) if ctx.needs_input_grad[2] else None,
            None,
            None,
        )


def _input_gradient(input: Tensor, weight: Tensor, gradient: Tensor, stride: Any, padding: Any) -> Tensor:
    """Without a stride, it is a forward convolution with the mirrored kernel."""
    margins = [size - 1 - pad for size, pad in zip(weight.shape[2:], padding, strict=True)]
    if stride != _ONES or min(margins) < 0:
        layout = stride, padding, _ONES, False, (0, 0, 0), 1
        return torch.ops.aten.convolution_backward(gradient, input, weight, None, *layout, (True, False, False))[0]
    mirrored = weight.transpose(0, 1).flip(2, 3, 4).contiguous(memory_format=_CHANNELS_LAST)
    return torch.mkldnn_convolution(gradient, mirrored, None, margins, _ONES, _ONES, 1)


def _weight_gradient(input: Tensor, weight: Tensor, gradient: Tensor, stride: Any, padding: Any) -> Tensor:
    """Compute it from the volume's two halves, as a batch of two. An odd plane is matched by one of zeros."""
    planes = -(-gradient.shape[2] // 2)
    span, second = (planes - 1) * stride[0] + weight.shape[2], planes * stride[0]
    volume, blank = input[0].movedim(0, -1), input.new_zeros(1, *input.shape[3:], input.shape[1])
    parts = []
    for start in (-padding[0], second - padding[0]):
        inside, before = volume[max(start, 0) : max(start + span, 0)], min(max(-start, 0), span)
        parts += [*[blank] * before, inside, *[blank] * (span - before - len(inside))]
    halves = torch.cat(parts).unflatten(0, (2, span)).movedim(-1, 1)
    gradient = gradient[0].movedim(0, -1)
    gradient = F.pad(gradient, [0] * 7 + [1]) if len(gradient) % 2 else gradient
    gradients = gradient.unflatten(0, (2, planes)).movedim(-1, 1)
    return conv3d_weight(halves, weight.shape, gradients, stride, (0, *padding[1:]))


class TunedConv3d(nn.Conv3d):
    """Avoids the two slow paths of PyTorch's CPU convolution.

    In float32, a small input bypasses oneDNN. And a wide layer on few voxels spends its time rearranging its weights,
    so here it is one matrix product, for which channels-last weights are already laid out.
    """

    keeps_cast = False
    _cast: tuple[tuple, Tensor] | None = None

    def _kernel(self) -> Tensor:
        """The weight, channels last. A frozen one's copy is in autocast's type, and is kept until it changes."""
        weight = self.weight
        if not self.keeps_cast or weight.requires_grad:
            return weight.contiguous(memory_format=_CHANNELS_LAST)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
        key = (dtype, weight.data_ptr(), version_of(weight))
        if self._cast is None or self._cast[0] != key:
            self._cast = key, weight.contiguous(memory_format=_CHANNELS_LAST).to(dtype)
        return self._cast[1]

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 5 or not _may_call_onednn(input):
            return super().forward(input)
        float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if input[:, 0].numel() <= min(_FEW_VOXELS, self.out_channels) * self.stride[0] ** 3:
            return self._as_product(input, float32)
        if not float32 and _trains_on_a_thin_grid(self, input):
            return self._as_product(input, float32)
        if float32:
            return convolve(input, self._kernel(), self.bias, self.stride, self.padding)  # type: ignore[arg-type]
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


class UpsampledConv3d(TunedConv3d):
    """A 3x3x3 layer whose input has been doubled by nearest neighbours.

    That is a transposed 4x4x4 convolution of the coarse volume, with 8/27 of the arithmetic. A frozen layer on a CPU
    computes it so, in float32 only: sums of taps would round differently in a reduced precision.
    """

    _folded: tuple[tuple, Tensor] | None = None

    def _folded_kernel(self) -> Tensor:
        key = (self.weight.data_ptr(), version_of(self.weight))
        if self._folded is None or self._folded[0] != key:
            mirrored = F.pad(self.weight.transpose(0, 1).flip(2, 3, 4), [1] * 6)
            summed = F.avg_pool3d(mirrored, 2, stride=1, divisor_override=1)
            self._folded = key, summed.contiguous(memory_format=_CHANNELS_LAST)
        return self._folded[1]

    def forward(self, input: Tensor) -> Tensor:
        frozen = self.keeps_cast and not self.weight.requires_grad and not torch.is_grad_enabled()
        float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (frozen and float32 and _may_call_onednn(input)) or input[0, 0].numel() <= _FEW_VOXELS:
            return super().forward(input)
        coarse = input[..., ::2, ::2, ::2].contiguous(memory_format=_CHANNELS_LAST)
        return F.conv_transpose3d(coarse, self._folded_kernel(), self.bias, stride=2, padding=1)


def _in_float32(device: torch.device) -> AbstractContextManager:
    # Compiled code cannot switch TF32 off. The trainer has done so around it.
    return torch.autocast(device.type, enabled=False) if torch.compiler.is_compiling() else autocast("fp32", device)


class TunedConvTranspose3d(nn.ConvTranspose3d):
    """Trains in float32 where a CPU's bf16 gradient would be wrong."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if _may_call_onednn(input) and torch.is_autocast_enabled("cpu") and _trains_on_a_thin_grid(self, input):
            with _in_float32(input.device):
                return super().forward(input.float(), output_size)
        return super().forward(input, output_size)


class Float32Conv3d(nn.Conv3d):
    """An output layer. With bf16's 8 bits it would band CT in steps of up to 8 HU."""

    def forward(self, input: Tensor) -> Tensor:
        with _in_float32(input.device):
            if input.ndim == 5 and len(input) == 1 and torch.is_grad_enabled() and _is_simple(self):
                return convolve(input.float(), self.weight, self.bias, self.stride, self.padding)  # type: ignore[arg-type]
            return super().forward(input.float())


class Float32Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        with _in_float32(input.device):
            return super().forward(input.float())


class Float32ConvTranspose2d(nn.ConvTranspose2d):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        with _in_float32(input.device):
            return super().forward(input.float(), output_size)


class Float32ConvTranspose3d(nn.ConvTranspose3d):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        with _in_float32(input.device):
            return super().forward(input.float(), output_size)


FLOAT32_LAYERS: dict[type, type[nn.Module]] = {
    nn.Conv2d: Float32Conv2d,
    nn.Conv3d: Float32Conv3d,
    nn.ConvTranspose2d: Float32ConvTranspose2d,
    nn.ConvTranspose3d: Float32ConvTranspose3d,
}


def is_plain(layer: nn.Module) -> bool:
    """Whether ``TunedConv3d`` can stand in for this layer."""
    return type(layer) is nn.Conv3d and _is_simple(layer)


def _is_simple(layer: nn.Conv3d) -> bool:
    return (
        layer.groups == 1
        and layer.dilation == (1, 1, 1)
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )

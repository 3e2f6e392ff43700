"""A MONAI autoencoder's encoder or decoder as a flat list of convolutions, each with what comes before it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from monai.apps.generation.maisi.networks import autoencoderkl_maisi as maisi
from monai.networks.blocks import Convolution, UpSample
from monai.networks.nets import autoencoderkl as plain
from torch import nn

from monai_gen.networks.autoencoders import LightDecoder
from monai_gen.networks.by_axis import FoldedAutoencoder

# The inferers fold and unfold for the second.
_AUTOENCODERS = (plain.AutoencoderKL, FoldedAutoencoder)


class NotStreamableError(Exception):
    """The message names the part that needs the whole volume."""


@dataclass(frozen=True)
class Layer:
    """``conv(upsample(activation(norm(x))))``, plus ``shortcut`` of the previous layer's input if there is one."""

    conv: nn.Conv3d | nn.ConvTranspose3d
    norm: nn.GroupNorm | None = None
    silu: bool = False
    upsample: str | None = None
    end_padding: int = 0
    shortcut: nn.Module | None = None

    def output_shape(self, shape: Iterable[int]) -> tuple[int, ...]:
        kernel, stride, padding = self.conv.kernel_size[0], self.conv.stride[0], int(self.conv.padding[0])
        if self.conv.transposed:
            return tuple((size - 1) * stride - 2 * padding + kernel + self.conv.output_padding[0] for size in shape)
        scale = 2 if self.upsample else 1
        return tuple((size * scale + 2 * padding + self.end_padding - kernel) // stride + 1 for size in shape)

    def window(self, start: int, stop: int) -> tuple[int, int]:
        """The planes of the convolution's input that give these output planes. They may lie beyond the volume."""
        kernel, stride, padding = self.conv.kernel_size[0], self.conv.stride[0], int(self.conv.padding[0])
        if self.conv.transposed:
            return (start + padding - kernel + 1) // stride, (stop - 1 + padding) // stride + 1
        return start * stride - padding, (stop - 1) * stride - padding + kernel


def _convolution(block: Any) -> Any:
    """The one convolution inside MONAI's wrappers."""
    while isinstance(block, Convolution | maisi.MaisiConvolution) and len(list(block.children())) == 1:
        (block,) = block.children()
    if not isinstance(block, nn.Conv3d | nn.ConvTranspose3d):
        raise NotStreamableError(type(block).__name__)
    cubic = all(len(set(values)) == 1 for values in (block.kernel_size, block.stride, block.padding))
    if not cubic or block.dilation != (1, 1, 1) or block.groups != 1 or block.padding_mode != "zeros":
        raise NotStreamableError(str(block))
    return block


def _block_layers(block: Any) -> list[Layer]:
    kind = type(block)
    if kind in (plain.AEKLResBlock, maisi.MaisiResBlock):
        shortcut = (
            block.nin_shortcut if isinstance(block.nin_shortcut, nn.Identity) else _convolution(block.nin_shortcut)
        )
        return [
            Layer(_convolution(block.conv1), block.norm1, silu=True),
            Layer(_convolution(block.conv2), block.norm2, silu=True, shortcut=shortcut),
        ]
    if kind in (plain.AEKLDownsample, maisi.MaisiDownsample):
        return [Layer(_convolution(block.conv), end_padding=1)]
    if kind is maisi.MaisiUpsample:
        return [Layer(_convolution(block.conv), upsample=None if block.use_convtranspose else "trilinear")]
    if kind is UpSample:
        parts: dict[str, Any] = dict(block.named_children())
        if list(parts) == ["deconv"]:
            return [Layer(_convolution(block.deconv))]
        if list(parts) == ["upsample_non_trainable", "postconv"] and parts["upsample_non_trainable"].mode == "nearest":
            return [Layer(_convolution(block.postconv), upsample="nearest")]
    return [Layer(_convolution(block))]


def _flatten(blocks: Iterable[nn.Module]) -> list[Layer]:
    layers: list[Layer] = []
    norm = None
    for block in blocks:
        if isinstance(block, nn.GroupNorm):
            norm = block
            continue
        first, *others = _block_layers(block)
        layers += [first if norm is None else replace(first, norm=norm), *others]
        norm = None
    return layers


def _blocks(autoencoder: Any, part: str, method: str, kinds: tuple[type, ...]) -> Iterable[nn.Module]:
    stock = getattr(type(autoencoder), method, None) in (getattr(kind, method) for kind in _AUTOENCODERS)
    if not stock or type(getattr(autoencoder, part)) not in kinds:
        raise NotStreamableError(f"the {part} of {type(autoencoder).__name__}")
    return getattr(autoencoder, part).blocks


def decoder_layers(autoencoder: Any) -> list[Layer]:
    blocks = _blocks(autoencoder, "decoder", "decode", (plain.Decoder, maisi.MaisiDecoder, LightDecoder))
    return _flatten([autoencoder.post_quant_conv, *blocks])


def encoder_layers(autoencoder: Any) -> list[Layer]:
    """The encoder's layers, up to the features from which the posterior's mean and variance are read."""
    return _flatten(_blocks(autoencoder, "encoder", "encode", (plain.Encoder, maisi.MaisiEncoder)))

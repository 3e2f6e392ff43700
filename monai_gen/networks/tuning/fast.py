"""Faster execution of stock MONAI networks. Parameters and their names stay as they are."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import MaisiGroupNorm3D, MaisiResBlock
from monai.networks.blocks import CrossAttentionBlock, SABlock, SpatialAttentionBlock, Swish
from monai.networks.nets import VQVAE, AutoencoderKL, ControlNet
from monai.networks.nets.autoencoderkl import AEKLResBlock
from monai.networks.nets.controlnet import ControlNetConditioningEmbedding
from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock, SpatialTransformer
from torch import nn
from torch.utils.checkpoint import checkpoint

from monai_gen.networks.initialization import Convolution, last_convolution
from monai_gen.networks.tuning.convolutions import (
    FLOAT32_LAYERS,
    TunedConv3d,
    TunedConvTranspose3d,
    UpsampledConv3d,
    is_plain,
)
from monai_gen.networks.tuning.group_norm import CentredGroupNorm
from monai_gen.networks.tuning.mask_embedding import MaskEmbedding
from monai_gen.utils.devices import without_cudnn_attention
from monai_gen.utils.internals import twin_of

Network = TypeVar("Network", bound=nn.Module)

_WIDE = 64  # Channels. A narrower layer has little arithmetic to save.
_CHECKPOINTED = (
    DiffusionUNetResnetBlock, SpatialAttentionBlock, SpatialTransformer, AEKLResBlock, MaisiResBlock,
)  # fmt: skip


def accelerate(network: Network, *, checkpointing: bool = False) -> Network:
    """Tune a MONAI autoencoder, U-Net or ControlNet in place, for any device. It computes the same function."""
    return channels_last(_with_tuned_layers(network, checkpointing))


def tuned(network: Network, *, checkpointing: bool = False) -> Network:
    """A tuned twin that shares the network's parameters, so that training one trains both. ``network`` stays stock."""
    return _with_tuned_layers(twin_of(network), checkpointing)


def _with_tuned_layers(network: Network, checkpointing: bool) -> Network:
    for layer in _output_layers(network):
        layer.__class__ = FLOAT32_LAYERS.get(type(layer), type(layer))
    for module in network.modules():
        _tune(module, checkpointing)
    if checkpointing and hasattr(network, "accepts"):
        for block in _listed_blocks(network):
            block.forward = partial(_recomputed, block)
    return network


def _listed_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of module lists, which is where a backbone that we do not know keeps its blocks."""
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from [child] if is_block else _listed_blocks(child)


def channels_last(network: Network) -> Network:
    """On a CPU, lay the kernels out in place as the tuned layers read them, which spares a copy in each call.

    On any other device they are contiguous, as stock MONAI has them. ``to_device`` keeps to that.
    """
    for parameter in network.parameters():
        if parameter.ndim == 5:
            layout = torch.channels_last_3d if parameter.is_cpu else torch.contiguous_format
            parameter.data = parameter.data.contiguous(memory_format=layout)
    return network


def to_device(network: Network, device: torch.device) -> Network:
    """``network.to(device)``, with kernels that leave the CPU made contiguous. Those already there stay as they are."""
    for parameter in network.parameters() if device.type != "cpu" else ():
        if parameter.ndim == 5 and parameter.is_cpu:
            parameter.data = parameter.data.contiguous()
    return network.to(device)


def _tune(module: Any, checkpointing: bool) -> None:
    kind = type(module)
    upsamples = kind is DiffusionUNetResnetBlock and module.up and module.channels >= _WIDE
    if upsamples and is_plain(module.conv1.conv):
        module.conv1.conv.__class__ = UpsampledConv3d
    if is_plain(module):
        module.__class__ = TunedConv3d
    elif kind is nn.ConvTranspose3d:
        module.__class__ = TunedConvTranspose3d
    elif kind is Swish and module.alpha == 1:
        module.__class__, module.inplace = nn.SiLU, False
    elif kind in (nn.GroupNorm, MaisiGroupNorm3D):
        module.__class__ = CentredGroupNorm
    elif kind in (ControlNetConditioningEmbedding, MaskEmbedding):
        module.__class__, module.checkpointing = MaskEmbedding, checkpointing
    elif issubclass(kind, SABlock | CrossAttentionBlock):
        module.use_flash_attention = True  # PyTorch's fused kernel, which keeps its softmax in float32.
        module.attention_dtype, module.forward = None, partial(_attended, module)
    elif checkpointing and issubclass(kind, _CHECKPOINTED):
        module.forward = partial(_recomputed, module)
    for option, value in (("num_splits", 1), ("save_mem", False), ("use_checkpointing", False)):
        if hasattr(module, option) and any(base.__module__.startswith("monai.") for base in kind.__mro__):
            setattr(module, option, value)


def _attended(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The choice of kernel is made in the layer, so that it also holds when a backward pass recomputes the layer."""
    with without_cudnn_attention() if torch.is_grad_enabled() else nullcontext():
        return type(module).forward(module, *args, **kwargs)


def _recomputed(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return type(module).forward(module, *args, **kwargs)
    return checkpoint(type(module).forward, module, *args, use_reentrant=False, **kwargs)


def _output_layers(network: nn.Module) -> Sequence[nn.Module]:
    if isinstance(network, VQVAE):
        return [last_convolution(part) for part in (network.decoder, network.encoder)]
    if isinstance(network, AutoencoderKL):
        parts = (network.decoder, network.encoder, network.quant_conv_mu, network.quant_conv_log_sigma)
        return [last_convolution(part) for part in parts]
    if isinstance(network, ControlNet) or not isinstance(out := getattr(network, "out", None), nn.Module):
        return []
    return [layer for layer in out.modules() if isinstance(layer, Convolution)][-1:]


def freeze(network: nn.Module) -> None:
    """Stop training a network. On a CPU, its kernels are then cast to a reduced precision once, not on every call."""
    network.eval().requires_grad_(False)
    for module in network.modules():
        if isinstance(module, TunedConv3d):
            module.keeps_cast = True


def cast_weights(network: Network, dtype: torch.dtype) -> Network:
    """Store a frozen network's weights as autocast would cast them on every call. Output layers stay in float32."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d | nn.Linear) and not isinstance(
            module, (*FLOAT32_LAYERS.values(),)
        ):
            module.to(dtype)
    return network

"""Autoencoders that are never trained: the identity, and a 2D one that takes a volume slice by slice."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from monai.utils import ensure_tuple_rep
from torch import Tensor, nn

from monai_gen.data.slices import as_slices, as_stacks, slices_together
from monai_gen.errors import UserError
from monai_gen.networks.architecture import Architecture, register_network
from monai_gen.networks.diffusers_vae import DiffusersAutoencoder
from monai_gen.networks.protocols import declared, factor_of


def beside(tensor: Tensor, autoencoder: Any) -> Tensor:
    """The tensor on the autoencoder's device. One without weights works wherever its input is."""
    weights = chain(autoencoder.parameters(), autoencoder.buffers()) if isinstance(autoencoder, nn.Module) else ()
    return tensor.to(next(iter(weights), tensor).device)


def image_dims(autoencoder: Any) -> int | None:
    """The number of spatial axes that its ``factor`` or else its convolutions show. None if neither does."""
    if isinstance(factor := declared(autoencoder, "factor"), tuple | list) and len(factor) > 1:
        return len(factor)
    layers = autoencoder.modules() if isinstance(autoencoder, nn.Module) else ()
    return max((len(layer.stride) for layer in layers if isinstance(layer, nn.Conv2d | nn.Conv3d)), default=None)


@torch.no_grad()
def image_channels(architecture: Architecture) -> int:
    """The number of channels of an autoencoder's images. A class that has no ``in_channels`` is asked to decode."""
    if architecture.name == SlicewiseAutoencoder.__name__:
        return image_channels(Architecture.model_validate(architecture.arguments["autoencoder"]))
    if (channels := architecture.encoder.arguments.get("in_channels")) is not None:
        return channels
    network = architecture.build().eval()
    latent = torch.zeros(1, declared(network, "latent_channels"), *[4] * (image_dims(network) or 3))
    return network.decode(latent).shape[1]


def slice_by_slice(function: Callable[[Tensor], Tensor], volumes: Tensor, axis: int, factor: int = 1) -> Tensor:
    """A function of (N, C, X, Y) slices, applied to (B, C, X, Y, Z) volumes a few slices at a time.

    Args:
        axis: the spatial axis that the slices are stacked along.
        factor: how much larger a slice's image is than the slice, along each of its axes.
    """
    slices = as_slices(volumes.movedim(2 + axis, -1))
    parts = slices.split(slices_together([size * factor for size in slices.shape[2:]]))
    return as_stacks(torch.cat([function(part) for part in parts]), len(volumes)).movedim(-1, 2 + axis)


@register_network
class Voxels(nn.Module):
    """The identity as an autoencoder, with which a model works on the images themselves.

    Args:
        spatial_dims: 2 or 3. None takes either, but a model folder must know which.
        in_channels: the number of the images' channels.

    Example::

        codec = Codec(Voxels(spatial_dims=3, in_channels=1), shift=0.5, scale=4.0)
    """

    def __init__(self, spatial_dims: int | None = None, in_channels: int = 1) -> None:
        super().__init__()
        self.factor, self.latent_channels = (1,) * (spatial_dims or 1), in_channels
        arguments = {"spatial_dims": spatial_dims, "in_channels": in_channels}
        self.architecture = Architecture(name=type(self).__name__, arguments=arguments)

    def encode(self, image: Tensor) -> tuple[Tensor, Tensor]:
        return image, torch.zeros_like(image)

    def decode(self, latent: Tensor) -> Tensor:
        return latent


@register_network
class SlicewiseAutoencoder(nn.Module):
    """A 2D autoencoder for volumes. It compresses each slice alone, so its factor along ``slice_axis`` is 1.

    Args:
        autoencoder: the 2D one's ``Architecture``, in plain values.
    """

    spatial_dims = 3

    def __init__(self, autoencoder: Mapping[str, Any], slice_axis: int) -> None:
        super().__init__()
        if slice_axis not in range(3):
            raise UserError(f"slice_axis is {slice_axis}. Give 0, 1 or 2.")
        inner = Architecture.model_validate(autoencoder)
        # A user's class may compute tensors that its state lacks, so it has storage even in a skeleton.
        with nullcontext() if inner.network_class is DiffusersAutoencoder else torch.device("cpu"):
            self.autoencoder, self.slice_axis = inner.build(), slice_axis
        factor = ensure_tuple_rep(factor_of(self.autoencoder), 2)
        self.factor = (*factor[:slice_axis], 1, *factor[slice_axis:])
        self.latent_channels = declared(self.autoencoder, "latent_channels")

    @classmethod
    def of(cls, autoencoder: Any, slice_axis: int) -> "SlicewiseAutoencoder":
        """Around this very network, which has an ``architecture``."""
        arguments = {"autoencoder": autoencoder.architecture.model_dump(), "slice_axis": slice_axis}
        network = Architecture(name=cls.__name__, arguments=arguments).skeleton()
        network.autoencoder = autoencoder
        return network

    def encode(self, image: Tensor) -> tuple[Tensor, Tensor]:
        both = slice_by_slice(lambda slices: torch.cat(self.autoencoder.encode(slices), 1), image, self.slice_axis)
        mean, deviation = both.chunk(2, dim=1)
        return mean, deviation

    def decode(self, latent: Tensor) -> Tensor:
        return slice_by_slice(self.autoencoder.decode, latent, self.slice_axis, max(self.factor))

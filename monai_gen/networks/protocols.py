"""What a network of your own declares, and the same facts about MONAI's classes, which cannot declare them."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.nets import VQVAE, AutoencoderKL, ControlNet, DiffusionModelUNet
from torch import Tensor, nn

from monai_gen.data.slices import Factor
from monai_gen.errors import UserError

MonaiUNet = DiffusionModelUNet | DiffusionModelUNetMaisi


class Backbone(Protocol):
    """A module that a ``Denoiser`` can run. It returns as many channels as the latent has.

    Attributes:
        size_multiple: what each axis of a latent must be a multiple of.
        accepts: the inputs that it reads. ``concat`` is further channels of ``x``, and ``residuals`` is a ControlNet's
            output under MONAI's two keywords. ``context``, ``class_labels`` and ``spacing_tensor`` are keywords.

    Example::

        class TinyBackbone(torch.nn.Conv3d):
            size_multiple, accepts = 1, frozenset()

            def forward(self, x, timesteps):
                return super().forward(x)

        denoiser = Denoiser(TinyBackbone(4, 4, 3, padding=1), RFlowScheduler())
    """

    size_multiple: int
    accepts: frozenset[str]

    def forward(self, x: Tensor, timesteps: Tensor, **inputs: Tensor) -> Tensor: ...


class Autoencoder(Protocol):
    """A module that a ``Codec`` can run. ``encode`` gives the latent's mean and deviation.

    Attributes:
        factor: image voxels for each latent voxel, along each axis.
        latent_channels: the number of the latent's channels.

    Example::

        class Halving(torch.nn.Conv3d):
            factor, latent_channels = (2, 2, 2), 1

            def encode(self, image):
                return (mean := self(image)), torch.zeros_like(mean)

            def decode(self, latent):
                return torch.nn.functional.interpolate(latent, scale_factor=2)

        codec = Codec(Halving(1, 1, 2, stride=2))
    """

    factor: tuple[int, ...]
    latent_channels: int

    def encode(self, image: Tensor) -> tuple[Tensor, Tensor]: ...

    def decode(self, latent: Tensor) -> Tensor: ...


# Each optional input, and the argument of MONAI's networks that turns it on.
SWITCHES = {
    "spacing_tensor": "include_spacing_input",
    "top_region_index_tensor": "include_top_region_index_input",
    "class_labels": "num_class_embeds",
    "context": "with_conditioning",
}


def is_built_with(network: Any, name: str) -> bool | None:
    """Whether it was built with this optional input turned on. None if it has no such argument."""
    arguments = network.architecture.arguments if hasattr(network, "architecture") else {}
    if SWITCHES[name] in arguments:
        return bool(arguments[SWITCHES[name]])
    return bool(getattr(network, SWITCHES[name])) if hasattr(network, SWITCHES[name]) else None


def _unet_inputs(unet: Any) -> frozenset[str]:
    return frozenset({"concat", "residuals", *(name for name, on in SWITCHES.items() if getattr(unet, on, None))})


def _encoder_factor(autoencoder: Any) -> tuple[int, ...]:
    strides = [layer.stride for layer in autoencoder.encoder.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)]
    folds = [autoencoder.fold] if hasattr(autoencoder, "fold") else []
    return tuple(map(math.prod, zip(*strides, *folds, strict=True)))


_MONAI_CLASSES: dict[Any, dict[str, Callable[[Any], Any]]] = {
    MonaiUNet | ControlNet: {
        "size_multiple": lambda unet: 2 ** (len(unet.block_out_channels) - 1),
        "accepts": _unet_inputs,
        "augmentation_layer": lambda unet: "time_embed",
    },
    AutoencoderKL: {"factor": _encoder_factor},
    VQVAE: {"factor": _encoder_factor, "latent_channels": lambda autoencoder: autoencoder.embedding_dim},
}


def declared(network: Any, name: str) -> Any:
    """The network's own attribute of this name, or else that of its MONAI class, or else None."""
    if hasattr(network, name):
        return getattr(network, name)
    known = (facts[name] for kind, facts in _MONAI_CLASSES.items() if isinstance(network, kind) and name in facts)
    return next((fact(network) for fact in known), None)


def required(network: Any, name: str) -> Any:
    """``declared``, for a fact that cannot be done without."""
    if (value := declared(network, name)) is None:
        raise UserError(
            f"{type(network).__name__} has no attribute {name}. Set it in the class, as monai_gen.networks.Backbone "
            "and monai_gen.networks.Autoencoder describe."
        )
    return value


def takes(network: Any, name: str) -> bool:
    """Whether the network accepts this input. One that declares nothing is trusted to."""
    return (accepts := declared(network, "accepts")) is None or name in accepts


def layer_for_code(network: Any) -> nn.Module | None:
    """The layer whose (B, width) output every block reads, and to which the code of an augmentation can be added."""
    name = declared(network, "augmentation_layer")
    return network.get_submodule(name) if name else None


def accepted_inputs(network: Any) -> frozenset[str]:
    """``accepts``. For a network that declares none, those of the optional inputs that its ``forward`` can take."""
    if (accepts := declared(network, "accepts")) is not None:
        return frozenset(accepts)
    parameters = inspect.signature(network.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    # Many networks name a context only to match MONAI's signature.
    named = {name for name in parameters if name != "context" or parameters[name].default is inspect.Parameter.empty}
    built = {name for name in SWITCHES if is_built_with(network, name) and (takes_any or name in parameters)}
    return frozenset(named & SWITCHES.keys() | built)


def factor_of(autoencoder: Any) -> Factor:
    """Image voxels for each latent voxel: one number, or one for each axis where they differ."""
    factor = required(autoencoder, "factor")
    factors = tuple(factor) if isinstance(factor, Sequence) else (factor,)
    return factors if len(set(factors)) > 1 else factors[0]

"""A network's class and arguments as plain data, from which only known classes are built."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.nets import (
    VQVAE,
    AutoencoderKL,
    ControlNet,
    DecoderOnlyTransformer,
    DiffusionModelUNet,
    PatchDiscriminator,
)
from monai.utils import ensure_tuple, ensure_tuple_rep
from pydantic import BaseModel, ConfigDict, field_validator
from torch import Tensor, nn

from monai_gen.data.slices import Factor
from monai_gen.errors import UserError, brief
from monai_gen.networks.by_axis import ByAxisControlNet, FoldedAutoencoder
from monai_gen.networks.protocols import MonaiUNet, factor_of, required
from monai_gen.utils.extensions import load_extensions
from monai_gen.utils.seeding import seeded

_MAX_DEPTH = 16
_KNOWN_CLASSES: dict[str, type[nn.Module]] = {}


def register_network(network_class: type[nn.Module]) -> type[nn.Module]:
    """Let manifests name a network or conditioner class of your own. It also works as a decorator.

    Args:
        network_class: a module class whose arguments are plain values. Manifests know it by its bare name.

    Example::

        @register_network
        class SiteClassifier(torch.nn.Linear):
            pass
    """
    _KNOWN_CLASSES[network_class.__name__] = network_class
    return network_class


for _class in (
    AutoencoderKL, AutoencoderKlMaisi, DiffusionModelUNet, DiffusionModelUNetMaisi, ControlNet, ControlNetMaisi,
    PatchDiscriminator, VQVAE, DecoderOnlyTransformer, FoldedAutoencoder, ByAxisControlNet,
):  # fmt: skip
    register_network(_class)


def known_classes() -> Mapping[str, type[nn.Module]]:
    """The registered classes by name, with those of installed extensions."""
    load_extensions()
    return _KNOWN_CLASSES


def _check_plain(value: Any, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(f"the arguments are nested too deeply, by more than {_MAX_DEPTH} levels")
    if isinstance(value, Mapping) and "_target_" in value:
        raise ValueError("arguments are plain values, and cannot hold a _target_")
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        _check_plain(item, depth + 1)


class Architecture(BaseModel):
    """A network's class and arguments, as a model folder stores them.

    Args:
        name: that of one of MAISI's or MONAI's generative networks, or of a class given to ``register_network``.
        arguments: the class's keyword arguments, as plain values.

    Example::

        arguments = {"spatial_dims": 3, "channels": 8, "in_channels": 1}
        discriminator = Architecture(name="PatchDiscriminator", arguments=arguments).build()
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments")
    @classmethod
    def _are_plain(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        _check_plain(arguments)
        return arguments

    @classmethod
    def of(cls, declared: partial | type | Architecture) -> Architecture:
        """Describe a component that a config declares with ``_mode_: callable``."""
        if isinstance(declared, Architecture):
            return declared
        if isinstance(declared, nn.Module):
            raise UserError(f"Declare {type(declared).__name__} with `_mode_: callable`, to record its arguments.")
        declared = partial(declared)
        return cls.model_validate_json(cls(name=declared.func.__name__, arguments=declared.keywords).model_dump_json())

    @property
    def network_class(self) -> type[nn.Module]:
        if self.name not in _KNOWN_CLASSES and self.name not in known_classes():
            raise UserError(
                f"'{self.name}' is not a known network class ({brief(_KNOWN_CLASSES, 20)}). "
                "Pass your own to monai_gen.networks.register_network, and install or import the package that does so."
            )
        return _KNOWN_CLASSES[self.name]

    @property
    def channels(self) -> list[int]:
        return list(self.arguments.get("num_channels") or self.arguments["channels"])

    @property
    def encoder(self) -> Architecture:
        """The autoencoder whose encoder this one has: itself, unless it was distilled."""
        return Architecture.model_validate(self.arguments["encoder"]) if "encoder" in self.arguments else self

    @property
    def stride(self) -> int:
        """How much smaller the deepest level is than the input: an autoencoder's highest compression along an axis."""
        network = self.skeleton()
        return compression(network) if hasattr(network, "encode") else required(network, "size_multiple")

    @property
    def factor(self) -> Factor:
        """An autoencoder's compression."""
        return factor_of(self.skeleton())

    def build(self, *seed: object) -> Any:
        """A new network that keeps this description as ``architecture``. Equal seeds give equal weights."""
        network_class = self.network_class
        try:
            with seeded("weights", *seed):
                network: Any = network_class(**self.arguments)
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.name} cannot be built from its settings: {error}") from error
        network.architecture = self
        return network

    def skeleton(self) -> Any:
        """The network without storage: its keys and shapes. Only a user's class costs the time to build it."""
        if self._is_a_users:
            return self.build().to("meta")
        with torch.device("meta"):
            return self.build()

    def load(self, state: Mapping[str, Tensor], *, source: object) -> Any:
        """The network with exactly these tensors. Any mismatch is an error that names ``source`` and the keys."""
        return load_exactly(self.build() if self._is_a_users else self.skeleton(), state, source=source)

    @property
    def _is_a_users(self) -> bool:
        """Such a class may compute tensors as it is built, which its state does not hold."""
        return self.network_class.__module__.partition(".")[0] not in ("monai", "monai_gen")


def load_exactly(network: nn.Module, state: Mapping[str, Tensor], *, source: object) -> Any:
    wanted = network.state_dict()
    faults = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "wrong shape": [
            f"{key} {tuple(state[key].shape)} for {tuple(tensor.shape)}"
            for key, tensor in wanted.items()
            if key in state and state[key].shape != tensor.shape
        ],
    }
    if found := [f"{kind}: {brief(keys)}" for kind, keys in faults.items() if keys]:
        raise UserError("\n  - ".join([f"{source} does not fit {type(network).__name__}:", *found]))
    empty = any(tensor.is_meta for tensor in wanted.values())
    network.load_state_dict({key: state[key].to(tensor.dtype) for key, tensor in wanted.items()}, assign=empty)
    return network


def compression(autoencoder: nn.Module) -> int:
    """Image voxels for each latent voxel, along the axis that is compressed most."""
    return max(ensure_tuple(factor_of(autoencoder)))


def with_compression(architecture: Architecture, factors: Sequence[int]) -> Architecture:
    """The autoencoder, with folding in the place of the first levels that would halve an axis beyond its factor."""
    levels, arguments = len(architecture.channels), dict(architecture.arguments)
    factors, highest = list(factors[: arguments["spatial_dims"]]), architecture.stride
    if max(factors) != highest or any(highest % own for own in factors):
        raise UserError(
            f"compression is {factors}. With {levels} autoencoder_channels, give powers of two, the highest {highest}."
        )
    if min(factors) == highest:
        return architecture
    if architecture.name != "AutoencoderKL":
        raise UserError(f"compression is {factors}, and {architecture.name} compresses all axes alike. Unset it.")
    for key in ("channels", "num_res_blocks", "attention_levels"):
        arguments[key] = list(ensure_tuple_rep(arguments[key], levels))[-min(factors).bit_length() :]
    fold = [own // min(factors) for own in factors]
    return Architecture(name=FoldedAutoencoder.__name__, arguments=arguments | {"fold": fold})


def spatial_dims_of(network: nn.Module) -> int:
    """The number of spatial axes, which is 2 if the network has 2D convolutions and no 3D ones."""
    found = {len(layer.stride) for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)}
    return max(found, default=3)


def controlnet_architecture(
    declared: partial | Architecture, unet: Architecture, factor: Factor, **sizes: int
) -> Architecture:
    """Complete a ControlNet with its U-Net's sizes, and give its mask embedding a level for each halving.

    ``sizes`` are ``spatial_dims`` and ``in_channels``, for a backbone that has no such arguments. A backbone's own
    ``controlnet_class`` takes the place of MAISI's.
    """
    own = Architecture.of(declared)
    partner = getattr(unet.network_class, "controlnet_class", None)
    if partner and own.network_class is ControlNetMaisi:
        own = Architecture(name=partner.__name__, arguments=own.arguments)
    elif partner and issubclass(own.network_class, ControlNet) and not issubclass(partner, ControlNet):
        raise UserError(
            f"{own.name} does not fit {unet.name}, which takes a {partner.__name__}. Leave controlnet_network's class "
            "as it is, or train with --backbone unet."
        )
    accepted = inspect.signature(own.network_class).parameters
    arguments: dict[str, Any] = {key: value for key, value in (sizes | unet.arguments).items() if key in accepted}
    name = "num_channels" if "num_channels" in accepted else "channels"
    given = own.arguments.get(name), unet.arguments.get("num_channels"), unet.arguments.get("channels")
    if not any(isinstance(value, list | tuple) for value in given):
        raise UserError(
            f"{unet.name} takes residuals, but has no argument `channels` with the width of each level. Set "
            f"controlnet_network::{name}, or set mask_input to concat."
        )
    arguments[name] = own.arguments.get(name) or unet.channels
    if issubclass(own.network_class, ControlNet) and not issubclass(unet.network_class, MonaiUNet):
        channels = arguments[name]
        fitting = {"norm_num_groups": math.gcd(8, *channels), "num_head_channels": math.gcd(32, *channels)}
        arguments = fitting | {"num_res_blocks": 1, "attention_levels": [False] * len(channels)} | arguments
        arguments["with_conditioning"] = bool(arguments.get("cross_attention_dim"))
    arguments |= own.arguments
    if any(each.bit_count() > 1 for each in ensure_tuple(factor)):
        raise UserError(f"A ControlNet only halves its mask, and the factor is {factor}. Set mask_input to concat.")
    widths, levels = arguments["conditioning_embedding_num_channels"], max(ensure_tuple(factor)).bit_length()
    arguments["conditioning_embedding_num_channels"] = ([widths[0]] * levels + list(widths))[-levels:]
    if not isinstance(factor, Sequence):
        return Architecture(name=own.name, arguments=arguments)
    if "factor" not in accepted and own.network_class is not ControlNetMaisi:
        raise UserError(f"The autoencoder compresses by {list(factor)}, which {own.name} cannot. Use ControlNetMaisi.")
    name = own.name if "factor" in accepted else ByAxisControlNet.__name__
    return Architecture(name=name, arguments=arguments | {"factor": list(factor)})

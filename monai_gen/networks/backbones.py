"""Which class a run's denoiser has, and how that class is given its sizes."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from torch import nn

from monai_gen.errors import UserError, suggestion
from monai_gen.networks.architecture import Architecture, known_classes
from monai_gen.networks.conditioners.base import Conditioner
from monai_gen.networks.diffusion_transformer import DiffusionTransformer
from monai_gen.networks.lean.unet import LeanUNet
from monai_gen.networks.protocols import takes
from monai_gen.networks.recording import register_unless_taken

logger = logging.getLogger(__name__)

SHIPPED_BACKBONES: dict[str, type[nn.Module]] = {
    "lean": LeanUNet,
    "unet": DiffusionModelUNetMaisi,
    "dit": DiffusionTransformer,
}

# The arguments that the configs offer to every backbone. A class gets those that its constructor names.
OFFERED = frozenset({
    "spatial_dims", "in_channels", "out_channels", "num_channels", "num_res_blocks", "norm_num_groups",
    "attention_levels", "num_head_channels", "resblock_updown", "include_fc", "num_class_embeds",
    "include_spacing_input", "include_top_region_index_input", "include_bottom_region_index_input",
    "with_conditioning", "cross_attention_dim", "level_strides",
})  # fmt: skip


def backbone_class(name: str) -> type[nn.Module]:
    """The class that the setting ``backbone`` names."""
    if name in SHIPPED_BACKBONES:
        return SHIPPED_BACKBONES[name]
    if name not in (known := known_classes()):
        raise UserError(
            f"backbone is '{name}'.{suggestion(name, [*SHIPPED_BACKBONES, *known])} Use one of "
            f"{', '.join(SHIPPED_BACKBONES)}, or the name of a class that you have passed to register_network, in a "
            "module that is installed as an extension or listed under imports."
        )
    return known[name]


def backbone_name(class_name: str) -> str:
    """The value of the setting ``backbone`` that stands for this class."""
    return next((name for name, own in SHIPPED_BACKBONES.items() if own.__name__ == class_name), class_name)


def _parameters(network_class: type) -> dict[str, inspect.Parameter] | None:
    """Those of its constructor, with its parents' if it takes ``**options``. None if no parent limits those."""
    found: dict[str, inspect.Parameter] = {}
    for base in (base for base in network_class.__mro__ if "__init__" in vars(base)):
        if base is nn.Module:
            return None if found else {}
        own = inspect.signature(vars(base)["__init__"]).parameters
        found = dict(own) | found
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in own.values()):
            break
    return found


def _with_taken_arguments(architecture: Architecture, arguments: Mapping[str, Any]) -> Architecture:
    if (parameters := _parameters(architecture.network_class)) is not None:
        if "num_channels" in arguments and "channels" in parameters and "num_channels" not in parameters:
            arguments = {"channels": arguments["num_channels"], **arguments}
        arguments = {key: value for key, value in arguments.items() if key in parameters or key not in OFFERED}
        if "cross_attention_dim" in parameters and parameters["cross_attention_dim"].default is inspect.Parameter.empty:
            arguments = {"cross_attention_dim": None, **arguments}
    return Architecture(name=architecture.name, arguments=dict(arguments))


def backbone_architecture(component: partial | type, latent_channels: int, factors: Sequence[int]) -> Architecture:
    """Describe a config's ``unet_network`` with the arguments that its class takes, before any conditioner's.

    ``factors`` is the autoencoder's compression along each spatial axis.
    """
    if isinstance(component, partial | type):
        network_class: Any = partial(component).func
        if network_class.__name__ not in known_classes():
            logger.warning("Pass %s to register_network, or no other run can open this model.", network_class.__name__)
        register_unless_taken(network_class)
    own = Architecture.of(component)
    sizes = {"spatial_dims": len(factors), "in_channels": latent_channels, "out_channels": latent_channels}
    if len(factors) == 3 and "slice_axis" in (_parameters(own.network_class) or ()):
        sizes["slice_axis"] = min((2, 1, 0), key=lambda axis: factors[axis])
    return _with_taken_arguments(own, sizes | own.arguments)


def with_room_for(architecture: Architecture, added: Sequence[Conditioner]) -> Architecture:
    """A backbone or ControlNet with input channels and cross-attention for the ``added`` conditioners."""
    arguments = dict(architecture.arguments)
    if "in_channels" in arguments:
        arguments["in_channels"] += sum(conditioner.channels for conditioner in added)
    if width := sum(conditioner.context_width for conditioner in added):
        before = arguments.get("cross_attention_dim") or 0
        arguments |= {"with_conditioning": True, "cross_attention_dim": before + width}
    return _with_taken_arguments(architecture, arguments)


def refuse_unread(network: nn.Module, conditioners: Sequence[Conditioner]) -> None:
    """Refuse a conditioner whose channels or tokens the network does not accept."""
    for item in conditioners:
        for name, size in (("concat", item.channels), ("context", item.context_width)):
            if size and not takes(network, name):
                fix = "Set mask_input to unused" if item.name == "mask" else "Train without that condition"
                raise UserError(
                    f"{type(network).__name__} does not accept {name}, so it cannot read the {item.name}. {fix}, or "
                    f"use a backbone that has {name} in its `accepts`."
                )

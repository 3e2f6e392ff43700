"""Ways to add to a trained backbone without changing its output: a wider input layer, and LoRA."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from monai.utils import optional_import
from torch import Tensor, nn

from monai_gen.errors import UserError
from monai_gen.networks.architecture import Architecture
from monai_gen.utils.seeding import seeded


def _wider(architecture: Architecture, channels: int) -> Architecture:
    arguments = architecture.arguments
    return Architecture(
        name=architecture.name, arguments=arguments | {"in_channels": arguments["in_channels"] + channels}
    )


def _input_weights(unet: Any) -> list[str]:
    """The names of the tensors whose shape depends on the argument ``in_channels``."""
    if "in_channels" not in unet.architecture.arguments:
        return []
    wider = _wider(unet.architecture, 1).skeleton().state_dict()
    return [key for key, value in unet.state_dict().items() if value.shape != wider[key].shape]


def widened(unet: Any, channels: int, *, before_last: int = 0) -> Any:
    """A copy of a backbone that an ``Architecture`` built, with zero weights for this many more input channels.

    They come before its ``before_last`` last ones.
    """
    state, keys, before = unet.state_dict(), _input_weights(unet), unet.architecture.arguments.get("in_channels")
    if not keys or any(state[key].shape[1:2] != (before,) for key in keys):
        raise UserError(
            f"A trained {type(unet).__name__} cannot be given more input channels. For that, its argument in_channels "
            "must size only the inputs of convolutions or linear layers. Train it anew."
        )
    for key in keys:
        first, last = state[key].tensor_split([before - before_last], dim=1)
        state[key] = torch.cat([first, first.new_zeros(len(first), channels, *first.shape[2:]), last], dim=1)
    return _wider(unet.architecture, channels).load({key: x.clone() for key, x in state.items()}, source="The base")


def _takes_lora(layer: nn.Module) -> bool:
    """``nn.MultiheadAttention`` reads the weights of its output layer, and would pass an adapter by."""
    is_called = not isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
    return isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d) and getattr(layer, "groups", 1) == 1 and is_called


def add_lora(unet: Any, rank: int, *, seed: int = 0) -> Any:
    """Give a backbone's inner linear and convolution layers PEFT's adapters. Only they and the input layer train."""
    peft, installed = optional_import("peft")
    if not installed:
        raise UserError("lora_rank needs the 'lora' extra: pip install peft")
    inputs = [key.rpartition(".")[0] for key in _input_weights(unet)]
    layers = {name: layer for name, layer in unet.named_modules(remove_duplicate=False) if _takes_lora(layer)}
    # An adapter on a weight that is used in several places would not merge into the same function.
    uses = Counter(id(layer.weight) for layer in layers.values())
    names = [name for name, layer in layers.items() if uses[id(layer.weight)] == 1 and name not in inputs]
    if not (targets := "|".join(re.escape(name) for name in names if not name.startswith("out."))):
        raise UserError(f"{type(unet).__name__} has no inner layer that LoRA can adapt. Unset lora_rank.")
    with seeded("lora", seed):
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), unet)
    for name, parameter in unet.named_parameters():
        parameter.requires_grad |= name.rpartition(".")[0] in inputs
    unet.lora_rank, unet.lora_input_layers = rank, inputs
    return unet


def adapter_state(unet: Any) -> dict[str, Tensor]:
    """All that LoRA trains."""
    items = unet.state_dict().items()
    return {key: x for key, x in items if ".lora_" in key or key.rpartition(".")[0] in unet.lora_input_layers}


def load_adapter_state(unet: nn.Module, state: Mapping[str, Tensor], *, source: object) -> None:
    if {key: x.shape for key, x in state.items()} != {key: x.shape for key, x in adapter_state(unet).items()}:
        raise UserError(f"{source} has other layers than an adapter of this U-Net. Copy the file again.")
    unet.load_state_dict({**unet.state_dict(), **state})


def merged(unet: Any) -> Any:
    """A stock U-Net with the adapters folded into its weights. ``unet`` stays as it is."""
    state = {key.replace(".base_layer.", "."): x.clone() for key, x in unet.state_dict().items() if ".lora_" not in key}
    for name, layer in unet.named_modules():
        if hasattr(layer, "lora_A"):
            # Before 0.22, PEFT's own get_delta_weight fails on a 1x1x1 convolution.
            down, up = (part["default"].weight.detach().flatten(1) for part in (layer.lora_A, layer.lora_B))
            state[f"{name}.weight"] += (layer.scaling["default"] * up @ down).view(state[f"{name}.weight"].shape)
    return unet.architecture.load(state, source="The merged U-Net")

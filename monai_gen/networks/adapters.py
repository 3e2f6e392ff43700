"""Ways to add to a trained U-Net without changing its output: a wider input layer, and LoRA."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from monai.utils import optional_import
from torch import Tensor, nn

from monai_gen.errors import UserError
from monai_gen.networks.architecture import Architecture
from monai_gen.utils.seeding import seeded

_INPUT_LAYER = "conv_in.conv"


def widened(unet: Any, channels: int) -> Any:
    """A copy of a U-Net that an ``Architecture`` built, with zero weights for this many more input channels."""
    own, state = unet.architecture, unet.state_dict()
    weight = state[f"{_INPUT_LAYER}.weight"]
    state[f"{_INPUT_LAYER}.weight"] = F.pad(weight, [0, 0] * (weight.ndim - 2) + [0, channels])
    wider = Architecture(name=own.name, arguments=own.arguments | {"in_channels": unet.in_channels + channels})
    return wider.load({key: value.clone() for key, value in state.items()}, source="The base U-Net")


def add_lora(unet: Any, rank: int, *, seed: int = 0) -> Any:
    """Give a U-Net's inner linear and convolution layers PEFT's adapters. Only they and the input layer train."""
    peft, installed = optional_import("peft")
    if not installed:
        raise UserError("lora_rank needs the 'lora' extra: pip install peft")
    targets = [
        name
        for name, layer in unet.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d) and not name.startswith((_INPUT_LAYER, "out."))
    ]
    with seeded("lora", seed):
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), unet)
    unet.get_submodule(_INPUT_LAYER).requires_grad_(True)
    unet.lora_rank = rank
    return unet


def adapter_state(unet: nn.Module) -> dict[str, Tensor]:
    """All that LoRA trains."""
    return {key: value for key, value in unet.state_dict().items() if ".lora_" in key or key.startswith(_INPUT_LAYER)}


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

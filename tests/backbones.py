"""Backbones as users would write them, and a tiny stand-in for a pretrained transformer."""

import json

import torch
from diffusers import DiTTransformer2DModel
from torch import nn

from monai_gen.networks import register_network
from tests.support import read_json


def save_dit(folder):
    """Random weights in the published DiT's layout, which predicts a variance beside the noise."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 2, "num_embeds_ada_norm": 3}
    dit = DiTTransformer2DModel(in_channels=4, out_channels=8, sample_size=8, **sizes).eval()
    dit.save_pretrained(folder)
    older = {"_class_name": "Transformer2DModel", "cross_attention_dim": None, "use_linear_projection": False}
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | older))
    return dit


@register_network
class VoxelMixer(nn.Module):
    """It has no convolution and none of MONAI's attributes, and tensors that its state does not hold."""

    size_multiple = 1
    accepts = frozenset({"concat", "class_labels", "spacing_tensor", "context"})

    def __init__(self, in_channels, out_channels, width=8):
        super().__init__()
        self.register_buffer("rates", torch.logspace(-3, -1, width), persistent=False)
        self.gain = nn.Parameter(torch.ones(width))
        self.first, self.out = nn.Linear(in_channels, width), nn.Linear(width, out_channels)

    def forward(self, x, timesteps, **inputs):
        given = sum(value.reshape(len(x), -1).float().mean(1) for value in inputs.values())
        shift = torch.outer(timesteps + 100 * given, self.rates).sin().view(len(x), *[1] * (x.ndim - 2), -1)
        return self.out(torch.tanh(self.gain * self.first(x.movedim(1, -1)) + shift)).movedim(-1, 1)


@register_network
class Blind(nn.Module):
    """It takes no condition, and none of the offered sizes."""

    size_multiple, accepts = 2, frozenset()

    def __init__(self, outputs=4):
        super().__init__()
        self.layer = nn.Conv3d(4, outputs, 3, padding=1)

    def forward(self, x, timesteps):
        return self.layer(x)


@register_network
class Steerable(nn.Module):
    """It takes a ControlNet's residuals, and adds the first of them."""

    accepts = frozenset({"concat", "residuals", "class_labels"})

    def __init__(self, in_channels, out_channels, channels):
        super().__init__()
        self.size_multiple = 2 ** (len(channels) - 1)
        self.first, self.last = nn.Conv3d(in_channels, channels[0], 1), nn.Conv3d(channels[0], out_channels, 1)

    def forward(self, x, timesteps, **inputs):
        return self.last(self.first(x) + inputs.get("down_block_additional_residuals", [0])[0])

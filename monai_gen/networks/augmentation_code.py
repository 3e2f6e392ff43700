"""Tells a backbone or ControlNet how a training sample was augmented."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from monai_gen.networks.protocols import layer_for_code
from monai_gen.utils.internals import forward_hook

# About half of what MONAI's class embedding starts with, for a typical code.
_STRENGTH = 0.5


def with_augmentation_code(network: Any, code: Tensor | None) -> AbstractContextManager:
    """A block in which each part of the (B, parts) code adds a fixed wave to the network's embedding of time.

    Every block learns to read that. It needs no weights, and a sample's code is zero, so the network stays stock.
    One without such a layer gets the code from an ``AugmentationConditioner``.
    """
    if code is None or (layer := layer_for_code(network)) is None:
        return nullcontext()

    def add(_module: Any, _inputs: Any, embedding: Tensor) -> Tensor:
        parts, places = (torch.arange(count, device=code.device) for count in (code.shape[1], embedding.shape[1]))
        waves = torch.cos(torch.pi * torch.outer(parts + 1.0, places + 0.5) / len(places))
        return embedding + _STRENGTH * (code[:, :, None] * waves).sum(1).to(embedding.dtype)

    return forward_hook(layer, add)

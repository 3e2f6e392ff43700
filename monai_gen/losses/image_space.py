"""A loss on decoded predictions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_gen.losses.masked import masked_mean
from monai_gen.utils.devices import send


@dataclass(frozen=True)
class ImageSpaceLoss:
    """L1 between the images of the predicted and the true clean latent, for samples with little noise.

    At high noise the prediction is a blurred mean, which no image is, so those samples are not decoded.

    Args:
        decode: a function from a normalised latent to its image, with gradients.
    """

    decode: Callable[[Tensor], Tensor]
    weight: float = 1.0
    max_level: float = 0.3

    def __call__(self, predicted: Tensor, clean: Tensor, levels: Tensor, valid: Tensor | None = None) -> Tensor:
        """``levels`` on the host spare a wait for the device."""
        values = torch.zeros(len(clean), device=clean.device)
        rows = send((levels <= self.max_level).nonzero()[:, 0], clean.device)
        if len(rows):
            with torch.no_grad():
                target = self.decode(clean[rows])
            inside = None if valid is None else F.interpolate(valid[rows], target.shape[2:])
            values[rows] = self.weight * masked_mean((self.decode(predicted[rows]) - target).abs(), inside)
        return values

"""A conditioner for each optional input of a backbone."""

from collections.abc import Container
from typing import Any

import torch

from monai_gen.data.training.augmentation import CODE_LENGTH
from monai_gen.errors import UserError
from monai_gen.networks.architecture import register_network
from monai_gen.networks.conditioners.base import Batch, Conditioner, Inputs
from monai_gen.networks.protocols import accepted_inputs, is_built_with

OWN_CLASSES = "For classes of your own, give the Denoiser conditioners=[ClassConditioner(KEY, NAMES)]."


@register_network
class SpacingConditioner(Conditioner):
    """``spacing`` (B, 3) in mm, times ``scale``. MAISI's networks expect 100."""

    name = "spacing"

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__(scale=scale)
        self.scale = scale

    def forward(self, batch: Batch) -> Inputs:
        return {"spacing_tensor": self._take(batch, "spacing").float() * self.scale}


@register_network
class ModalityConditioner(Conditioner):
    """``modality`` (B,) as a class code. The null class is 0."""

    name = "modality"

    def forward(self, batch: Batch) -> Inputs:
        if "modality" not in batch:
            raise UserError(f"The model is conditioned on modality, but the batch has no 'modality'. {OWN_CLASSES}")
        return {"class_labels": batch["modality"].long().flatten()}


@register_network
class RegionConditioner(Conditioner):
    """One-hot ``top_region_index`` and ``bottom_region_index`` (B, 4), times ``scale``."""

    name = "region"

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__(scale=scale)
        self.scale = scale

    def forward(self, batch: Batch) -> Inputs:
        keys = ("top_region_index", "bottom_region_index")
        return {f"{key}_tensor": self._take(batch, key).float() * self.scale for key in keys}


@register_network
class ContextConditioner(Conditioner):
    """``context`` (B, tokens, width) for cross-attention."""

    name = "context"

    def forward(self, batch: Batch) -> Inputs:
        return {"context": self._take(batch, "context").float()}


@register_network
class AugmentationConditioner(Conditioner):
    """A training batch's ``augmentation`` code as input channels, for a backbone that has no ``augmentation_layer``."""

    name = "augmentation"
    channels = CODE_LENGTH

    def forward(self, batch: Batch) -> Inputs:
        if "augmentation" in batch:
            return {"concat": batch["augmentation"]}
        return {"concat": torch.zeros(len(self._take(batch, "spacing")), self.channels)}


def conditioners_for(unet: Any, *, scale: float = 1.0, wanted: Container[str] | None = None) -> list[Conditioner]:
    """A conditioner for each optional input that the network accepts, unless it was built with that one turned off.

    Where no argument of the network turns an input on or off, ``wanted`` names the conditioners to keep.
    """
    by_input = {
        "spacing_tensor": SpacingConditioner(scale),
        "top_region_index_tensor": RegionConditioner(scale),
        "class_labels": ModalityConditioner(),
        "context": ContextConditioner(),
    }
    accepts, found = accepted_inputs(unet), []
    for name, conditioner in by_input.items():
        is_on = is_built_with(unet, name)
        if is_on and name not in accepts and wanted is None:
            raise UserError(
                f"{type(unet).__name__} is to be conditioned on {conditioner.name}, but does not accept {name}. Add "
                "that to its forward method and to its `accepts`."
            )
        if name in accepts and (is_on or (is_on is None and (wanted is None or conditioner.name in wanted))):
            found.append(conditioner)
    return found

"""Conditioners: from a batch to named network inputs, each with its own null value."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monai_gen.data.lesions import remove_lesions
from monai_gen.errors import UserError
from monai_gen.networks.architecture import Architecture, register_network

Batch = Mapping[str, Any]
Inputs = dict[str, Any]


class Conditioner(nn.Module):
    """Maps a batch to keyword arguments of the U-Net, to ``control`` for the ControlNet, to ``concat`` with
    ``channels`` channels on the latent's grid, or to ``tokens`` (B, count, ``context_width``) for cross-attention.

    ``name`` is the key of its dropout rate and guidance scale. A subclass passes its own constructor's arguments on to
    this one, as plain values, so that a manifest can rebuild it. Any parameters are trained with the U-Net.
    """

    name: str
    channels = 0
    context_width = 0

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.architecture = Architecture(name=type(self).__name__, arguments=arguments)

    @property
    def kind(self) -> str:
        """A second key for dropout and guidance, which several conditioners may share."""
        return self.name

    def connect(self, **outside: Any) -> None:
        """Take what is needed of ``codec``, a function that loads it, and ``text_encoder``."""

    def forward(self, batch: Batch) -> Inputs:
        raise NotImplementedError

    def null(self, inputs: Inputs) -> Inputs:
        """The inputs that stand for "not given", which training dropout and guidance both use."""
        return {key: torch.zeros_like(value) for key, value in inputs.items()}

    def _take(self, batch: Batch, key: str) -> Tensor:
        if key not in batch:
            raise UserError(f"The model is conditioned on {self.name}, but the batch has no '{key}'.")
        return batch[key]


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
        return {"class_labels": self._take(batch, "modality").long().flatten()}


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
class MaskConditioner(Conditioner):
    """``label`` (B, 1, X, Y, Z) at image resolution, which the ControlNet reads as bit planes.

    Args:
        lesions: labels that the null mask lacks, each with the labels that may replace it; none means the commonest
            one around it. Without lesions, the null mask is empty.
    """

    name = "mask"

    def __init__(self, lesions: Mapping[Any, Sequence[int]] | Sequence[int] = ()) -> None:
        table = lesions if isinstance(lesions, Mapping) else dict.fromkeys(lesions, ())
        super().__init__(lesions={str(label): list(hosts) for label, hosts in table.items()})
        self.lesions = {int(label): tuple(hosts) for label, hosts in table.items()}

    def forward(self, batch: Batch) -> Inputs:
        label = self._take(batch, "label")
        return {"control": label.round().to(torch.int16) if label.is_floating_point() else label}

    def null(self, inputs: Inputs) -> Inputs:
        if not self.lesions:
            return super().null(inputs)
        label = inputs["control"]
        healthy = [torch.from_numpy(remove_lesions(item[0], self.lesions)) for item in label.cpu().numpy()]
        return {"control": torch.stack(healthy)[:, None].to(label.device)}


def conditioners_for(unet: Any, *, scale: float = 1.0) -> list[Conditioner]:
    """A conditioner for each optional input that a MONAI U-Net was built with."""
    wanted = (
        (getattr(unet, "include_spacing_input", False), SpacingConditioner(scale)),
        (getattr(unet, "include_top_region_index_input", False), RegionConditioner(scale)),
        (getattr(unet, "num_class_embeds", None), ModalityConditioner()),
        (getattr(unet, "with_conditioning", False), ContextConditioner()),
    )
    return [conditioner for present, conditioner in wanted if present]

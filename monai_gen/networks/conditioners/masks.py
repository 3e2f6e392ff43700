"""Conditioners on a label map."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.utils import ensure_tuple_rep
from torch import Tensor

from monai_gen.data.labels.lesions import remove_lesions
from monai_gen.data.slices import Factor
from monai_gen.errors import UserError
from monai_gen.networks.architecture import register_network
from monai_gen.networks.conditioners.base import Batch, Conditioner, Inputs
from monai_gen.utils.devices import send
from monai_gen.utils.host_copies import derived, on_host, uploaded


@register_network
class MaskConditioner(Conditioner):
    """``label`` (B, 1, X, Y, Z) at image resolution, which the ControlNet reads as bit planes.

    Args:
        lesions: labels that the null mask lacks, each with the labels that may replace it; none means the commonest
            one around it. Without lesions, the null mask is empty.
    """

    name = "mask"
    role = "mask"

    def __init__(self, lesions: Mapping[Any, Sequence[int]] | Sequence[int] = ()) -> None:
        table = lesions if isinstance(lesions, Mapping) else dict.fromkeys(lesions, ())
        super().__init__(lesions={str(label): list(hosts) for label, hosts in table.items()})
        self.lesions = {int(label): tuple(hosts) for label, hosts in table.items()}

    def forward(self, batch: Batch) -> Inputs:
        label = self._take(batch, "label")
        if label.shape[1] != 1:
            raise UserError(f"The batch's label has {label.shape[1]} channels. Give one, with a label in each voxel.")
        return {"control": derived(label, lambda x: x.round().to(torch.int16)) if label.is_floating_point() else label}

    def null(self, inputs: Inputs) -> Inputs:
        if not self.lesions:
            return super().null(inputs)
        label = inputs["control"]
        healthy = [remove_lesions(np.atleast_3d(item[0]), self.lesions) for item in on_host(label).numpy()]
        stacked = torch.from_numpy(np.stack(healthy)).reshape(label.shape)
        return {"control": uploaded(stacked, lambda x: send(x, label.device))}


@register_network
class ControlConditioner(MaskConditioner):
    """``label`` for a ControlNet that takes ``in_channels``. It is a ``Denoiser``'s default.

    A label with that many channels, such as a one-hot one, is given as it is. A label map is given as bit planes.

    Args:
        channel_labels: the id of each channel, for a ControlNet that knows one-hot labels. A label map is made one-hot.
    """

    def __init__(self, in_channels: int, channel_labels: Sequence[int] = ()) -> None:
        Conditioner.__init__(self, in_channels=in_channels, channel_labels=list(channel_labels))
        self.in_channels, self.channel_labels, self.lesions = in_channels, list(channel_labels), {}

    def forward(self, batch: Batch) -> Inputs:
        label = self._take(batch, "label")
        if self.channel_labels and label.shape[1] == 1:
            label = torch.cat([label == value for value in self.channel_labels], dim=1)
        return {"control": label.float()} if label.shape[1] == self.in_channels else super().forward(batch)


def share_by_block(mask: Tensor, factor: Factor) -> Tensor:
    """The share of each block, ``factor`` voxels wide, that a boolean (B, 1, ...) mask covers."""
    factors = ensure_tuple_rep(factor, mask.ndim - 2)
    for axis, own in enumerate(factors, start=2):
        mask = mask.unflatten(axis, (-1, own)).sum(axis + 1, dtype=torch.int16)
    return mask.float() / math.prod(factors)


@register_network
class LabelConditioner(Conditioner):
    """``label`` (B, 1, X, Y, Z), concatenated as each label's share of each latent voxel. The null mask is empty.

    Args:
        labels: those that get a channel. The others count as background.
        factor: image voxels for each latent voxel, along an axis or along each.

    Example::

        denoiser = Denoiser(unet, RFlowScheduler(), conditioners=[LabelConditioner([1, 2], codec.factor)])
    """

    name = "mask"
    role = "mask"

    def __init__(self, labels: Sequence[int], factor: Factor) -> None:
        self.labels, self.factor = [int(label) for label in labels if label], factor
        super().__init__(labels=self.labels, factor=list(factor) if isinstance(factor, Sequence) else factor)
        if not self.labels:
            raise UserError("A label map cannot be concatenated, since no training case has labels.")
        self.channels = len(self.labels)

    def forward(self, batch: Batch) -> Inputs:
        label = self._take(batch, "label")
        label = label.short() if max(self.labels) > 255 else label
        return {"concat": torch.cat([share_by_block(label == value, self.factor) for value in self.labels], dim=1)}

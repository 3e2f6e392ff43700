"""Conditioners on a label map."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from monai.utils import ensure_tuple_rep
from torch import Tensor

from monai_gen.data.labels.lesions import remove_lesions
from monai_gen.data.slices import Factor
from monai_gen.errors import UserError
from monai_gen.networks.architecture import register_network
from monai_gen.networks.conditioners.base import Batch, Conditioner, Inputs
from monai_gen.utils.devices import send
from monai_gen.utils.host_copies import derived, on_host, uploaded

_BLOCKS = {2: "b 1 (x i) (y j) -> b (i j) x y", 3: "b 1 (x i) (y j) (z k) -> b (i j k) x y z"}
# Of each block, since an index takes eight times the memory of a label.
_VOXELS_AT_ONCE = 8
# In latent voxels: how far apart bearings are taken, where their direction has half its length, and how far
# closeness reaches.
_BEARING_STEP, _NEAR, _FAR = 2, 2.0, 5.0


def _one_channel(label: Tensor) -> Tensor:
    if label.shape[1] != 1:
        raise UserError(f"The batch's label has {label.shape[1]} channels. Give one, with a label in each voxel.")
    return derived(label, lambda x: x.round().to(torch.int16)) if label.is_floating_point() else label


def _without(label: Tensor, lesions: Mapping[int, Sequence[int]]) -> Tensor:
    healthy = [remove_lesions(np.atleast_3d(item[0]), lesions) for item in on_host(label).numpy()]
    return uploaded(torch.from_numpy(np.stack(healthy)).reshape(label.shape), lambda x: send(x, label.device))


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
        return {"control": _one_channel(self._take(batch, "label"))}

    def null(self, inputs: Inputs) -> Inputs:
        return {"control": _without(inputs["control"], self.lesions)} if self.lesions else super().null(inputs)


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


def bearings(landmarks: Tensor, position: Tensor) -> Tensor:
    """(B, 4, x, y, z): each voxel's direction from one label's (B, points, 4) landmarks, and its closeness to them."""
    size, corner = position.shape[2:], position[:, None, :, 0, 0, 0]
    points = (landmarks[..., :3] - corner) / (position[:, None, :, 1, 1, 1] - corner)
    axes = [torch.linspace(0, side - 1, side // _BEARING_STEP + 1, device=points.device) for side in size]
    voxels = torch.cartesian_prod(*axes)[None]
    with torch.autocast(points.device.type, enabled=False):
        # The nearest few share the weight, so that it matters little which points were drawn.
        offsets = voxels - (-2 * torch.cdist(voxels, points)).softmax(2) @ points
    offsets = F.interpolate(offsets.mT.unflatten(2, list(map(len, axes))), size, mode="trilinear", align_corners=True)
    distance, is_present = offsets.square().sum(1, keepdim=True).sqrt(), landmarks[:, 0, 3].view(-1, 1, 1, 1, 1)
    return 2 * is_present * torch.cat([offsets / (distance + _NEAR), (-distance / _FAR).exp()], 1)


@register_network
class LabelConditioner(Conditioner):
    """``label`` (B, 1, X, Y, Z), concatenated as each label's share of each latent voxel. The null mask is empty.

    Args:
        labels: those that get a channel. The others count as background.
        factor: image voxels for each latent voxel, along an axis or along each.
        lesions: if there are any, guidance steers away from the mask without these labels, and not from the empty one.
        located: labels of which each voxel is also told the direction and distance, however far away they are. A patch
            then knows its place in the anatomy. The batch needs ``position`` and ``landmarks``.

    Example::

        denoiser = Denoiser(unet, RFlowScheduler(), conditioners=[LabelConditioner([1, 2], codec.factor)])
    """

    name = "mask"
    role = "mask"

    def __init__(
        self, labels: Sequence[int], factor: Factor, lesions: Sequence[int] = (), located: Sequence[int] = ()
    ) -> None:
        self.labels, self.factor = [int(label) for label in labels if label], factor
        self.lesions: dict[int, Sequence[int]] = dict.fromkeys(map(int, lesions), ())
        self.located = list(map(int, located))
        optional = {name: list(own) for name, own in (("lesions", self.lesions), ("located", self.located)) if own}
        super().__init__(
            labels=self.labels, factor=list(factor) if isinstance(factor, Sequence) else factor, **optional
        )
        if not self.labels:
            raise UserError("A label map cannot be concatenated, since no training case has labels.")
        self.channels = 4 * len(self.located) + len(self.labels)
        self._tables: dict[torch.device, Tensor] = {}

    def _table(self, device: torch.device) -> Tensor:
        """Each id's channel, counted from 1. The last entry stands for all higher ids."""
        if device not in self._tables:
            channels = {label: place for place, label in enumerate(self.labels, start=1)}
            table = torch.tensor([channels.get(label, 0) for label in range(max(self.labels) + 2)])
            self._tables[device] = send(table, device)
        return self._tables[device]

    def forward(self, batch: Batch) -> Inputs:
        label = _one_channel(self._take(batch, "label"))
        dims, table = label.ndim - 2, self._table(label.device)
        sizes = dict(zip("ijk", ensure_tuple_rep(self.factor, dims), strict=False))
        blocks = rearrange(label, _BLOCKS[dims], **sizes)
        # Each voxel is counted once, so the time does not grow with the number of labels.
        counts = torch.zeros(len(label), 1 + len(self.labels), *blocks.shape[2:], device=label.device)
        for part in blocks.split(_VOXELS_AT_ONCE, dim=1):
            places = table[part.long().clamp(0, len(table) - 1)]
            counts.scatter_add_(1, places, counts.new_ones(()).expand(places.shape))
        shares = counts.div_(blocks.shape[1])[:, 1:]
        if not self.located:
            return {"concat": shares}
        landmarks, position = (send(self._take(batch, key), label.device) for key in ("landmarks", "position"))
        located = [bearings(own, position) for own in landmarks.chunk(len(self.located), 1)]
        return {"concat": torch.cat([*located, shares], 1)}

    def opposite(self, batch: Batch, inputs: Inputs) -> Inputs:
        if not self.lesions:
            return self.null(inputs)
        return self({**batch, "label": _without(_one_channel(batch["label"]), self.lesions)})

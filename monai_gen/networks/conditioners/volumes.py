"""Conditioners whose input is a given scan, or a code learned from it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from monai.networks.nets.autoencoderkl import Encoder
from torch import Tensor

from monai_gen.data.contrast_roles import ContrastRoles
from monai_gen.errors import UserError
from monai_gen.losses.pooling import mean_pooled
from monai_gen.networks.architecture import register_network
from monai_gen.networks.codec import Codec
from monai_gen.networks.conditioners.base import Batch, Conditioner, Inputs
from monai_gen.networks.conditioners.masks import share_by_block
from monai_gen.networks.tuning.fast import accelerate


class _Encoding(Conditioner):
    _codec: Codec | None = None

    def connect(self, **outside: Any) -> None:
        self._codec = outside["codec"]()

    @property
    def codec(self) -> Codec:
        if self._codec is None:
            raise UserError(f"{type(self).__name__} needs the autoencoder. Call its connect(codec=...) first.")
        return self._codec

    def _latent(self, image: Tensor) -> Tensor:
        return self.codec.normalize(self.codec.encode(image)[0])


@register_network
class ScanConditioner(_Encoding):
    """``source`` (B, C, X, Y, Z), less what ``region`` (B, 1, X, Y, Z) hides. The null value hides all of it.

    The region is blanked before encoding, so nothing in it can reach the network through neighbouring latents.

    Args:
        task: what generation does with a scan. ``restoration`` is translation from a degraded copy.
        latent_channels: the channels of the encoded scan. None gives the scan itself to a ControlNet.
        source_modality: the modality of the paired scan in ``translation``, which decides how it is scaled.
        roles: the named contrasts that it translates between. ``source`` and ``region`` then have a channel for each
            source, which is encoded by itself, and ``contrast`` (B, targets) is 1 for the one to draw.
    """

    name = "scan"
    role = "scan"

    def __init__(
        self,
        task: Literal["inpainting", "translation", "restoration"],
        latent_channels: int | None,
        source_modality: str | None = None,
        roles: ContrastRoles | Mapping[str, Any] | None = None,
    ) -> None:
        self.roles = None if roles is None else ContrastRoles.model_validate(roles)
        named = {"roles": self.roles.model_dump(mode="json")} if self.roles else {}
        super().__init__(task=task, latent_channels=latent_channels, source_modality=source_modality, **named)
        self.task, self.source_modality = task, source_modality
        self.num_sources = len(self.roles.sources) if self.roles else 1
        self.num_flags = len(self.roles.targets) if self.roles and len(self.roles.targets) > 1 else 0
        self.channels = 0 if latent_channels is None else self.width(latent_channels)

    def width(self, channels: int) -> int:
        """The channels of its input to a network, if each source has this many."""
        return self.num_sources * (channels + 1) + self.num_flags

    def forward(self, batch: Batch) -> Inputs:
        region = self._take(batch, "region") > 0
        visible, hidden = self._take(batch, "source").float().masked_fill(region, 0), region.float()
        if self.channels:
            hidden = share_by_block(region, self.codec.factor)
            latent = self._latent(visible.unflatten(1, (self.num_sources, -1)).flatten(0, 1)).to(hidden.device)
            visible = (latent.unflatten(0, hidden.shape[:2]) * (hidden < 1)[:, :, None]).flatten(1, 2)
        parts, size = [visible, hidden], hidden.shape[2:]
        if self.num_flags:
            parts.append(self._take(batch, "contrast").float()[..., *[None] * len(size)].expand(-1, -1, *size))
        return {"concat" if self.channels else "control": torch.cat(parts, dim=1)}

    def null(self, inputs: Inputs) -> Inputs:
        ((key, value),) = inputs.items()
        counts = [value.shape[1] - self.num_sources - self.num_flags, self.num_sources, self.num_flags]
        visible, hidden, flags = value.split(counts, dim=1)
        return {key: torch.cat([0 * visible, torch.ones_like(hidden), flags], dim=1)}


@register_network
class CodeConditioner(_Encoding):
    """The encoder of a diffusion autoencoder, which is trained with the U-Net that decodes its code.

    The code has ``code_channels`` x ``code_grid``**3 numbers, whatever the scan's size. It is of the clean latent
    ``image`` in training. In sampling it is ``code``, or else that of ``source``, moved by ``share`` towards that
    of the scan ``towards``.
    """

    name = "code"
    role = "code"

    def __init__(
        self, latent_channels: int, code_channels: int = 4, code_grid: int = 4, widths: Sequence[int] = (16, 32)
    ) -> None:
        super().__init__(
            latent_channels=latent_channels, code_channels=code_channels, code_grid=code_grid, widths=list(widths)
        )
        self.channels, self.code_grid, levels = code_channels, code_grid, len(widths)
        groups = math.gcd(4, *widths)
        self.encoder = accelerate(
            Encoder(3, latent_channels, widths, code_channels, [1] * levels, groups, 1e-6, [False] * levels, False)
        )

    def encode(self, image: Tensor) -> Tensor:
        """The (B, code_channels, g, g, g) codes of RAS images in about 0-1."""
        return self._code(self._latent(image))

    def _code(self, latent: Tensor) -> Tensor:
        features = self.encoder(latent.to(next(self.parameters()).device)).float()
        return mean_pooled(features, [self.code_grid] * 3)

    def forward(self, batch: Batch) -> Inputs:
        if "code" in batch:
            code = batch["code"]
        elif "image" in batch:
            code = self._code(self.codec.normalize(batch["image"]))
        else:
            code = self.encode(self._take(batch, "source"))
            if "towards" in batch:
                code = code.lerp(self.encode(batch["towards"]), batch["share"].view(-1, 1, 1, 1, 1))
        shape = batch["image"].shape[2:] if "image" in batch else self._take(batch, "latent_shape")[0].tolist()
        return {"concat": F.interpolate(code, shape, mode="trilinear")}

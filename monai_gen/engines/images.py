"""Batches of images in any size and type, as the padded images and the latents that networks take."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_gen.data.slices import Factor
from monai_gen.data.volume import pad_to, round_up
from monai_gen.engines.batches import Batch, entry
from monai_gen.errors import UserError
from monai_gen.losses.pooling import max_pooled
from monai_gen.networks import Codec
from monai_gen.networks.protocols import declared
from monai_gen.utils.devices import send
from monai_gen.utils.host_copies import derived


def checked_image(batch: Batch, spatial_dims: int | None, key: str = "image") -> Tensor:
    """The batch's images. A label map that lacks the axis of channels gets one."""
    image = entry(batch, key)
    if image.ndim - 2 not in ([spatial_dims] if spatial_dims else [2, 3]):
        raise UserError(
            f"The batch's {key} has the shape {tuple(image.shape)}. Give (batch, channels, X, Y"
            f"{'' if spatial_dims == 2 else ', Z'}). MONAI's EnsureChannelFirstd adds the axis of channels."
        )
    if isinstance(label := batch.get("label"), Tensor):
        label = derived(label, Tensor.byte) if label.dtype == torch.bool else label
        batch["label"] = derived(label, lambda x: x[:, None]) if label.ndim == image.ndim - 1 else label
    return image


def pad_batch(batch: Batch, multiple: Factor, key: str = "image") -> None:
    """Pad the batch's volumes so that the size of ``key`` is a multiple of this. ``valid`` is 0 in the padding."""
    image = batch[key]
    if (size := round_up(image.shape[2:], multiple)) == image.shape[2:]:
        return
    valid = batch.get("valid", torch.ones_like(image[:, :1], dtype=torch.float32))
    for name, value in batch.items():
        if isinstance(value, Tensor) and value.ndim == image.ndim:
            # Beside a latent, a label map is on the image's finer grid.
            batch[name] = pad_to(value, (np.multiply(size, value.shape[2:]) // image.shape[2:]).tolist())
    batch["valid"] = pad_to(valid, size, repeat_edge=False)


def pad_for_autoencoder(batch: Batch, autoencoder: Any, key: str) -> None:
    checked_image(batch, None, key)
    pad_batch(batch, declared(autoencoder, "factor") or 1, key)


def pad_for_diffusion(batch: Batch, codec: Codec, backbone: Any) -> None:
    checked_image(batch, None if codec.is_identity else codec.spatial_dims)
    pad_batch(batch, np.multiply(codec.factor, declared(backbone, "size_multiple") or 1).tolist())


def posterior_of(batch: Batch, codec: Codec, backbone: Any = None) -> tuple[Tensor, Tensor | None]:
    """The mean and deviation of the batch's latents. The identity has no deviation.

    The batch is padded so that the latents fit the backbone, and its ``valid`` moves to the latents' grid.
    """
    pad_for_diffusion(batch, codec, backbone)
    if codec.is_identity:
        return batch["image"], None
    mean, deviation = (send(part.float(), batch["image"].device) for part in codec.encode(batch["image"].float()))
    if "valid" in batch:
        batch["valid"] = max_pooled(batch["valid"], mean.shape[2:])
    return mean, deviation


def latent_of(
    batch: Batch, codec: Codec, backbone: Any = None, draw_noise: Callable[[str, Tensor], Tensor] | None = None
) -> Tensor:
    """The normalised latents of ``posterior_of``: a draw with this noise, or else their mean."""
    mean, deviation = posterior_of(batch, codec, backbone)
    if deviation is None or draw_noise is None:
        return codec.normalize(mean)
    return codec.normalize(mean + deviation * draw_noise("posterior", mean))

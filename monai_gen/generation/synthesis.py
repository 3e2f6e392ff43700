"""From a mask to an image on the mask's own grid."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_gen.data.modality import MODALITY_CODES, IntensityRule, is_ct
from monai_gen.data.volume import Volume, crop_to, pad_to, round_up
from monai_gen.devices import compute_dtype
from monai_gen.errors import UserError
from monai_gen.generation.starting_scan import GivenScan
from monai_gen.inferers.sampler import sample_latent
from monai_gen.networks import Codec
from monai_gen.networks.conditioned import Conditioned
from monai_gen.networks.tuning.fast import cast_weights
from monai_gen.seeding import torch_generator

_AIR_HU = -1000.0


class Synthesizer:
    """Samples a latent for a mask, decodes it, and restores the intensities and the grid.

    Args:
        denoiser: a ``Denoiser`` or ``TokenModel``.
        guidance: a scale for each conditioner, by name.
        body_label: if the model has one, CT outside the mask is set to air.
        cast: store the denoiser's weights in ``precision``, in place. That halves their memory and spares casts.
    """

    def __init__(
        self,
        *,
        denoiser: Conditioned,
        codec: Codec,
        inferer: Callable[..., Tensor],
        intensity: IntensityRule | None = None,
        guidance: Mapping[str, float] | None = None,
        body_label: int | None = None,
        precision: str = "auto",
        cast: bool = False,
    ) -> None:
        dtype = compute_dtype(precision, next(denoiser.parameters()).device)
        self.denoiser = cast_weights(denoiser, dtype) if cast else denoiser
        self.codec, self.inferer, self.intensity = codec, inferer, intensity or IntensityRule()
        self.guidance, self.body_label, self.precision = dict(guidance or {}), body_label, precision

    def latent_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """(channels, x, y, z) for a RAS image of this size."""
        factor = self.codec.factor
        return self.denoiser.latent_channels, *(
            size // factor for size in round_up(shape, factor * self.denoiser.stride)
        )

    def __call__(
        self,
        mask: Volume,
        *,
        modality: str,
        noise: Tensor | Sequence[object],
        entries: Mapping[str, Any] | None = None,
        fields: Mapping[str, str] | None = None,
        given: GivenScan | None = None,
        covariates: Mapping[str, Any] | None = None,
    ) -> Volume:
        """A sample on the grid of ``mask``, which follows the mask if the model can.

        Args:
            noise: the starting latent on the RAS grid, or the key to draw it from.
            entries: further numeric entries of the batch, such as the body regions.
            fields: the sentence and covariates, by column.
            given: the real scan that the sample starts from.
            covariates: the released name of ``entries``.
        """
        ras, controlled = mask.to_ras(), self.denoiser.follows_masks
        values = {"spacing": ras.spacing, "modality": MODALITY_CODES[modality], **(entries or covariates or {})}
        values |= self.denoiser.read(fields or {})
        volumes = {"label": ras.array}
        if given is not None:
            values |= given.entries
            volumes = {
                key: x[:, *given.box] for key, x in (volumes | {"source": given.source, "region": given.region}).items()
            }
        batch: dict[str, Any] = {key: torch.as_tensor(value)[None] for key, value in values.items()}
        batch["fields"] = {column: [value] for column, value in (fields or {}).items()}
        decoded = self._decoded(batch, volumes, noise)
        if given is not None and given.bounds is not None:
            return mask.from_ras(given.composed(decoded.clip(0, 1 if is_ct(modality) else None)))
        image = self.intensity.restore(decoded, modality)
        if controlled and is_ct(modality) and self.body_label is not None and (ras.array == self.body_label).any():
            image[:, ras.array[0] == 0] = _AIR_HU
        return mask.from_ras(image)

    def _decoded(
        self, batch: dict[str, Any], volumes: Mapping[str, np.ndarray], noise: Tensor | Sequence[object]
    ) -> np.ndarray:
        size = volumes["label"].shape[1:]
        shape = self.latent_shape(size)
        if not isinstance(noise, Tensor):
            noise = torch.randn(shape, generator=torch_generator(*noise))
        padded = [length * self.codec.factor for length in shape[1:]]
        batch = batch | {key: pad_to(torch.from_numpy(array), padded)[None] for key, array in volumes.items()}
        batch["latent_shape"] = torch.tensor([shape[1:]])
        latent = sample_latent(
            self.inferer,
            self.denoiser,
            batch,
            noise.reshape(1, *shape),
            guidance=self.guidance,
            precision=self.precision,
        )
        decoded = crop_to(self.codec.decode(latent.cpu())[0], size).float().cpu().numpy()
        if not np.isfinite(decoded).all():
            raise UserError("A sample is not finite, and was not saved. Use --precision fp32, or lower the guidance.")
        return decoded

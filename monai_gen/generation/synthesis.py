"""From a mask to an image on the mask's own grid."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_gen.data.intensity import IntensityRule
from monai_gen.data.labels.body import open_air
from monai_gen.data.labels.landmarks import label_points, landmarks_of
from monai_gen.data.slices import along_axes, as_stacks, latent_positions, slice_places
from monai_gen.data.tissue import background_of
from monai_gen.data.volume import Volume, crop_to, pad_to, round_up
from monai_gen.diffusion.solvers import SOLVERS
from monai_gen.errors import UserError
from monai_gen.generation.batching import batch_size_for, sample_latents
from monai_gen.generation.stacks import slice_batches, stack_noise
from monai_gen.generation.starting_scan import CounterfactualScan, GivenScan
from monai_gen.inferers.counterfactual import latent_change
from monai_gen.inferers.sampler import Sampler, sample_latent
from monai_gen.networks import Codec, Denoiser, Guided
from monai_gen.networks.architecture import spatial_dims_of
from monai_gen.networks.autoencoders import latent_channels
from monai_gen.networks.conditioned import Conditioned
from monai_gen.networks.tuning.fast import cast_weights
from monai_gen.utils.device_memory import is_out_of_memory
from monai_gen.utils.devices import compute_dtype
from monai_gen.utils.modalities import MODALITY_CODES, is_ct
from monai_gen.utils.seeding import torch_generator

logger = logging.getLogger(__name__)

_AIR_HU = -1000.0


class Synthesizer:
    """Samples a latent for a mask, decodes it, and restores the intensities and the grid.

    Args:
        denoiser: a ``Denoiser`` or ``TokenModel``.
        codec: decodes the latent.
        inferer: takes noise to a latent, as a ``Sampler`` does.
        intensity: the rule by which the model's scans were scaled, which is undone.
        guidance: a scale for each conditioner, by name.
        body_label: if the model has one, CT outside the mask is set to air.
        clears_air: for a mask without that label, set the CT around the sample's own body to air.
        precision: that of the denoiser's arithmetic, such as ``fp32`` or ``bf16``.
        cast: store the denoiser's weights in ``precision``, in place. That halves their memory and spares casts.
        compile: call the denoiser through ``torch.compile``, as ``Guided`` does.
        shared_noise: in 2D, the share of the noise's variance that a stack's slices have in common.

    Example::

        model = ModelFolder.open("run/model")
        synthesize = Synthesizer(
            denoiser=model.denoiser(), codec=model.codec(), inferer=Sampler(), intensity=model.manifest.intensity
        )
        image = synthesize(read_label(Path("mask.nii.gz")), modality="ct", noise=[0])
    """

    _too_many_voxels = math.inf  # In the smallest batch that has run out of memory.

    def __init__(
        self,
        *,
        denoiser: Conditioned,
        codec: Codec,
        inferer: Callable[..., Tensor],
        intensity: IntensityRule | None = None,
        guidance: Mapping[str, float] | None = None,
        body_label: int | None = None,
        clears_air: bool = False,
        precision: str = "auto",
        cast: bool = False,
        compile: bool = False,
        shared_noise: float = 0.9,
    ) -> None:
        if not 0 <= shared_noise <= 1:
            raise UserError(f"shared_noise is {shared_noise}. Give a share from 0 to 1.")
        self.guided = Guided(denoiser, compile=compile)
        self.guided.check_guidance(guidance or {})
        if isinstance(denoiser, Denoiser) and isinstance(inferer, Sampler):
            inferer.check(denoiser.process)
        self.spatial_dims, self.shared_noise = codec.spatial_dims or spatial_dims_of(denoiser), shared_noise
        dtype = compute_dtype(precision, next(denoiser.parameters()).device)
        self.denoiser = cast_weights(denoiser, dtype) if cast else denoiser
        self.codec, self.inferer, self.intensity = codec, inferer, intensity or IntensityRule()
        self.guidance, self.precision = dict(guidance or {}), precision
        self.body_label, self.clears_air = body_label, clears_air

    def latent_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """(channels, x, y, z) for a RAS image of this size."""
        padded = round_up(shape, (self._factors * along_axes(self.denoiser.stride, self.spatial_dims)).tolist())
        channels = self.denoiser.latent_channels or latent_channels(self.codec.autoencoder)
        return channels, *(padded // self._factors).tolist()

    @property
    def _factors(self) -> np.ndarray:
        return np.array(along_axes(self.codec.factor, self.spatial_dims))

    def __call__(
        self,
        mask: Volume,
        *,
        modality: str,
        noise: Tensor | Sequence[object],
        fields: Mapping[str, str] | None = None,
        given: GivenScan | None = None,
        covariates: Mapping[str, Any] | None = None,
    ) -> Volume:
        """A sample on the grid of ``mask``, which follows the mask if the model can.

        Args:
            mask: the label map.
            modality: one that the model knows, such as ``ct``.
            noise: the starting latent on the RAS grid, or the key to draw it from.
            covariates: further numeric entries of the batch, such as the body regions.
            fields: the sentence and covariates, by column.
            given: the real scan that the sample starts from.
        """
        batch, start = self._start(
            mask, modality=modality, noise=noise, covariates=covariates, fields=fields, given=given
        )
        if self.spatial_dims == 2:
            latent = as_stacks(torch.cat([self._latent(*own) for own in slice_batches(batch, start)]))
        else:
            latent = self._latent(batch, start)
        return self._image(latent, mask, modality, given)

    def _latent(self, batch: Mapping[str, Any], noise: Tensor) -> Tensor:
        return sample_latent(self.inferer, self.guided, batch, noise, guidance=self.guidance, precision=self.precision)

    def change(self, mask: Volume, *, given: CounterfactualScan, **call: Any) -> Volume:
        """What a call's ``fields`` change in a scan, on the scale of 0-1. The other arguments are a call's too."""
        if not isinstance(self.inferer, Sampler) or self.inferer.solver not in SOLVERS:
            raise UserError(f"A counterfactual needs the stock Sampler, with the solver {' or '.join(SOLVERS)}.")
        wanted, noise = self._start(mask, given=given, **call)
        call |= {"fields": given.own_fields, "noise": noise}
        own, _ = self._start(mask, given=given, **call)
        latent = self.codec.normalize(self.codec.encode(own["source"])[0]).cpu()
        change_of = partial(latent_change, self.inferer, self.guided, guidance=self.guidance, precision=self.precision)
        if self.spatial_dims == 2:
            parts = zip(slice_batches(own, latent), slice_batches(wanted, noise), strict=True)
            change = as_stacks(torch.cat([change_of(x, eps, (before, after)) for (before, x), (after, eps) in parts]))
        else:
            change = change_of(latent, noise, (own, wanted))
        before, after = (
            self.intensity.clip(self._decoded(x, given.source.shape[1:]), call["modality"])
            for x in (latent, latent + change.cpu())
        )
        return mask.from_ras(after - before)

    def batch_size(self, shape: Sequence[int]) -> int:
        """How many RAS images of this size ``together`` should be given. 1 where each must be a call of its own."""
        if type(self).__call__ is not Synthesizer.__call__ or self.spatial_dims == 2:
            return 1
        return batch_size_for(self.inferer, self.denoiser, self.latent_shape(shape)[1:])

    def together(self, calls: Sequence[Mapping[str, Any]]) -> list[Volume]:
        """A sample for each set of a call's keyword arguments, ``mask`` included, from one batch if memory allows."""
        starts = [self._start(**call) for call in calls]
        if (voxels := sum(noise.numel() for _, noise in starts)) < self._too_many_voxels:
            try:
                latents = sample_latents(
                    self.inferer, self.guided, starts, guidance=self.guidance, precision=self.precision
                )
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._too_many_voxels = voxels
                logger.warning("A batch of %d samples ran out of memory. They now run one at a time.", len(calls))
            else:
                return [
                    self._image(latent, call["mask"], call["modality"], call.get("given"))
                    for latent, call in zip(latents, calls, strict=True)
                ]
        return [self(**call) for call in calls]

    def _start(
        self,
        mask: Volume,
        *,
        modality: str,
        noise: Tensor | Sequence[object],
        fields: Mapping[str, str] | None = None,
        given: GivenScan | None = None,
        covariates: Mapping[str, Any] | None = None,
    ) -> tuple[dict[str, Any], Tensor]:
        """The batch of one sample, and its noise."""
        ras = mask.to_ras()
        values = {"spacing": ras.spacing, "modality": MODALITY_CODES[modality], **(covariates or {})}
        values |= self.denoiser.read(fields or {})
        volumes = {"label": ras.array}
        if given is not None:
            values |= given.entries
            volumes = {
                key: x[:, *given.box] for key, x in (volumes | {"source": given.source, "region": given.region}).items()
            }
        batch: dict[str, Any] = {key: torch.as_tensor(value)[None] for key, value in values.items()}
        batch["fields"] = {column: [value] for column, value in (fields or {}).items()}
        shape = self.latent_shape(volumes["label"].shape[1:])
        if not isinstance(noise, Tensor):
            noise = self._noise(shape, torch_generator(*noise))
        padded = np.multiply(shape[1:], self._factors).tolist()
        batch |= {key: pad_to(torch.from_numpy(array), padded)[None] for key, array in volumes.items()}
        batch["latent_shape"] = torch.tensor([shape[1 : 1 + self.spatial_dims]])
        if "position" in self.denoiser.conditioners:
            corner = [0] * 3 if given is None else [axis.start or 0 for axis in given.box]
            batch["position"] = latent_positions(corner, padded, ras.shape, self._factors)[None]
        if located := self.denoiser.located_labels:
            batch["landmarks"] = landmarks_of(label_points(ras.array[0]), located, ras.shape)[None]
        if self.spatial_dims == 2:
            batch["slice_place"] = slice_places(ras.shape[2])[slice(None) if given is None else given.box[2]]
        return batch, noise.reshape(1, *shape)

    def _noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        if self.spatial_dims == 2:
            return stack_noise(shape, generator, self.shared_noise)
        return torch.randn(*shape, generator=generator)

    def _decoded(self, latent: Tensor, size: Sequence[int]) -> np.ndarray:
        decoded = crop_to(self.codec.decode(latent.cpu())[0], size).float().cpu().numpy()
        if not np.isfinite(decoded).all():
            raise UserError("A sample is not finite, and was not saved. Use --precision fp32, or lower the guidance.")
        return decoded

    def _image(self, latent: Tensor, mask: Volume, modality: str, given: GivenScan | None) -> Volume:
        ras, controlled = mask.to_ras(), self.denoiser.follows_masks
        size = ras.shape if given is None else ras.array[0][given.box].shape
        decoded = self._decoded(latent, size)
        label = ras.array[0] if controlled else np.zeros(ras.shape, np.uint8)
        if given is not None and given.bounds is not None:
            image = given.composed(self.intensity.clip(decoded, modality))
        else:
            image = self.intensity.restore(decoded, modality)
            is_outlined = self.body_label is not None and (label == self.body_label).any()
            if is_outlined or self.clears_air:
                for values, channel in zip(image, self.intensity.channels_of(modality, len(image)), strict=True):
                    if is_ct(channel.modality):
                        values[label == 0 if is_outlined else open_air(values, label)] = _AIR_HU
        if modality in self.intensity.zero_background:
            self._clear_background(image, decoded, label, modality, given)
        return mask.from_ras(image)

    def _clear_background(
        self, image: np.ndarray, decoded: np.ndarray, label: np.ndarray, modality: str, given: GivenScan | None
    ) -> None:
        """A decoder never gives exact zeros, so they are set in ``image`` where the real scans have them."""
        channels = self.intensity.without_ct(modality, len(image))
        if given is not None and given.original is not None:
            background = given.background(decoded, channels)
        elif modality in self.intensity.labels_cover_tissue and label.any():
            background = label == 0
        else:
            background = background_of(decoded[channels].clip(0), label)
        for channel in channels:
            image[channel][background] = 0

"""New label maps from a mask model, with control of organ and tumour sizes."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.utils import ensure_tuple

from monai_gen.data.labels import ct_labels
from monai_gen.data.labels.ct_cleanup import clean_ct_mask
from monai_gen.data.labels.lesions import remove_islands
from monai_gen.data.training.label_data import ABSENT, size_context
from monai_gen.data.volume import Volume, centred_affine, crop_to, round_up
from monai_gen.errors import UserError
from monai_gen.inferers.mask_context import SIZE_LABELS, SIZE_LABELS_V2, tumours_of
from monai_gen.inferers.sampler import Sampler, sample_latent
from monai_gen.inferers.streaming.inferers import StreamingDecoder
from monai_gen.networks import Codec, Denoiser
from monai_gen.networks.autoencoders import latent_channels
from monai_gen.networks.conditioners.base import Inputs
from monai_gen.networks.conditioners.unet_inputs import ContextConditioner, SpacingConditioner, conditioners_for
from monai_gen.utils.seeding import torch_generator
from monai_gen.weights import ModelFolder
from monai_gen.weights.maisi import variants as published


class _ContextV2(ContextConditioner):
    def null(self, inputs: Inputs) -> Inputs:
        return {"context": torch.full_like(inputs["context"], ABSENT)}


class MaskSampler:
    """Draws masks from a model folder's mask model. The networks load when the first mask is needed.

    Args:
        guidance: the scale of MAISI's version 2 against a context in which nothing is given; by default 2.

    Attributes:
        maisi_version: 1 or 2, or None for a mask model that was trained here.
    """

    def __init__(
        self,
        model: ModelFolder,
        *,
        decoder: StreamingDecoder,
        device: torch.device,
        num_steps: int | None = None,
        guidance: float | None = None,
    ) -> None:
        model.stored("mask_unet")
        if (description := model.manifest.mask_model) is None:
            raise UserError(f"The manifest in {model.path} does not describe its mask model. Import it again.")
        self.model, self.description, self.decoder, self.device = model, description, decoder, device
        self.maisi_version = published.mask_model_version(model.manifest)
        solver, self.guidance = "multistep", dict[str, float]()
        if self.maisi_version == 2:
            solver, self.guidance = "euler", {"context": published.MASK_GUIDANCE_V2 if guidance is None else guidance}
        elif guidance is not None:
            raise UserError(
                f"requests::mask_model_guidance is for MAISI's version 2 mask model, which {model.path} lacks. "
                "Unset it."
            )
        self.sampler = Sampler(num_steps=num_steps or description.num_steps, solver=solver)

    @cached_property
    def _networks(self) -> tuple[Denoiser, Codec]:
        unet = self.model.network("mask_unet")
        own = conditioners_for(unet, wanted=["context"])
        if self.maisi_version == 2:
            own = [SpacingConditioner(published.CONDITION_SCALE), _ContextV2()]
        denoiser = Denoiser(unet, self.description.process, conditioners=own)
        latent, autoencoder = self.description.latent, self.model.network("mask_autoencoder").to(self.device)
        return denoiser.to(self.device).eval(), Codec(autoencoder, shift=latent.shift, scale=latent.scale)

    def __call__(
        self,
        sizes: Sequence[float],
        *key: Any,
        spacing: Sequence[float] | None = None,
        tumors: Collection[int] | None = None,
    ) -> Volume:
        """A cleaned RAS mask for the context ``sizes``, from the noise that ``key`` names.

        Args:
            spacing: the spacing in mm that MAISI's version 2 draws at. The others have one spacing.
            tumors: those that a mask of MAISI's keeps; by default, those that have a size.
        """
        if spacing is not None and self.maisi_version != 2:
            raise UserError("Only MAISI's version 2 mask model draws at a given spacing.")
        spacing = spacing or self.description.spacing
        label = self._decoded(sizes, spacing, key)
        if self.maisi_version is None:
            label = remove_islands(label, single=self.description.one_piece)
        else:
            if tumors is None:
                tumors = tumours_of(sizes, SIZE_LABELS_V2 if self.maisi_version == 2 else SIZE_LABELS)
            # Fine-tuning may have given the kidney mass's id to something else.
            name = self.model.manifest.labels.names.get(ct_labels.KIDNEY_MASS)
            label = clean_ct_mask(label, tumors=[*tumors, *([] if name else [ct_labels.KIDNEY_MASS])])
        return Volume(label[None], centred_affine(label.shape, spacing))

    def _decoded(self, sizes: Sequence[float], spacing: Sequence[float], key: Sequence[Any]) -> np.ndarray:
        denoiser, codec = self._networks
        factor = max(ensure_tuple(codec.factor))
        shape = [size // factor for size in round_up(self.description.shape, factor * denoiser.stride)]
        noise = torch.randn(1, latent_channels(codec.autoencoder), *shape, generator=torch_generator(*key))
        context = size_context(sizes) if self.description.size_labels else list(sizes)
        batch = {"context": torch.tensor([[context]]), "spacing": torch.tensor([spacing])}
        latent = sample_latent(
            self.sampler, denoiser, batch, noise, guidance=self.guidance, precision=self.decoder.precision
        )
        channels = self.decoder(codec.denormalize(latent.cpu()), codec.autoencoder, argmax=True)
        table = np.array(
            self.description.channel_labels, np.uint8 if max(self.description.channel_labels) < 256 else np.int16
        )
        return table[crop_to(channels[0, 0], self.description.shape).numpy()]

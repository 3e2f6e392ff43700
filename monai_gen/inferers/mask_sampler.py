"""New label maps from a mask model, with control of organ and tumour sizes."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.utils import ensure_tuple

from monai_gen.data.labels import ct_labels
from monai_gen.data.labels.anatomy import mask_facts, oddness
from monai_gen.data.labels.ct_cleanup import clean_ct_mask
from monai_gen.data.labels.lesions import remove_islands, remove_lesions
from monai_gen.data.training.population import ABSENT, Traits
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
from monai_gen.weights.families.mask_model import mask_conditioners
from monai_gen.weights.maisi import variants as published

_MOST_DRAWS = 4


def grid_of(case: Traits, spacing: Sequence[float]) -> tuple[int, ...]:
    return tuple(max(round(length / own), 1) for length, own in zip(case.field, spacing, strict=True))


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
        if code := self.description.code:
            denoiser = Denoiser(unet, self.description.process, conditioners=mask_conditioners(len(code.size)))
            return denoiser.to(self.device).eval(), Codec()
        own = conditioners_for(unet, wanted=["context"])
        if self.maisi_version == 2:
            own = [SpacingConditioner(published.CONDITION_SCALE), _ContextV2()]
        denoiser = Denoiser(unet, self.description.process, conditioners=own)
        latent, autoencoder = self.description.latent, self.model.network("mask_autoencoder").to(self.device)
        return denoiser.to(self.device).eval(), Codec(autoencoder, shift=latent.shift, scale=latent.scale)

    def of_case(self, case: Traits, spacing: Sequence[float], *key: Any) -> Volume:
        """A cleaned mask on the case's grid, from a model with a code.

        One whose labels, pieces or neighbours are unusual is drawn again a few times, and the least unusual is kept.
        """
        sizes = dict(zip(self.description.size_labels or (), case.sizes, strict=True))
        tried: list[tuple[tuple[int, float], np.ndarray]] = []
        for attempt in range(_MOST_DRAWS):
            label = self._placed(case, spacing, (*key, attempt))
            label = remove_lesions(label, {value: () for value, size in sizes.items() if size == ABSENT})
            label = remove_islands(label, single=self.description.one_piece)
            facts = mask_facts(label, spacing)
            lacking = sum(size != ABSENT and ("size", value, 0) not in facts for value, size in sizes.items())
            faults = lacking, oddness(facts, self.description.norms)
            tried = [min([*tried, (faults, label)], key=lambda own: own[0])]
            if not any(faults):
                break
        return Volume(tried[0][1][None], centred_affine(label.shape, spacing))

    def _placed(self, case: Traits, spacing: Sequence[float], key: Sequence[Any]) -> np.ndarray:
        code, population = self.description.code, self.description.population
        assert code is not None and population is not None
        noise = torch.randn(1, code.channels, *code.size, generator=torch_generator(*key))
        unwarped = [*population.context(case), 0.0]
        batch = {"context": torch.tensor([[unwarped]]), "position": code.positions()[None]}
        clean = sample_latent(self.sampler, self._networks[0], batch, noise, precision=self.decoder.precision)
        shape = np.array(grid_of(case, spacing))
        size = np.clip(np.rint(np.divide(case.box, spacing)).astype(int), 1, shape)
        before = np.rint((shape - size) * case.place).astype(int)
        return np.pad(code.decode(clean[0], size.tolist()), np.column_stack([before, shape - size - before]))

    def __call__(
        self,
        sizes: Sequence[float],
        *key: Any,
        spacing: Sequence[float] | None = None,
        tumors: Collection[int] | None = None,
    ) -> Volume:
        """A cleaned RAS mask for the context ``sizes``, from a model with an autoencoder and the noise of ``key``.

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
        # Those that were trained here read their sizes centred and enlarged.
        context = list(sizes) if self.maisi_version else [30 * (max(size, -0.5) - 0.5) for size in sizes]
        batch = {"context": torch.tensor([[context]]), "spacing": torch.tensor([spacing])}
        latent = sample_latent(
            self.sampler, denoiser, batch, noise, guidance=self.guidance, precision=self.decoder.precision
        )
        channels = self.decoder(codec.denormalize(latent.cpu()), codec.autoencoder, argmax=True)
        table = np.array(
            self.description.channel_labels, np.uint8 if max(self.description.channel_labels) < 256 else np.int16
        )
        return table[crop_to(channels[0, 0], self.description.shape).numpy()]

"""A pass over a user's own loader before training. It refuses mistakes, and learns what a model must know."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from monai_gen import distributed
from monai_gen.data.training.cache import moments_of, statistics_of
from monai_gen.data.training.loader_facts import BatchFacts, LoaderFacts
from monai_gen.data.training.loaders import TrainingLoader
from monai_gen.engines.batches import Batch, prepared_batch
from monai_gen.engines.images import checked_image, pad_for_diffusion, posterior_of
from monai_gen.engines.trainer import BaseTrainer
from monai_gen.errors import UserError, raise_problems
from monai_gen.networks import Codec, Denoiser
from monai_gen.networks.history import (
    NO_STATISTICS,
    History,
    LatentSpace,
    faults_of_conditions,
    histories_of,
    history_of,
    why_not_storable,
)
from monai_gen.networks.latent_spaces import image_dims
from monai_gen.networks.tuning.fast import to_device
from monai_gen.networks.tuning.mask_embedding import embedding_factors
from monai_gen.utils.seeding import seeded

logger = logging.getLogger(__name__)

_MOST_BATCHES = 256
# Noise of deviation 1 hides nothing of values that spread further than this, such as HU.
_WIDEST_UNSCALED = 50


def loader_facts(
    loader: Any, prepare: Callable[[Any], Batch], *, masks: bool, visit: Callable[[Batch], None] | None = None
) -> LoaderFacts:
    """The facts of every rank's first batches. ``masks`` says that ``label`` is one. ``visit`` gets each batch."""
    if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
        raise UserError(f"The loader is a {type(loader).__name__}. Give a DataLoader, or a list of batches.")
    found = []
    with seeded("first pass"), torch.no_grad():
        for given in islice(loader, _MOST_BATCHES):
            batch = prepare(given)
            image = checked_image(batch, None)
            found.append(BatchFacts.of(given, image, batch.get("label") if masks else None, batch.get("modality")))
            if visit is not None:
                visit(batch)
    if not (batches := [batch for share in distributed.gather(found) for batch in share]):
        raise UserError("The loader gives no batch.")
    dataset = getattr(loader, "dataset", None)
    return LoaderFacts(batches, len(dataset) if isinstance(dataset, Sized) else sum(own.shape[0] for own in batches))


class KeptLatentSpace:
    """Saves a codec's statistics with a trainer, since another pass over a random loader would give others."""

    def __init__(self, codec: Codec, denoiser: Denoiser) -> None:
        self.codec, self.denoiser = codec, denoiser

    def note(self) -> None:
        for history in _of_trained_networks(self.denoiser):
            history.latents = LatentSpace.of(self.codec)

    def state_dict(self) -> dict[str, Any]:
        return {"statistics": LatentSpace.of(self.codec).statistics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["statistics"]:
            self.codec.set_statistics(*state["statistics"])
            self.note()


def _has_frozen_unet(denoiser: Denoiser) -> bool:
    return denoiser.controlnet is not None and not denoiser.train_unet


def _of_trained_networks(denoiser: Denoiser) -> list[History]:
    frozen = history_of(denoiser.unet) if _has_frozen_unet(denoiser) else None
    return [history for history in histories_of(denoiser) if history is not frozen]


def prepare_diffusion(trainer: BaseTrainer, denoiser: Denoiser, codec: Codec, *, is_given: bool) -> None:
    """Give a codec its statistics if it has none, and tell the networks' histories what they are trained on.

    Args:
        is_given: False for the identity that stands in for no codec. That one scales only values far beyond 1.
    """
    needs_pass = not codec.is_identity or (is_given and not codec.has_statistics)
    if not (needs_pass or (histories_of(denoiser) and not isinstance(trainer.data_loader, TrainingLoader))):
        return
    if isinstance(codec.autoencoder, nn.Module):
        to_device(codec.autoencoder, trainer.state.device)
    if not codec.is_identity:
        _warn_if_not_storable(denoiser, codec)
    _keep_to_earlier_latents(denoiser, codec)
    moments: list[Tensor] = []

    def visit(batch: Batch) -> None:
        if not (moments and codec.has_statistics):
            with trainer.autocast():
                mean, deviation = posterior_of(batch, codec, denoiser.unet)
            _check_fit(denoiser, codec, batch, mean)
            deviation = torch.zeros_like(mean) if deviation is None else deviation
            moments.append(moments_of(mean.transpose(0, 1).cpu(), deviation.transpose(0, 1).cpu()))
        else:
            pad_for_diffusion(batch, codec, denoiser.unet)
        denoiser.inputs(batch)

    facts = loader_facts(
        trainer.data_loader, lambda given: prepared_batch(trainer, given), masks=denoiser.follows_masks, visit=visit
    )
    if histories_of(denoiser):
        facts.check_orientation()
        raise_problems("No model of these networks could generate:", faults_of_conditions(denoiser, facts))
    is_wide = facts.extremes[1] - facts.extremes[0] > _WIDEST_UNSCALED
    if not (codec.has_statistics or _has_frozen_unet(denoiser)) and (is_given or is_wide):
        codec.set_statistics(*statistics_of([own for share in distributed.gather(moments) for own in share]))
    for history in _of_trained_networks(denoiser):
        history.data, history.process = facts, denoiser.process
    kept = KeptLatentSpace(codec, denoiser)
    kept.note()
    trainer.keep_state("latent_space", kept)


def _keep_to_earlier_latents(denoiser: Denoiser, codec: Codec) -> None:
    """A frozen U-Net needs the latents and the noise that it knows. One that trains keeps its statistics if it can."""
    earlier = history.latents if (history := history_of(denoiser.unet)) else None
    is_frozen = _has_frozen_unet(denoiser)
    if is_frozen and history and history.process:
        denoiser.process.check_fits(history.process, "ControlNet")
    if earlier and (is_frozen or (earlier.encoder == LatentSpace.of(codec).encoder and not codec.has_statistics)):
        earlier.impose_on(codec)
    if is_frozen and not (codec.is_identity or codec.has_statistics):
        raise UserError(NO_STATISTICS)


def _warn_if_not_storable(denoiser: Denoiser, codec: Codec) -> None:
    reasons = [
        why_not_storable(part, trained=False) for part in (denoiser.unet, denoiser.controlnet) if part is not None
    ]
    for reason in filter(None, [*reasons, why_not_storable(codec.autoencoder)]):
        logger.warning("%s Until then, Model.from_networks refuses it.", reason)


def _check_fit(denoiser: Denoiser, codec: Codec, batch: Batch, latent: Tensor) -> None:
    """Name the argument to change, where PyTorch would only name two shapes."""
    name, channels = type(denoiser.unet).__name__, latent.shape[1]
    if not latent.isfinite().all():
        raise UserError("The autoencoder's latents are not finite. Use precision='fp32', or train it again.")
    if (own := denoiser.latent_channels) not in (None, channels):
        source = "The images have" if codec.is_identity else "The codec's latents have"
        raise UserError(
            f"{source} {channels} channel(s), and the {name} has out_channels={own}. Build it for {channels}, or give "
            "the trainer the codec that it is meant for."
        )
    embedding = getattr(denoiser.controlnet, "controlnet_cond_embedding", None)
    if embedding is not None and denoiser.follows_masks and "label" in batch:
        factors = [size // own for size, own in zip(batch["label"].shape[2:], latent.shape[2:], strict=True)]
        if embedding_factors(embedding) != factors:
            raise UserError(
                f"The ControlNet shrinks a mask by {embedding_factors(embedding)}, and the latents are smaller than "
                f"the masks by {factors}. Give it {max(factors).bit_length()} conditioning_embedding_num_channels, "
                f"such as {(16,) * max(factors).bit_length()}."
            )


def check_autoencoder_loader(trainer: BaseTrainer, autoencoder: nn.Module, key: str) -> None:
    """Refuse now what the diffusion trainer would refuse after this autoencoder has trained."""
    if history_of(autoencoder):

        def prepare(given: Any) -> Batch:
            return {"image": checked_image(prepared_batch(trainer, given), image_dims(autoencoder), key)}

        loader_facts(trainer.data_loader, prepare, masks=False).check_orientation()

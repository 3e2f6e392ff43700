"""What a network that was made in Python has been trained on, so that a model of it needs no more arguments."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from monai_gen.data.training.loader_facts import LoaderFacts
from monai_gen.diffusion.process import Process
from monai_gen.errors import UserError, brief
from monai_gen.networks.architecture import Architecture
from monai_gen.networks.autoencoders import encoder_state
from monai_gen.networks.codec import Codec
from monai_gen.networks.conditioners.unet_inputs import OWN_CLASSES, ContextConditioner
from monai_gen.networks.denoiser import Denoiser
from monai_gen.utils.files import content_checksum
from monai_gen.utils.modalities import MODALITY_CODES

UNTRAINED = "The {name} is untrained. Run its trainer, with an optimizer that has its parameters."
NO_STATISTICS = (
    "The codec has no latent statistics, and those that the denoiser was trained with are not known. Give the codec "
    "that its trainer had, or state them: Codec(autoencoder, shift=..., scale=...), with scale=1 for unscaled latents."
)


@dataclass(frozen=True)
class LatentSpace:
    """A codec's latents: its encoder's ``fingerprint``, which is None for the identity, and its statistics."""

    encoder: str | None
    statistics: tuple[list[float], list[float]] | None

    @classmethod
    def of(cls, codec: Codec) -> "LatentSpace":
        network = codec.autoencoder
        state = encoder_state(network) if isinstance(network, nn.Module) else {}
        statistics = codec.shift.flatten().tolist(), codec.scale.flatten().tolist()
        return cls(
            None if codec.is_identity else fingerprint(state.values()), statistics if codec.has_statistics else None
        )

    def impose_on(self, codec: Codec) -> None:
        """Give a codec these statistics if it has none, and refuse one that makes other latents."""
        own = LatentSpace.of(codec)
        if self.encoder is not None and own.encoder is None:
            raise UserError("The denoiser was trained on an autoencoder's latents. Give that codec here too.")
        if self.encoder not in (None, own.encoder):
            raise UserError(
                "The denoiser was trained with another autoencoder, or this one has been trained since. Give the one "
                "that it was trained with, or train the denoiser again."
            )
        if self.statistics and not own.statistics:
            codec.set_statistics(*self.statistics)
        elif self.statistics and own.statistics and not all(map(np.allclose, self.statistics, own.statistics)):
            raise UserError(
                f"The codec's shift and scale are {own.statistics}, and the denoiser was trained with "
                f"{self.statistics}. Give the codec that it was trained with."
            )


@dataclass
class History:
    """What has happened to a network since ``monai_gen.network`` made it. The network's twins share this object.

    Attributes:
        first_weights: the ``fingerprint`` of its weights when it was new.
        data, latents, process: what a diffusion trainer's loader gave it, through which codec, and with which noise.
    """

    first_weights: str
    data: LoaderFacts | None = None
    latents: LatentSpace | None = None
    process: Process | None = None


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """A checksum of a few values from each tensor. It changes with training, and not with the device."""
    return content_checksum([value.detach().flatten()[:: value.numel() // 8 + 1].tolist() for value in tensors])


def history_of(network: Any) -> History | None:
    """None unless ``monai_gen.network`` made it."""
    return getattr(network, "monai_gen_history", None)


def histories_of(denoiser: Denoiser) -> list[History]:
    """Those of its U-Net and its ControlNet, in that order, as far as they have one."""
    parts = (getattr(denoiser, name, None) for name in ("unet", "controlnet"))
    return list(filter(None, map(history_of, parts)))


def keep_to_training(denoiser: Denoiser, codec: Codec) -> None:
    """Give the codec the statistics of training if it has none. Refuse other latents or noise than training had."""
    for history in histories_of(denoiser):
        if history.process is not None:
            denoiser.process.check_fits(history.process, "denoiser")
        if history.latents is not None:
            history.latents.impose_on(codec)


def faults_of_conditions(denoiser: Denoiser, facts: LoaderFacts, modalities: Sequence[str] = ()) -> list[str]:
    """What the batches tell the denoiser, and generation could not. Before training, the modalities are not known."""
    faults = []
    if any(isinstance(item, ContextConditioner) for item in denoiser.conditioners.values()):
        faults.append(
            "The denoiser reads the batch's 'context', and generation has none to give. Give the Denoiser a "
            "CovariateConditioner for each number or category, or a Conditioner of your own. To train on a context "
            "without making a model, build the networks without monai_gen.network."
        )
    codes, seen = {name: MODALITY_CODES[name] for name in modalities}, set(facts.modality_codes)
    # 0 is also the null class.
    unknown = seen - {0, *(codes or MODALITY_CODES).values()}
    if "modality" in denoiser.conditioners and (unknown or not seen.issuperset(codes.values())):
        faults.append(
            f"The batches' modality was {brief(sorted(seen if codes else unknown)) or 'missing'}, and generation gives "
            f"the class codes {codes or MODALITY_CODES}. Train with those, and name each as modality. {OWN_CLASSES}"
        )
    return faults


def why_not_storable(part: nn.Module, *, trained: bool = True) -> str | None:
    """What keeps a network out of a model, with the fix. Without ``trained``, it may still be new."""
    name = type(part).__name__
    if not isinstance(architecture := getattr(part, "architecture", None), Architecture):
        return (
            f"The arguments of the {name} are not known. Make it with monai_gen.network({name}, ...). If it is "
            "trained already, give the new one its weights with load_state_dict."
        )
    is_new = (history := history_of(part)) is not None and history.first_weights == fingerprint(part.parameters())
    # A class that brings its own weights starts the same from every seed.
    if trained and is_new and fingerprint(architecture.build().parameters()) != fingerprint(part.parameters()):
        return UNTRAINED.format(name=name)
    return None

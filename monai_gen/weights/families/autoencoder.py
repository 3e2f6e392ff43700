"""Start and save of an autoencoder, and of the statistics of its latents."""

from collections.abc import Sequence
from functools import partial

import torch
from monai.networks.nets import AutoencoderKL
from torch import nn

from monai_gen.data.training.dataset import TrainingData
from monai_gen.networks import Architecture
from monai_gen.networks.architecture import with_compression
from monai_gen.networks.autoencoders import encoder_state
from monai_gen.networks.initialization import open_bottleneck
from monai_gen.weights.maisi.definitions import as_maisi_autoencoder
from monai_gen.weights.manifest import LatentStatistics
from monai_gen.weights.run_model import RunModel


def start_autoencoder(
    model: RunModel, declared: partial, *, as_maisi: bool = False, compression: Sequence[int] | None = None
) -> nn.Module:
    """The base model's, or else a new one.

    ``as_maisi`` puts MAISI's class in the place of ``AutoencoderKL``. ``compression`` has a factor for each axis.
    """
    if (network := model.from_base("autoencoder")) is None:
        architecture = Architecture.of(declared)
        architecture = as_maisi_autoencoder(architecture) if as_maisi else architecture
        architecture = with_compression(architecture, compression) if compression else architecture
        network = architecture.build(model.seed, "autoencoder")
        if isinstance(network, AutoencoderKL):
            open_bottleneck(network)
    return network


def save_autoencoder(model: RunModel, autoencoder: nn.Module, data: TrainingData) -> None:
    """If its encoder is the stored one's, latents and all that was trained on them stay valid."""
    own, identity = encoder_state(autoencoder), None
    if model.has("autoencoder"):
        stored = model.tensors("autoencoder")
        if all(key in stored and torch.equal(value.cpu(), stored[key]) for key, value in own.items()):
            identity = model.stored("autoencoder").identity
    model.store({"autoencoder": autoencoder}, data, stands_for=identity)


def save_latent_statistics(model: RunModel, shift: list[float], scale: list[float]) -> None:
    """Store the statistics, unless there are a base model's, or any that a network has been trained with."""
    kept = model.manifest.latent if model.trains_on_latents else None
    model.save(latent=model.base_manifest.latent or kept or LatentStatistics(shift=shift, scale=scale))

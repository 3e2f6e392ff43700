"""The setting ``latent_space``: whether a run learns its autoencoder, or else which one it takes as it is."""

from collections import Counter
from functools import partial
from typing import Any, cast

import torch
from monai.utils import ensure_tuple_rep
from torch import nn

from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError
from monai_gen.networks import Architecture, Codec
from monai_gen.networks.latent_spaces import SlicewiseAutoencoder, Voxels, image_dims
from monai_gen.networks.protocols import factor_of, required
from monai_gen.weights.manifest import LEARNED, VOXELS, Manifest
from monai_gen.weights.model_folder import frozen_identity, serialized
from monai_gen.weights.pretrained_vae import pretrained_autoencoder


def chosen_autoencoder(choice: Any, data: TrainingData, slice_axis: int | None = None) -> Any:
    """The one that ``latent_space`` names. A 2D one takes volumes along ``slice_axis``, or else their thick axis."""
    if choice == VOXELS:
        return Voxels(data.spatial_dims, data.num_channels)
    if data.spatial_dims == 3 and slice_axis is None:
        slice_axis = _thick_axis(data)
    if isinstance(choice, str):
        return pretrained_autoencoder(choice, in_channels=data.num_channels, slice_axis=slice_axis)
    network = _own_network(choice, data)
    sections = getattr(choice, "manifest_sections", {"pretrained_autoencoder": network.architecture.name})
    if slice_axis is not None and image_dims(network) == 2:
        network = SlicewiseAutoencoder.of(network, slice_axis)
    network.manifest_sections = sections
    return network


def is_choice_of(manifest: Manifest, choice: Any, data: TrainingData) -> bool:
    """Whether this model's autoencoder is the one that ``latent_space`` names. A name is not looked up again."""
    if choice == manifest.latent_space or choice in (LEARNED, VOXELS) or manifest.pretrained_autoencoder is None:
        return choice == manifest.latent_space
    stored = manifest.networks["autoencoder"]
    given = chosen_autoencoder(choice, data, stored.architecture.arguments.get("slice_axis"))
    return frozen_identity(given, serialized(given)[1]) == stored.identity


def _thick_axis(data: TrainingData) -> int:
    """The axis that most of the training scans are stacks along."""
    scans = zip(data.shapes.tolist(), data.spacings.tolist(), strict=True)
    return Counter(WorkingGrid(spatial_dims=2).axes(*scan)[-1] for scan in scans).most_common(1)[0][0]


def _built(architecture: Architecture) -> nn.Module:
    network = architecture.build(0)
    if serialized(network)[1] != serialized(architecture.build(1))[1]:
        raise UserError(
            f"latent_space is a new {architecture.name}, whose weights are random and would stay so. Give one that has "
            "its weights, or declare it as autoencoder_network to train it."
        )
    return network


def _own_network(choice: Any, data: TrainingData) -> Any:
    """The network as a model folder will give it back, once it is seen to keep to the protocol on these scans."""
    network = _built(Architecture.of(choice)) if isinstance(choice, partial | type) else choice
    name = type(network).__name__
    if type(network).__module__.startswith("diffusers."):
        raise UserError(f"latent_space is diffusers' {name}. Write it with save_pretrained, and give that folder.")
    if not (isinstance(network, nn.Module) and hasattr(network, "architecture")):
        raise UserError(
            f"latent_space is a {name} whose arguments are not known, so it could not be stored. Build it with "
            f"monai_gen.network({name}, ...), and then load its weights."
        )
    state = {key: value.detach().cpu().clone() for key, value in network.state_dict().items()}
    network = cast(Any, network).architecture.load(state, source="latent_space").eval()
    if (dims := image_dims(network) or data.spatial_dims) > data.spatial_dims:
        raise UserError(f"latent_space is a 3D {name}, and spatial_dims is 2. Give a 2D autoencoder, or unset one.")
    latent = [1, required(network, "latent_channels"), *[4] * dims]
    image = [1, data.num_channels, *(4 * factor for factor in ensure_tuple_rep(factor_of(network), dims))]
    codec = Codec(network)
    try:
        mean, deviation = codec.encode(torch.zeros(image))
        found: list[object] = [list(tensor.shape) for tensor in (mean, deviation, codec.decode(mean))]
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        found = [error]
    if found != [latent, latent, image]:
        raise UserError(
            f"latent_space is a {name}, which does not fit these scans. From an image of {image}, encode must give a "
            f"mean and a deviation of {latent}, and decode the image's size again. It gave: "
            f"{', '.join(map(str, found))}. Check its channels, factor and latent_channels."
        )
    return network

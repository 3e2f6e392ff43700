"""The setting ``latent_space``: whether a run learns its autoencoder, or else which one it takes as it is."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from monai.utils import ensure_tuple_rep
from torch import nn

from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError
from monai_gen.networks import Architecture, Codec
from monai_gen.networks.latent_spaces import SlicewiseAutoencoder, Voxels, image_dims
from monai_gen.networks.protocols import factor_of, required
from monai_gen.utils.files import content_checksum
from monai_gen.weights.manifest import LEARNED, VOXELS, Manifest
from monai_gen.weights.model_folder import serialized


@dataclass(frozen=True)
class FrozenAutoencoder:
    """An autoencoder that a run takes as it is, and the ``sections`` of the manifest that say where it is from."""

    network: Any
    sections: dict[str, Any]

    @classmethod
    def of(cls, choice: Any, data: TrainingData, slice_axis: int | None = None) -> "FrozenAutoencoder":
        """The one that ``latent_space`` names. A 2D one takes volumes along ``slice_axis``, or their thick axis."""
        if choice == VOXELS:
            return cls(Voxels(data.spatial_dims, data.num_channels), {})
        if isinstance(choice, str):
            raise UserError(f"latent_space is '{choice}'. Use {LEARNED} or {VOXELS}.")
        network = _own_network(choice, data)
        sections = {"pretrained_autoencoder": network.architecture.name}
        if (image_dims(network), data.spatial_dims) == (2, 3):
            network = SlicewiseAutoencoder.of(network, _thick_axis(data) if slice_axis is None else slice_axis)
        return cls(network, sections)

    @property
    def identity(self) -> str:
        """A checksum of all that decides a latent. The weights alone do not, and there may be none."""
        return content_checksum(serialized(self.network)[1], self.network.architecture.model_dump())


def is_choice_of(manifest: Manifest, choice: Any, data: TrainingData) -> bool:
    """Whether this model's autoencoder is the one that ``latent_space`` names. A name is not looked up again."""
    if choice == manifest.latent_space or choice in (LEARNED, VOXELS) or manifest.pretrained_autoencoder is None:
        return choice == manifest.latent_space
    stored = manifest.networks["autoencoder"]
    given = FrozenAutoencoder.of(choice, data, stored.architecture.arguments.get("slice_axis"))
    return given.identity == stored.identity


def _thick_axis(data: TrainingData) -> int:
    """The axis that most of the training scans are stacks along."""
    scans = zip(data.shapes.tolist(), data.spacings.tolist(), strict=True)
    return Counter(WorkingGrid(spatial_dims=2).axes(*scan)[-1] for scan in scans).most_common(1)[0][0]


def _own_network(choice: Any, data: TrainingData) -> nn.Module:
    """The network as a model folder will give it back, once it is seen to keep to the protocol on these scans."""
    network = Architecture.of(choice).build() if isinstance(choice, partial | type) else choice
    name = type(network).__name__
    if not (isinstance(network, nn.Module) and hasattr(network, "architecture")):
        raise UserError(
            f"latent_space is a {name} whose arguments are not known, so it could not be stored. Build it with "
            f"monai_gen.network({name}, ...), and then load its weights."
        )
    state = {key: value.detach().cpu().clone() for key, value in network.state_dict().items()}
    network = network.architecture.load(state, source="latent_space").eval()
    if (dims := image_dims(network) or data.spatial_dims) > data.spatial_dims:
        raise UserError(f"latent_space is a 3D {name}, and spatial_dims is 2. Give a 2D autoencoder, or unset one.")
    latent = [1, required(network, "latent_channels"), *[4] * dims]
    image = [1, data.num_channels, *(4 * factor for factor in ensure_tuple_rep(factor_of(network), dims))]
    codec = Codec(network)
    try:
        mean, deviation = codec.encode(torch.zeros(image))
        found = [list(tensor.shape) for tensor in (mean, deviation, codec.decode(mean))]
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        found = [error]
    if found != [latent, latent, image]:
        raise UserError(
            f"latent_space is a {name}, which does not fit these scans. From an image of {image}, encode must give a "
            f"mean and a deviation of {latent}, and decode the image's size again. It gave: "
            f"{', '.join(map(str, found))}. Check its channels, factor and latent_channels."
        )
    return network

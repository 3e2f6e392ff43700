"""The codec, the conditioners and the denoiser, around MONAI's networks."""

from monai_gen.networks import adaptive_unet, autoencoders, backbones, conditioners  # noqa: F401  (They register.)
from monai_gen.networks.architecture import Architecture, register_network
from monai_gen.networks.codec import Codec
from monai_gen.networks.conditioners.base import Conditioner
from monai_gen.networks.conditioners.fields import ClassConditioner, CovariateConditioner
from monai_gen.networks.conditioners.masks import LabelConditioner
from monai_gen.networks.denoiser import Denoiser
from monai_gen.networks.guidance import Guided
from monai_gen.networks.protocols import Autoencoder, Backbone

__all__ = [
    "Architecture",
    "Autoencoder",
    "Backbone",
    "ClassConditioner",
    "Codec",
    "Conditioner",
    "CovariateConditioner",
    "Denoiser",
    "Guided",
    "LabelConditioner",
    "register_network",
]

"""The codec, the conditioners and the denoiser, around MONAI's networks."""

from monai_gen.networks.architecture import Architecture, register_network
from monai_gen.networks.autoencoders import LightAutoencoder
from monai_gen.networks.codec import Codec
from monai_gen.networks.conditioned import Conditions
from monai_gen.networks.conditioners.base import Conditioner
from monai_gen.networks.conditioners.fields import (
    CovariateConditioner,
    TextConditioner,
    TextEncoder,
    conditioners_for_fields,
)
from monai_gen.networks.conditioners.masks import LabelConditioner, MaskConditioner
from monai_gen.networks.conditioners.place import PlaceConditioner, PositionConditioner, conditioners_for_stacks
from monai_gen.networks.conditioners.unet_inputs import (
    ContextConditioner,
    ModalityConditioner,
    RegionConditioner,
    SpacingConditioner,
    conditioners_for,
)
from monai_gen.networks.conditioners.volumes import CodeConditioner, ScanConditioner
from monai_gen.networks.denoiser import Denoiser
from monai_gen.networks.guidance import Guided
from monai_gen.networks.protocols import Autoencoder, Backbone
from monai_gen.networks.token_model import TokenModel
from monai_gen.networks.tuning.fast import accelerate

__all__ = [
    "Architecture",
    "Autoencoder",
    "Backbone",
    "CodeConditioner",
    "Codec",
    "Conditioner",
    "Conditions",
    "ContextConditioner",
    "CovariateConditioner",
    "Denoiser",
    "Guided",
    "LabelConditioner",
    "LightAutoencoder",
    "MaskConditioner",
    "ModalityConditioner",
    "PlaceConditioner",
    "PositionConditioner",
    "RegionConditioner",
    "ScanConditioner",
    "SpacingConditioner",
    "TextConditioner",
    "TextEncoder",
    "TokenModel",
    "accelerate",
    "conditioners_for",
    "conditioners_for_fields",
    "conditioners_for_stacks",
    "register_network",
]

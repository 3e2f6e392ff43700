"""The codec, the conditioners and the denoiser, around MONAI's networks."""

from monai_gen.networks.architecture import Architecture, register_network
from monai_gen.networks.codec import Codec
from monai_gen.networks.conditioners import (
    Conditioner,
    ContextConditioner,
    MaskConditioner,
    ModalityConditioner,
    RegionConditioner,
    SpacingConditioner,
    conditioners_for,
)
from monai_gen.networks.denoiser import Conditions, Denoiser
from monai_gen.networks.fast import accelerate

__all__ = [
    "Architecture",
    "Codec",
    "Conditioner",
    "Conditions",
    "ContextConditioner",
    "Denoiser",
    "MaskConditioner",
    "ModalityConditioner",
    "RegionConditioner",
    "SpacingConditioner",
    "accelerate",
    "conditioners_for",
    "register_network",
]

"""Conditioners: from a case to named network inputs, each with its own null value."""

from monai_gen.networks.conditioners.base import Batch, Conditioner, Inputs
from monai_gen.networks.conditioners.fields import (
    CovariateConditioner,
    TextConditioner,
    TextEncoder,
    conditioners_for_fields,
)
from monai_gen.networks.conditioners.masks import LabelConditioner, MaskConditioner
from monai_gen.networks.conditioners.place import PlaceConditioner, conditioners_for_stacks
from monai_gen.networks.conditioners.unet_inputs import (
    ContextConditioner,
    ModalityConditioner,
    RegionConditioner,
    SpacingConditioner,
    conditioners_for,
)
from monai_gen.networks.conditioners.volumes import CodeConditioner, ScanConditioner

__all__ = [
    "Batch",
    "CodeConditioner",
    "Conditioner",
    "ContextConditioner",
    "CovariateConditioner",
    "Inputs",
    "LabelConditioner",
    "MaskConditioner",
    "ModalityConditioner",
    "PlaceConditioner",
    "RegionConditioner",
    "ScanConditioner",
    "SpacingConditioner",
    "TextConditioner",
    "TextEncoder",
    "conditioners_for",
    "conditioners_for_fields",
    "conditioners_for_stacks",
]

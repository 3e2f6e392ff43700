"""Conditioners: from a case to named network inputs, each with its own null value."""

from monai_gen.networks.conditioners import fields, masks, place, unet_inputs, volumes  # noqa: F401  (They register.)

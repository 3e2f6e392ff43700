"""A trained model as a MONAI bundle, and models from Hugging Face."""

from monai_gen.sharing.bundle import package_model
from monai_gen.sharing.hub import download_model

__all__ = ["download_model", "package_model"]

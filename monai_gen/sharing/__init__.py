"""A trained model as a MONAI bundle, and models from Hugging Face."""

from monai_gen.sharing.bundle import package_model, upgrade_bundle
from monai_gen.sharing.hub import download_model
from monai_gen.sharing.inference import PackagedModel

__all__ = ["PackagedModel", "download_model", "package_model", "upgrade_bundle"]

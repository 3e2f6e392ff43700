"""A trained model as a MONAI bundle, and models from Hugging Face."""

from monai_gen.sharing.inference import PackagedModel

__all__ = ["PackagedModel"]

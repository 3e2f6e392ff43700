"""Model folders, checkpoints and MAISI's files."""

from monai_gen.weights.adapter_file import load_adapter
from monai_gen.weights.model_folder import ModelFolder
from monai_gen.weights.pretrained_vae import pretrained_autoencoder

__all__ = ["ModelFolder", "load_adapter", "pretrained_autoencoder"]

"""Model folders, checkpoints and MAISI's files."""

from monai_gen.weights.adapter_file import load_adapter
from monai_gen.weights.model_folder import ModelFolder

__all__ = ["ModelFolder", "load_adapter"]

"""Model folders, checkpoints and MAISI's files."""

from monai_gen.weights.adapter_file import load_adapter, merge_adapter
from monai_gen.weights.maisi_export import export_maisi
from monai_gen.weights.maisi_import import import_maisi
from monai_gen.weights.manifest import Manifest
from monai_gen.weights.mask_model_in_training import MaskModelInTraining
from monai_gen.weights.model_folder import ModelFolder
from monai_gen.weights.model_in_training import ModelInTraining

__all__ = [
    "Manifest",
    "MaskModelInTraining",
    "ModelFolder",
    "ModelInTraining",
    "export_maisi",
    "import_maisi",
    "load_adapter",
    "merge_adapter",
]

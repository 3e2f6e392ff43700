"""Model folders, checkpoints and MAISI's files."""

from monai_gen.weights.adapter_file import load_adapter, merge_adapter
from monai_gen.weights.maisi.exporting import export_maisi
from monai_gen.weights.maisi.importing import import_maisi
from monai_gen.weights.manifest import Manifest
from monai_gen.weights.model_folder import ModelFolder
from monai_gen.weights.run_model import RunModel

__all__ = ["Manifest", "ModelFolder", "RunModel", "export_maisi", "import_maisi", "load_adapter", "merge_adapter"]

"""Data lists, checks, caches, patches, masks and phantoms."""

from monai_gen.data.io.formats import read_image, read_label
from monai_gen.data.io.sources import read_data_list
from monai_gen.data.phantoms import write_phantoms
from monai_gen.data.training.check import check_data
from monai_gen.data.training.loaders import TrainingLoader
from monai_gen.data.training.patches import LatentPatches, ScanPatches
from monai_gen.data.volume import Volume

__all__ = [
    "LatentPatches",
    "ScanPatches",
    "TrainingLoader",
    "Volume",
    "check_data",
    "read_data_list",
    "read_image",
    "read_label",
    "write_phantoms",
]

"""Data lists, checks, caches, patches, masks and phantoms."""

from monai_gen.data.cases import Case, DataList
from monai_gen.data.io.formats import read_image, read_label, write_volume
from monai_gen.data.io.sources import read_data_list
from monai_gen.data.labels.mapping import LabelMapper, map_masks
from monai_gen.data.modality import Channel, IntensityRule
from monai_gen.data.phantoms import write_phantoms
from monai_gen.data.training.augmentation import AugmentedCopies
from monai_gen.data.training.cache import LatentCache, ScanCache
from monai_gen.data.training.check import check_data
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.hidden_regions import HiddenRegions
from monai_gen.data.training.label_data import LabelData
from monai_gen.data.training.loaders import TrainingLoader, validation_loader
from monai_gen.data.training.pairs import Degradation, DegradedScans, PairedScans
from monai_gen.data.training.patches import LatentPatches, ScanPatches
from monai_gen.data.volume import Volume
from monai_gen.data.working_grid import WorkingGrid

__all__ = [
    "AugmentedCopies",
    "Case",
    "Channel",
    "DataList",
    "Degradation",
    "DegradedScans",
    "HiddenRegions",
    "IntensityRule",
    "LabelData",
    "LabelMapper",
    "LatentCache",
    "LatentPatches",
    "PairedScans",
    "ScanCache",
    "ScanPatches",
    "TrainingData",
    "TrainingLoader",
    "Volume",
    "WorkingGrid",
    "check_data",
    "map_masks",
    "read_data_list",
    "read_image",
    "read_label",
    "validation_loader",
    "write_phantoms",
    "write_volume",
]

"""Data lists, checks, caches, patches, masks and phantoms."""

from monai_gen.data.cache import LatentCache, ScanCache
from monai_gen.data.cases import Case, DataList
from monai_gen.data.dataset import TrainingData, check_data
from monai_gen.data.formats import read_image, read_label, write_volume
from monai_gen.data.hiding import HiddenRegions
from monai_gen.data.label_data import LabelData
from monai_gen.data.label_mapping import LabelMapper, map_masks
from monai_gen.data.loaders import TrainingLoader, validation_loader
from monai_gen.data.masks import SampleRequest
from monai_gen.data.modality import IntensityRule
from monai_gen.data.pairs import Degradation, DegradedScans, PairedScans
from monai_gen.data.patches import LatentPatches, ScanPatches
from monai_gen.data.phantoms import write_phantoms
from monai_gen.data.samples import SampleFolder
from monai_gen.data.sources import read_data_list
from monai_gen.data.volume import Volume

__all__ = [
    "Case",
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
    "SampleFolder",
    "SampleRequest",
    "ScanCache",
    "ScanPatches",
    "TrainingData",
    "TrainingLoader",
    "Volume",
    "check_data",
    "map_masks",
    "read_data_list",
    "read_image",
    "read_label",
    "validation_loader",
    "write_phantoms",
    "write_volume",
]

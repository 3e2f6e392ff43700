"""Training, storing and running a segmenter."""

from monai_gen.segmentation.folder import SegmenterFolder, class_labels
from monai_gen.segmentation.labeller import LabelFolder, Labeller
from monai_gen.segmentation.mixture import MixedPatches, PairSource
from monai_gen.segmentation.patches import PairPatches
from monai_gen.segmentation.recipe import start_segmenter, strides_for, window_for
from monai_gen.segmentation.scans import ScanSegmenter, cases_to_label
from monai_gen.segmentation.segmenter import WindowedSegmenter
from monai_gen.segmentation.self_training import SelfTrainingTrainer
from monai_gen.segmentation.trainer import SegmenterEvaluator, SegmenterTrainer
from monai_gen.segmentation.warp import RandWarpd

__all__ = [
    "LabelFolder",
    "Labeller",
    "MixedPatches",
    "PairPatches",
    "PairSource",
    "RandWarpd",
    "ScanSegmenter",
    "SegmenterEvaluator",
    "SegmenterFolder",
    "SegmenterTrainer",
    "SelfTrainingTrainer",
    "WindowedSegmenter",
    "cases_to_label",
    "class_labels",
    "start_segmenter",
    "strides_for",
    "window_for",
]

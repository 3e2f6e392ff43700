"""Training and running a segmenter."""

from monai_gen.segmentation.patches import PairPatches
from monai_gen.segmentation.segmenter import WindowedSegmenter
from monai_gen.segmentation.trainer import SegmenterTrainer

__all__ = ["PairPatches", "SegmenterTrainer", "WindowedSegmenter"]

"""Training, storing and running a segmenter."""

from monai_gen.segmentation.self_training import SelfTrainingTrainer
from monai_gen.segmentation.trainer import SegmenterTrainer

__all__ = ["SegmenterTrainer", "SelfTrainingTrainer"]

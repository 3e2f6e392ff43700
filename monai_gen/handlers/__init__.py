"""Ignite handlers. Each needs only ``attach``."""

from monai_gen.handlers.best import BestWeights
from monai_gen.handlers.cadence import every_steps
from monai_gen.handlers.checkpoint import Checkpointer
from monai_gen.handlers.export import ModelExport
from monai_gen.handlers.progress import ProgressBar
from monai_gen.handlers.tensorboard import TensorBoardCurves
from monai_gen.handlers.validation import Validation

__all__ = [
    "BestWeights",
    "Checkpointer",
    "ModelExport",
    "ProgressBar",
    "TensorBoardCurves",
    "Validation",
    "every_steps",
]

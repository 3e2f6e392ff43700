"""For each model family, what its training starts from and what it leaves in the model folder."""

from monai_gen.recipes.mask_model import MaskModelInTraining
from monai_gen.recipes.model_in_training import ModelInTraining
from monai_gen.recipes.student import StudentModel

__all__ = ["MaskModelInTraining", "ModelInTraining", "StudentModel"]

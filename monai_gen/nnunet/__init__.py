"""Real cases and samples as an nnU-Net v2 data set, with folds that do not leak."""

from monai_gen.nnunet.background import BackgroundRemoval
from monai_gen.nnunet.cases import examine_real_cases, examine_samples
from monai_gen.nnunet.channels import match_channels
from monai_gen.nnunet.export import export_dataset
from monai_gen.nnunet.folder import DatasetFolder
from monai_gen.nnunet.folds import make_folds
from monai_gen.nnunet.generator import find_generator
from monai_gen.nnunet.labels import match_labels
from monai_gen.nnunet.patients import trace_patients

__all__ = [
    "BackgroundRemoval",
    "DatasetFolder",
    "examine_real_cases",
    "examine_samples",
    "export_dataset",
    "find_generator",
    "make_folds",
    "match_channels",
    "match_labels",
    "trace_patients",
]

"""The report: whether synthetic scans look real, are varied, follow their masks, are new and are useful."""

from monai_gen.evaluation.comparison import Comparison, SampleSets, Side
from monai_gen.evaluation.comparison_measures import ComparedDice, ComparedFeatures, ComparedImages, ComparedLesions
from monai_gen.evaluation.copying import Copies, CopyGuard
from monai_gen.evaluation.findings import Figure, Finding, LeftOut, Measure
from monai_gen.evaluation.real_scans import RealScans
from monai_gen.evaluation.realism import FeatureDistances, LabelIntensities, PowerSpectrum
from monai_gen.evaluation.reconstruction import ReconstructionFidelity
from monai_gen.evaluation.report import Report
from monai_gen.evaluation.segmentation import MaskAgreement, Usefulness
from monai_gen.evaluation.segmenter import Segmenter, SegmenterRecipe
from monai_gen.evaluation.study import Study
from monai_gen.evaluation.variety import Variety

__all__ = [
    "ComparedDice",
    "ComparedFeatures",
    "ComparedImages",
    "ComparedLesions",
    "Comparison",
    "Copies",
    "CopyGuard",
    "FeatureDistances",
    "Figure",
    "Finding",
    "LabelIntensities",
    "LeftOut",
    "MaskAgreement",
    "Measure",
    "PowerSpectrum",
    "RealScans",
    "ReconstructionFidelity",
    "Report",
    "SampleSets",
    "Segmenter",
    "SegmenterRecipe",
    "Side",
    "Study",
    "Usefulness",
    "Variety",
]

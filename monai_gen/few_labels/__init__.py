"""From a few labelled scans and many unlabelled ones to synthetic pairs and a segmenter."""

from monai_gen.few_labels.cases import (
    confident_cases,
    contents_of,
    hold_out_labelled,
    run_of_split,
    synthetic_pairs,
    with_guessed_labels,
)
from monai_gen.few_labels.comparison import Comparison
from monai_gen.few_labels.pairs import PairGenerator, with_deformed_masks
from monai_gen.few_labels.rounds import rival_start, run_rounds

__all__ = [
    "Comparison",
    "PairGenerator",
    "confident_cases",
    "contents_of",
    "hold_out_labelled",
    "rival_start",
    "run_of_split",
    "run_rounds",
    "synthetic_pairs",
    "with_deformed_masks",
    "with_guessed_labels",
]

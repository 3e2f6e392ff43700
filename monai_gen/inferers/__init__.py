"""Sampling, and exact streaming through an autoencoder."""

from monai_gen.inferers.mask_sampler import MaskSampler
from monai_gen.inferers.planning import plan_samples, with_varied_lesions
from monai_gen.inferers.sampler import Sampler
from monai_gen.inferers.scan_planning import ScanPlanner, scan_cases, with_fields
from monai_gen.inferers.streaming import StreamingDecoder, StreamingEncoder
from monai_gen.inferers.synthesis import Synthesizer
from monai_gen.inferers.token_sampler import TokenSampler

__all__ = [
    "MaskSampler",
    "Sampler",
    "ScanPlanner",
    "StreamingDecoder",
    "StreamingEncoder",
    "Synthesizer",
    "TokenSampler",
    "plan_samples",
    "scan_cases",
    "with_fields",
    "with_varied_lesions",
]

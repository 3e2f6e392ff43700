"""Sampling, and exact streaming through an autoencoder."""

from monai_gen.inferers.mask_sampler import MaskSampler
from monai_gen.inferers.planning import plan_samples, with_varied_lesions
from monai_gen.inferers.sampler import Sampler
from monai_gen.inferers.streaming import StreamingDecoder, StreamingEncoder
from monai_gen.inferers.synthesis import Synthesizer

__all__ = [
    "MaskSampler",
    "Sampler",
    "StreamingDecoder",
    "StreamingEncoder",
    "Synthesizer",
    "plan_samples",
    "with_varied_lesions",
]

"""Sampling, and exact streaming through an autoencoder."""

from monai_gen.inferers.mask_sampler import MaskSampler
from monai_gen.inferers.sampler import Sampler, with_reuse
from monai_gen.inferers.streaming import StreamingDecoder, StreamingEncoder
from monai_gen.inferers.token_sampler import TokenSampler
from monai_gen.moved import moved_names

__all__ = ["MaskSampler", "Sampler", "StreamingDecoder", "StreamingEncoder", "TokenSampler", "with_reuse"]
__all__ += ["ScanPlanner", "Synthesizer", "plan_samples", "scan_cases", "with_fields", "with_varied_lesions"]  # Moved.
__getattr__ = moved_names(__name__)

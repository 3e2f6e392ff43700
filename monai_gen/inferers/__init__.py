"""Sampling, and exact streaming through an autoencoder."""

from monai_gen.inferers.mask_sampler import MaskSampler
from monai_gen.inferers.sampler import Sampler
from monai_gen.inferers.streaming import StreamingDecoder, StreamingEncoder
from monai_gen.inferers.token_sampler import TokenSampler

__all__ = ["MaskSampler", "Sampler", "StreamingDecoder", "StreamingEncoder", "TokenSampler"]

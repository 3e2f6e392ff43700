"""Sampling, and exact streaming through an autoencoder."""

from monai_gen.inferers.sampler import Sampler
from monai_gen.inferers.streaming.inferers import StreamingDecoder, StreamingEncoder

__all__ = ["Sampler", "StreamingDecoder", "StreamingEncoder"]

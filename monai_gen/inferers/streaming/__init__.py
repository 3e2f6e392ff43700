"""Exact encoding and decoding of volumes of any size, in bounded memory."""

from monai_gen.inferers.streaming.budget import StreamingCost, streaming_cost
from monai_gen.inferers.streaming.inferers import StreamingDecoder, StreamingEncoder

__all__ = ["StreamingCost", "StreamingDecoder", "StreamingEncoder", "streaming_cost"]

"""Exact encoding and decoding of volumes of any size, in bounded memory."""

from monai_gen.inferers.streaming.budget import streaming_cost

__all__ = ["streaming_cost"]

"""From settings to requests, from a request to a sample, and the folder that samples go to."""

from monai_gen.generation.planning import plan_samples
from monai_gen.generation.synthesis import Synthesizer

__all__ = ["Synthesizer", "plan_samples"]

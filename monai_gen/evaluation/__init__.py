"""The report: whether synthetic scans look real, are varied, follow their masks, are new and are useful."""

from monai_gen.evaluation.findings import Finding
from monai_gen.evaluation.study import Study

__all__ = ["Finding", "Study"]

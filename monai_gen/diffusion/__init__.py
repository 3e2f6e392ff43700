"""Noise processes and solvers: tensors in, tensors out."""

from monai_gen.diffusion.process import DiscreteProcess, FlowProcess, Process, process_for
from monai_gen.diffusion.solvers import SOLVERS, solve
from monai_gen.diffusion.student import StudentProcess

__all__ = ["SOLVERS", "DiscreteProcess", "FlowProcess", "Process", "StudentProcess", "process_for", "solve"]

"""Trainers, evaluators and the other Ignite engines."""

from monai_gen.engines.autoencoder import AutoencoderTrainer
from monai_gen.engines.controlnet import ControlNetTrainer
from monai_gen.engines.diffusion import DiffusionTrainer
from monai_gen.engines.distillation import DistillationTrainer
from monai_gen.engines.evaluators import AutoencoderEvaluator, DiffusionEvaluator, SampleEvaluator
from monai_gen.engines.generation import SampleGenerator
from monai_gen.engines.maisi import MAISIControlNetTrainer
from monai_gen.engines.muon import make_optimizer
from monai_gen.engines.optimizer_step import OptimizerStep, WarmupDecay
from monai_gen.engines.student import StudentTrainer
from monai_gen.engines.tokens import TokenTrainer
from monai_gen.engines.trainer import BaseTrainer

__all__ = [
    "AutoencoderEvaluator",
    "AutoencoderTrainer",
    "BaseTrainer",
    "ControlNetTrainer",
    "DiffusionEvaluator",
    "DiffusionTrainer",
    "DistillationTrainer",
    "MAISIControlNetTrainer",
    "OptimizerStep",
    "SampleEvaluator",
    "SampleGenerator",
    "StudentTrainer",
    "TokenTrainer",
    "WarmupDecay",
    "make_optimizer",
]

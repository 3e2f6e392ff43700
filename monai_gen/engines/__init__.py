"""Trainers, evaluators and the other Ignite engines."""

from monai_gen.engines.autoencoder import AutoencoderTrainer
from monai_gen.engines.controlnet import ControlNetTrainer
from monai_gen.engines.diffusion import DiffusionTrainer
from monai_gen.engines.distillation import DistillationTrainer, LightDecoderEvaluator
from monai_gen.engines.encoding import LatentEncoder
from monai_gen.engines.evaluators import AutoencoderEvaluator, BaseEvaluator, DiffusionEvaluator, SampleEvaluator
from monai_gen.engines.generation import SampleGenerator
from monai_gen.engines.maisi import MAISIControlNetTrainer
from monai_gen.engines.muon import Muon, make_optimizer
from monai_gen.engines.optimizer_step import OptimizerStep, WarmupDecay
from monai_gen.engines.student import StudentEvaluator, StudentTrainer
from monai_gen.engines.teaching import TeacherSampler
from monai_gen.engines.tokens import LikelihoodMapper, TokenEvaluator, TokenTrainer
from monai_gen.engines.trainer import BaseTrainer

__all__ = [
    "AutoencoderEvaluator",
    "AutoencoderTrainer",
    "BaseEvaluator",
    "BaseTrainer",
    "ControlNetTrainer",
    "DiffusionEvaluator",
    "DiffusionTrainer",
    "DistillationTrainer",
    "LatentEncoder",
    "LightDecoderEvaluator",
    "LikelihoodMapper",
    "MAISIControlNetTrainer",
    "Muon",
    "OptimizerStep",
    "SampleEvaluator",
    "SampleGenerator",
    "StudentEvaluator",
    "StudentTrainer",
    "TeacherSampler",
    "TokenEvaluator",
    "TokenTrainer",
    "WarmupDecay",
    "make_optimizer",
]

"""Configs, settings and stages: what the bundles need of MONAI's runner beyond what it does itself."""

from monai_gen.moved import moved_names
from monai_gen.runner import catalog, few_labels  # noqa: F401  (They register the shipped settings.)
from monai_gen.runner.pipeline import Pipeline, check_run, run_stages
from monai_gen.runner.resolution import flat_config, resolve
from monai_gen.runner.settings import Setting, register_setting
from monai_gen.runner.stages import Stage, register_stage
from monai_gen.runner.workflow import Workflow, prepare

__all__ = [
    "Pipeline",
    "Setting",
    "Stage",
    "Workflow",
    "check_run",
    "flat_config",
    "prepare",
    "register_setting",
    "register_stage",
    "resolve",
    "run_stages",
]
__getattr__ = moved_names(__name__)

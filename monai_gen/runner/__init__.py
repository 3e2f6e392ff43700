"""Settings, recipes and stages: what the bundles need of MONAI's runner beyond what it does itself."""

import importlib
from typing import TYPE_CHECKING, Any

from monai_gen.runner import catalog, shipped_stages  # noqa: F401  (They register the shipped settings and stages.)
from monai_gen.runner.resolution import resolve
from monai_gen.runner.settings import Setting, register_setting
from monai_gen.runner.stages import Stage, register_stage

if TYPE_CHECKING:
    from monai_gen.runner.fitting import Survey, plan_recipe
    from monai_gen.runner.pipeline import Pipeline
    from monai_gen.runner.planning.plan import plan_run
    from monai_gen.runner.sizing import Hardware
    from monai_gen.runner.workflow import Workflow, build

__all__ = [
    "Hardware",
    "Pipeline",
    "Setting",
    "Stage",
    "Survey",
    "Workflow",
    "build",
    "plan_recipe",
    "plan_run",
    "register_setting",
    "register_stage",
    "resolve",
]

# These need PyTorch and MONAI, which the command line starts without.
_MODULES = {
    "Survey": "fitting",
    "plan_recipe": "fitting",
    "Hardware": "sizing",
    "Pipeline": "pipeline",
    "plan_run": "planning.plan",
    "Workflow": "workflow",
    "build": "workflow",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

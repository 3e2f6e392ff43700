"""Settings, recipes and stages: what the bundles need of MONAI's runner beyond what it does itself."""

from monai_gen.lazy import lazy_names
from monai_gen.runner import catalog, shipped_stages  # noqa: F401  (They register the shipped settings and stages.)

__getattr__ = lazy_names(
    __name__,
    fitting=["Survey", "plan_recipe"],
    pipeline=["Pipeline"],
    recipe=["Recipe"],
    **{"planning.plan": ["plan_run"]},
    resolution=["resolve"],
    settings=["Setting", "register_setting"],
    stages=["Stage", "register_stage"],
    workflow=["Workflow", "build"],
)

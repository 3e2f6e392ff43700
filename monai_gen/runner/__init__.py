"""What the bundles need of ``python -m monai.bundle run`` beyond what it does itself."""

from monai_gen.runner.config import prepare
from monai_gen.runner.stages import run_stages

__all__ = ["prepare", "run_stages"]

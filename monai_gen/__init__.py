"""MONAI-style Ignite engines and bundles for 3D medical latent diffusion."""

import importlib
import importlib.resources
import sys
from pathlib import Path
from types import ModuleType

from monai_gen.moved import MovedModules

__version__ = "0.1.0"

sys.meta_path.append(MovedModules())

_SUBPACKAGES = (
    "diffusion",
    "data",
    "losses",
    "networks",
    "weights",
    "recipes",
    "exchange",
    "inferers",
    "generation",
    "metrics",
    "engines",
    "handlers",
    "segmentation",
    "evaluation",
    "runner",
)


def bundles_dir() -> Path:
    """The folder of the shipped bundles."""
    return Path(str(importlib.resources.files(f"{__name__}.bundles")))


def __getattr__(name: str) -> ModuleType:
    # A config's single `$import monai_gen` reaches every subpackage, and the command line starts without PyTorch.
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

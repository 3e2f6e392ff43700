"""MONAI-style Ignite engines and bundles for 3D medical latent diffusion."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_gen.errors import UserError

if TYPE_CHECKING:
    from monai_gen.api import Model, Sample, SyntheticDataset, load, network, train

__all__ = ["load", "train", "network", "Model", "Sample", "SyntheticDataset", "UserError", "bundles_dir"]
__version__ = "0.3.0"

_SUBPACKAGES = (
    "data",
    "losses",
    "networks",
    "weights",
    "exchange",
    "inferers",
    "metrics",
    "generation",
    "engines",
    "handlers",
    "segmentation",
    "evaluation",
    "runner",
    "sharing",
    "api",
    "distributed",
)


def bundles_dir() -> Path:
    """The folder of the shipped bundles.

    Example::

        config = bundles_dir() / "latent_diffusion/configs/pipeline.yaml"
    """
    package = Path(__file__).parent
    # A wheel has them inside the package, and a checkout beside it.
    return package / "bundles" if (package / "bundles").is_dir() else package.parent / "bundles"


def __getattr__(name: str) -> Any:
    # A config's single `$import monai_gen` reaches every subpackage, and the command line starts without PyTorch.
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

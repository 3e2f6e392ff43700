"""What the readers of all formats share."""

import importlib
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.errors import UserError
from monai_gen.utils.limits import MAX_AXIS_SIZE

MAX_VOXELS = 2048**3
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])

_READ_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zlib.error)


@dataclass(frozen=True)
class Stored:
    """A file's voxels as (X, Y, Z, ...), with their affine to RAS millimetres.

    Attributes:
        scaling: the slope and intercept that were applied to stored integers.
        channels_are: what to tell a user who did not expect several channels.
    """

    array: np.ndarray
    affine: np.ndarray
    scaling: tuple[float, float] | None = None
    channels_are: str = "channels"


def formats_extra(module: str, subject: Path | str) -> Any:
    """Import a library of the ``formats`` extra, which ``subject`` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{subject} needs the 'formats' extra ({error}): pip install 'monai_gen[formats]'") from error


@contextmanager
def damage_named(path: Path, *more: type[Exception]) -> Iterator[None]:
    """Turn what a library raises on a bad file into a ``UserError``."""
    errors: tuple[type[Exception], ...] = (*_READ_ERRORS, *more)
    try:
        yield
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"{path} may not be read ({error}). Change its permissions.") from error
    except errors as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path} is truncated, damaged or not a volume ({cause}). Export it again.") from error


def check_shape(path: Path, shape: Sequence[int]) -> None:
    """Called with a header's (X, Y, Z, ...), before any memory is taken."""
    shape = tuple(int(size) for size in shape)
    if sum(size > 1 for size in shape[:3]) < 2 or min(shape) < 1:
        raise UserError(f"{path} has shape {shape}, which is neither a 3D volume nor a slice.")
    if max(shape) > MAX_AXIS_SIZE or math.prod(shape) > MAX_VOXELS:
        raise UserError(
            f"{path} declares shape {shape}. The limits are {MAX_AXIS_SIZE} voxels an axis and 2048^3 in all. "
            "Crop it, or repair its header."
        )


def grid_affine(steps: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """From one row for each of two or three axes, in a space of two or more dimensions. A slice is 1 mm thick."""
    affine = np.diag([0.0, 0, 0, 1])
    affine[: min(steps.shape[1], 3), : len(steps)] = steps.T[:3]
    affine[: min(len(origin), 3), 3] = origin[:3]
    if len(steps) == 2:
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    return affine

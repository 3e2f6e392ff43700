"""PyTorch files, read without running any code in them."""

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from monai_gen.errors import UserError, brief


def load_torch_file(path: Path, *, allowed: Sequence[Any] = ()) -> Any:
    """Tensors and plain values on the CPU. ``allowed`` lists the only other classes that the file may build."""
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    with torch.serialization.safe_globals(list(allowed)):
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path):
                needed = torch.serialization.get_unsafe_globals_in_checkpoint(path)
                raise UserError(
                    f"{path} is refused: loading it would run code ({brief(needed) or 'unlisted'}). "
                    "If you trust it, save its tensors alone to a new file."
                ) from error
            raise UserError(f"{path} is damaged or is not a PyTorch file ({type(error).__name__}).") from error

"""Stored files are data: they are checked as they are read, and no code in them is run."""

import codecs
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from monai_gen.errors import UserError, brief


def parse_document(text: str | bytes, source: Path) -> Any:
    """JSON. Unlike Python's own parser, this one refuses deep nesting before it exhausts the stack."""
    try:
        return from_json(text)
    except ValueError as error:
        raise UserError(f"{source} cannot be read as JSON: it is damaged or nested too deeply ({error}).") from error


def read_document(path: Path) -> Any:
    try:
        return parse_document(path.read_bytes().removeprefix(codecs.BOM_UTF8), path)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from error


def validated(kind: Any, content: Any, *, source: Path) -> Any:
    """``content`` as the type ``kind``, or an error that names ``source`` and each faulty field."""
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
        raise UserError("\n  - ".join([f"{source} is not valid:", *faults[:12]])) from None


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

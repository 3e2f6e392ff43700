"""A network as a folder of ``.npy`` files, which ``manifest.json`` describes."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import nn

from monai_gen.errors import UserError
from monai_gen.exchange.tensors import NamedArray, named_arrays
from monai_gen.networks.architecture import Architecture, load_exactly
from monai_gen.utils.files import atomic_folder, check_format_version, file_checksum, path_inside, write_json
from monai_gen.weights.safe_load import read_document, validated

ARRAYS_FORMAT_VERSION = 1


class _Array(BaseModel):
    file: str
    shape: list[int]
    sha256: str


class _Tensor(_Array):
    axes: tuple[str, ...]
    scale: _Array | None = None


class _Contents(BaseModel):
    architecture: Architecture | None = None
    tensors: dict[str, _Tensor]


def save_arrays(network: nn.Module, folder: Path | str, *, int8: bool = False) -> None:
    """Write a network as a folder of ``.npy`` files, whole or not at all.

    Args:
        network: any module of convolutions, linear layers, embeddings and norms.
        folder: a new or empty folder.
        int8: store kernels and weight matrices in 8 bits. The loaded network still computes in floats.

    Example::

        save_arrays(ModelFolder.open("output").network("unet"), "unet_arrays")
    """
    with atomic_folder(Path(folder)) as partial:

        def store(name: str, values: np.ndarray) -> dict[str, Any]:
            # Writing to a file itself, NumPy would not say that the disk is full.
            np.save(content := io.BytesIO(), values)
            (path := path_inside(partial, f"{name}.npy")).write_bytes(content.getvalue())
            return {"file": path.name, "shape": values.shape, "dtype": str(values.dtype), "sha256": file_checksum(path)}

        tensors = {
            name: {
                **store(name, array.values),
                "axes": array.axes,
                **({} if array.scale is None else {"scale": store(f"{name}.scale", array.scale)}),
            }
            for name, array in named_arrays(network, int8=int8).items()
        }
        architecture = getattr(network, "architecture", None)
        write_json(
            partial / "manifest.json",
            {
                "format_version": ARRAYS_FORMAT_VERSION,
                "architecture": architecture and architecture.model_dump(),
                "tensors": tensors,
            },
        )


def _read(folder: Path, name: str, entry: _Array) -> np.ndarray:
    path = path_inside(folder, entry.file)
    try:
        values = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path}, for '{name}', cannot be read ({error}). Copy the folder again.") from error
    if list(values.shape) != entry.shape:
        raise UserError(f"'{name}' has the shape {list(values.shape)} in {path}, and {entry.shape} in the manifest.")
    if file_checksum(path) != entry.sha256:
        raise UserError(f"{path}, for '{name}', does not match its checksum. Copy the folder again.")
    return values


def load_arrays(folder: Path | str, network: nn.Module | None = None) -> Any:
    """A network with exactly the tensors that ``save_arrays`` wrote.

    Args:
        folder: the folder that it wrote.
        network: the module to load into. By default, one is built from the folder's own description.

    Example::

        unet = load_arrays("unet_arrays")
    """
    path = Path(folder) / "manifest.json"
    content = read_document(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    check_format_version(path, version, ARRAYS_FORMAT_VERSION)
    contents: _Contents = validated(_Contents, content, source=path)
    state = {}
    for name, entry in contents.tensors.items():
        scale = _read(path.parent, name, entry.scale) if entry.scale else None
        state[name] = torch.from_numpy(NamedArray(_read(path.parent, name, entry), entry.axes, scale).restored())
    if network is not None:
        return load_exactly(network, state, source=path.parent)
    if contents.architecture is None:
        raise UserError(f"{path} does not name its network's class. Pass the network to load into.")
    return contents.architecture.load(state, source=path.parent)

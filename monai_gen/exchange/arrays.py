"""A network as a folder of ``.npy`` files, which ``manifest.json`` describes."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from monai_gen.errors import UserError
from monai_gen.exchange.tensors import NamedArray, named_arrays
from monai_gen.files import check_format_version, file_checksum, path_inside, read_json, write_json
from monai_gen.leftovers import atomic_folder
from monai_gen.networks.architecture import Architecture, load_exactly

ARRAYS_FORMAT_VERSION = 1


def save_arrays(network: nn.Module, folder: Path | str, *, int8: bool = False) -> None:
    """Write a new folder, whole or not at all. ``int8`` makes it smaller; the network still computes in floats."""
    if (folder := Path(folder)).exists():
        raise UserError(f"{folder} already exists. Choose a new folder.")
    with atomic_folder(folder) as partial:

        def store(name: str, values: np.ndarray) -> dict[str, Any]:
            np.save(path := partial / f"{name}.npy", values)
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


def _read(folder: Path, name: str, entry: dict[str, Any]) -> np.ndarray:
    path = path_inside(folder, entry["file"])
    try:
        values = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path}, for '{name}', cannot be read ({error}). Copy the folder again.") from error
    if list(values.shape) != entry["shape"]:
        raise UserError(f"'{name}' has the shape {list(values.shape)} in {path}, and {entry['shape']} in the manifest.")
    if file_checksum(path) != entry["sha256"]:
        raise UserError(f"{path}, for '{name}', does not match its checksum. Copy the folder again.")
    return values


def load_arrays(folder: Path | str, network: nn.Module | None = None) -> Any:
    """``network`` with exactly the folder's tensors. By default, it is built from the folder's own description."""
    path = Path(folder) / "manifest.json"
    manifest = read_json(path)
    check_format_version(
        path, manifest.get("format_version") if isinstance(manifest, dict) else None, ARRAYS_FORMAT_VERSION
    )
    state = {}
    try:
        for name, entry in manifest["tensors"].items():
            scale = _read(path.parent, name, entry["scale"]) if "scale" in entry else None
            state[name] = torch.from_numpy(NamedArray(_read(path.parent, name, entry), entry["axes"], scale).restored())
    except KeyError as error:
        raise UserError(f"{path} is not a manifest of arrays: it lacks {error}.") from error
    if network is not None:
        return load_exactly(network, state, source=path.parent)
    if not manifest.get("architecture"):
        raise UserError(f"{path} does not name its network's class. Pass the network to load into.")
    return Architecture.model_validate(manifest["architecture"]).load(state, source=path.parent)

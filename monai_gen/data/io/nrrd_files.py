"""NRRD files, read by pynrrd, and the layers of Slicer's segmentations."""

import io
import itertools
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from monai_gen.data.io.itk_files import read_with_itk
from monai_gen.data.io.stored import Stored, check_shape, damage_named, formats_extra, grid_affine
from monai_gen.errors import UserError

logger = logging.getLogger(__name__)

NRRD_SUFFIXES = (".nrrd", ".nhdr")
_MILLIMETRES = {"": 1, "mm": 1, "cm": 10, "m": 1e3, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "micron": 1e-3, "nm": 1e-6}
_MILLIMETRES |= {"millimeter": 1, "millimetre": 1, "centimeter": 10, "meter": 1e3, "micrometer": 1e-3}
_SPATIAL_KINDS = ("domain", "space", "???", "none")


def read_nrrd_header(path: Path) -> dict[str, Any]:
    with damage_named(path), path.open("rb") as stream:
        return _header(path, stream)


def _header(path: Path, stream: IO[bytes]) -> dict[str, Any]:
    """Leaves ``stream`` at the voxels. Given bytes, pynrrd would drop every letter outside ASCII from the names."""
    nrrd = formats_extra("nrrd", path)
    lines = []
    for line in itertools.takewhile(bytes.strip, stream):
        if line.startswith((b"space directions:", b"space origin:", b"measurement frame:")):
            line = re.sub(rb"(?<=[(,]) +| +(?=[,)])", b"", line)  # The format allows blanks here, and pynrrd does not.
        lines.append(line.decode(errors="replace"))
        if re.match(rb"data ?file: *LIST", line):
            break
    with damage_named(path, nrrd.NRRDError, StopIteration):
        return nrrd.read_header(lines)


def read_nrrd(path: Path) -> Stored:
    """Axes that are not in space, wherever they stand, become channels."""
    nrrd = formats_extra("nrrd", path)
    with damage_named(path, nrrd.NRRDError, KeyError), path.open("rb") as stream:
        header = _header(path, stream)
        files = header.get("data file", header.get("datafile", ""))
        if header["encoding"] == "hex" or re.match(r"LIST|\S*%\d*d\S* ", files):
            return read_with_itk(path)  # pynrrd reads neither these nor a file for each slice.
        axes, affine = _grid(path, header)
        sizes = header["sizes"]
        shape = [*sizes[axes], *[1] * (3 - len(axes)), *np.delete(sizes, axes)]
        check_shape(path, shape)
        # Only from memory does pynrrd allow the bytes that some writers leave after the voxels.
        array = nrrd.read_data(header, io.BytesIO(stream.read()), str(path))
    return Stored(np.moveaxis(array, axes, range(len(axes))).reshape(shape), affine)


def _grid(path: Path, header: Mapping[str, Any]) -> tuple[list[int], np.ndarray]:
    """The spatial axes and their affine. As in ITK, a space without anatomical names is LPS."""
    rank = header["dimension"]
    if "space directions" in header:
        directions = np.asarray(header["space directions"], float)
        axes = [axis for axis in range(rank) if np.isfinite(directions[axis]).all() and directions[axis, :3].any()][:3]
        steps, units = directions[axes], header.get("space units", [])[:3]
        origin = np.nan_to_num(header.get("space origin", np.zeros(3)))
    else:
        kinds = header.get("kinds", ["domain"] * rank)
        axes = [axis for axis in range(rank) if kinds[axis] in _SPATIAL_KINDS][:3]
        spacings = np.nan_to_num(header.get("spacings", np.ones(rank)), nan=1)[axes]
        steps, units = np.diag(spacings), [header.get("units", [""] * rank)[axis] for axis in axes]
        cells = np.not_equal(header.get("centerings", header.get("centers", [""] * rank)), "node")[axes]
        origin = np.nan_to_num(header.get("axis mins", np.full(rank, np.nan))[axes] + cells * spacings / 2)
    if len(axes) < 2:
        raise UserError(f"{path} has {len(axes)} axes in space, so it is neither a 3D volume nor a slice.")
    space = header.get("space", "").lower()
    letters = "".join(word[0] for word in space.split("-")) if "-" in space else space
    signs = {"ras": [1, 1, 1], "las": [-1, 1, 1]}.get(letters[:3], [-1, -1, 1])
    scales = [_millimetres(path, unit) for unit in units] + [1] * (3 - len(units))
    return axes, np.diag([*np.multiply(signs, scales), 1.0]) @ grid_affine(steps, origin)


def _millimetres(path: Path, unit: str) -> float:
    name = unit.strip().lower().removesuffix("s")
    if name not in _MILLIMETRES:
        logger.warning("%s has the unit '%s', which is not known and is taken to be mm.", path, unit)
    return _MILLIMETRES.get(name, 1)


def slicer_segments(header: Mapping[str, Any]) -> list[tuple[str, int, int]]:
    """The name, value and layer of each segment. An NRRD that is no Slicer segmentation has none."""
    segments = []
    for index in sorted({int(match[1]) for key in header if (match := re.match(r"Segment(\d+)_", key))}):
        name, uid, value, layer = (header.get(f"Segment{index}_{key}") for key in ("Name", "ID", "LabelValue", "Layer"))
        # Before Slicer 4.11, each segment had a layer of its own, with the value 1.
        layer = layer or (index if header["dimension"] > 3 else 0)
        segments.append(((name or uid or f"Segment {index}").strip(), int(value or 1), int(layer)))
    return segments


def merged_layers(path: Path, layers: np.ndarray) -> np.ndarray | None:
    """One label map from a Slicer segmentation's (layers, X, Y, Z); later segments win. None for any other NRRD."""
    merged, taken = np.zeros((1, *layers.shape[1:]), np.int32), set[int]()
    with damage_named(path, IndexError):
        segments = slicer_segments(read_nrrd_header(path))
        for name, value, layer in segments:
            label = value
            if value in taken:
                label = max(*(own for _, own, _ in segments), *taken) + 1
                message = "%s uses the value %d in several layers, so its segment '%s' becomes label %d."
                logger.warning(message, path, value, name, label)
            taken.add(label)
            merged[0, layers[layer] == value] = label
    return merged if segments else None

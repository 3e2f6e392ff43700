"""Augmented copies of training scans, each with a code that tells the networks what was done to it.

A sample gets the code of an untouched scan, so the augmentation does not leak into it (Karras et al., 2022).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_gen.data.cases import Case
from monai_gen.data.labels.sides import mirror_pairs
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError
from monai_gen.utils.modalities import is_ct
from monai_gen.utils.seeding import numpy_generator

# The parts of a code. The first two are 0 or 1, and the others run from -1 to 1.
_MIRRORED, _WARPED, _GAMMA, _TURN, _ZOOM, _SHIFT = 0, 1, 2, slice(3, 6), slice(6, 9), slice(9, 12)
CODE_LENGTH = 12


@dataclass(frozen=True, kw_only=True)
class AugmentedCopies:
    """Copy 0 of a scan is its exact mirror image. The others are warped, and every second one is mirrored too.

    Args:
        count: of copies for each training scan.
        max_degrees, max_zoom, max_shift: about, along and along each axis. The shift is in voxels.
        max_gamma: the logarithm of the largest power that intensities are raised to. CT keeps its HU.
        pairs: the labels that swap in a mirror; by default, those whose names differ only in left and right.
    """

    count: int
    mirror: bool = True
    max_degrees: float = 8.0
    max_zoom: float = 0.1
    max_shift: float = 2.0
    max_gamma: float = 0.2
    pairs: Sequence[Sequence[int]] | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        labels = [label for pair in self.pairs or () for label in pair]
        if any(len(pair) != 2 for pair in self.pairs or ()) or len(set(labels)) < len(labels):
            raise UserError(f"The augmentation's pairs are {self.pairs}. Give two ids each, and each id once.")

    def swapped(self, data: TrainingData) -> list[tuple[int, ...]]:
        return [tuple(pair) for pair in (mirror_pairs(data.label_names) if self.pairs is None else self.pairs)]

    def identities(self, data: TrainingData) -> list[tuple[Any, ...]]:
        """For each number, all that decides that copy of a scan. A larger ``count`` keeps the earlier ones."""
        limits = [float(limit) for limit in (self.max_degrees, self.max_zoom, self.max_shift, self.max_gamma)]
        return [(number, self.mirror, limits, self.swapped(data), self.seed) for number in range(self.count)]

    def code(self, data: TrainingData, case: Case, number: int) -> np.ndarray:
        """What is done to this copy of the case."""
        code = numpy_generator(self.seed, "augmentation", case.name, number).uniform(-1, 1, CODE_LENGTH)
        facts = data.facts[case.name]
        # A sagittal slice has no left and right.
        affine = data.grid.of(facts.own_shape or facts.shape, np.array(facts.affine))[1]
        mirrored = self.mirror and number % 2 == 0 and nib.aff2axcodes(affine)[0] == "R"
        code[_MIRRORED], code[_WARPED] = mirrored, True
        code[_GAMMA] *= bool(self.max_gamma) and not all(_keeps_units(data, case))
        for part, limit in ((_TURN, self.max_degrees), (_ZOOM, self.max_zoom), (_SHIFT, self.max_shift)):
            used = [True] * 3 if data.spatial_dims == 3 else [part != _TURN, part != _TURN, part == _TURN]
            code[part] *= np.multiply(used, bool(limit))
        if mirrored and not number:
            code[_WARPED:] = 0
        return code.astype(np.float32)

    def apply(
        self, data: TrainingData, case: Case, number: int, scan: Volume, label: Volume | None
    ) -> tuple[Volume, Volume | None]:
        """This copy of a normalised scan and of its label map, which are on the working grid and stay on it."""
        code, image, labels = self.code(data, case, number), scan.array, None if label is None else label.array
        if code[_MIRRORED]:
            image, labels = image[:, ::-1], None if labels is None else _swap(labels[:, ::-1], self.swapped(data))
        if code[_WARPED]:
            matrix, dims = self._matrix(code, scan), data.spatial_dims
            image = np.stack([_warped(x, matrix, dims, order=3).clip(x.min(), x.max()) for x in image])
            labels = None if labels is None else _warped(labels[0], matrix, dims, order=0)[None]
            for channel in np.flatnonzero(np.logical_not(_keeps_units(data, case))):
                values = image[channel]
                np.power(values, np.exp(self.max_gamma * code[_GAMMA]), out=values, where=values > 0)
        copy = Volume(np.ascontiguousarray(image), scan.affine)
        return copy, None if labels is None else Volume(np.ascontiguousarray(labels), scan.affine)

    def _matrix(self, code: np.ndarray, scan: Volume) -> np.ndarray:
        """From the copy's voxels to the scan's: a turn in millimetres and a zoom about the middle, and a shift."""
        spacing, middle = np.array(scan.spacing), (np.array(scan.shape) - 1) / 2
        turn = Rotation.from_rotvec(self.max_degrees * code[_TURN], degrees=True).as_matrix()
        linear = turn * spacing / spacing[:, None] * (1 + self.max_zoom) ** -code[_ZOOM]
        return nib.affines.from_matvec(linear, middle - linear @ middle + self.max_shift * code[_SHIFT])


def _keeps_units(data: TrainingData, case: Case) -> list[bool]:
    channels = data.intensity.channels_of(case.modality or "unknown", data.facts[case.name].num_channels)
    return [is_ct(channel.modality) or channel.window is not None for channel in channels]


def _swap(labels: np.ndarray, pairs: Sequence[Sequence[int]]) -> np.ndarray:
    table = np.arange(max([int(labels.max()), *(max(pair) for pair in pairs)]) + 1)
    for first, second in pairs:
        table[[first, second]] = second, first
    return table.astype(labels.dtype if len(table) <= 256 else np.int16)[labels]


def _warped(array: np.ndarray, matrix: np.ndarray, spatial_dims: int, *, order: int) -> np.ndarray:
    """Beyond its edge the volume is reflected, which looks more like anatomy than streaks do."""
    if spatial_dims == 3:
        return ndimage.affine_transform(array, matrix, order=order, mode="mirror")
    flat = matrix[np.ix_([0, 1, 3], [0, 1, 3])]
    slices = (ndimage.affine_transform(own, flat, order=order, mode="mirror") for own in np.moveaxis(array, 2, 0))
    return np.stack(list(slices), axis=2)

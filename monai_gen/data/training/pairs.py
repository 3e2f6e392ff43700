"""What a translation model is given: a paired scan, or a degraded copy of the target."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from monai_gen.data.cases import Case
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.training.cache import ScanCache
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.patch_drawing import Item
from monai_gen.data.training.patches import Patch
from monai_gen.data.volume import Volume, pad_to, round_up
from monai_gen.errors import UserError, brief


def aligned(source: Volume, shape: Sequence[int], affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A scan interpolated onto another grid by their affines, and the (1, X, Y, Z) region that it does not cover."""
    if source.has_grid(shape, affine):
        return source.array, np.zeros((1, *shape), bool)
    covered = Volume(np.ones((1, *source.shape), np.uint8), source.affine).resampled(shape, affine)
    return source.resampled(shape, affine, linear=True).array, covered.array == 0


def read_source(path: Path, rule: IntensityRule, modality: str) -> Volume:
    """A paired scan in RAS, scaled by the rule of its own modality."""
    case = Case("source", (path,), modality=modality)
    return case.normalize(case.read_image(), rule)


class PairedScans(ScanCache):
    """Adds the case's ``source_image`` on the patch's grid as ``source``, and what it does not cover as ``region``."""

    def __init__(self, folder: Path, data: TrainingData, *, modality: str) -> None:
        super().__init__(folder, data, modality)
        self.modality = modality
        if unpaired := [case.name for case in data.cases if case.source is None or not case.images]:
            raise UserError(
                f"The cases {brief(unpaired, 5)} have no source_image. Add that column to the data list, or train on "
                "degraded copies with overlays/thick_slices.yaml."
            )
        if data.num_channels > 1:
            raise UserError("A paired scan has one channel, and so must its target. Choose one with --channels.")

    def prepare(self, case: Case) -> None:
        if not self.has(case) and case.source is not None:
            target = case.read_image()
            source, region = aligned(
                read_source(case.source, self.data.intensity, self.modality), target.shape, target.affine
            )
            source = self.data.grid.working(Volume(source, target.affine)).array
            region = self.data.grid.working_label(Volume(region.astype(np.uint8), target.affine)).array > 0
            self._write(case, {"source": torch.from_numpy(source), "region": torch.from_numpy(region)})

    def __call__(self, patch: Patch, item: Item) -> Item:
        return {key: patch.of(self, key) for key in ("source", "region")}


@dataclass(frozen=True)
class Degradation:
    """Averages ``thickness`` slices into one along a RAS ``axis``, and adds ``noise`` on the 0-1 scale."""

    thickness: int = 4
    axis: int = 2
    noise: float = 0.0

    def __call__(self, scan: Volume, rng: np.random.Generator) -> Volume:
        shape = list(scan.shape)
        shape[self.axis] = round_up(shape, self.thickness)[self.axis]
        slices = pad_to(torch.from_numpy(scan.array), shape).unflatten(self.axis + 1, (-1, self.thickness))
        array = slices.mean(self.axis + 2).numpy()
        step = np.eye(4)
        step[self.axis, self.axis], step[self.axis, 3] = self.thickness, (self.thickness - 1) / 2
        return Volume(array + self.noise * rng.standard_normal(array.shape, np.float32), scan.affine @ step)


@dataclass(frozen=True)
class DegradedScans:
    """Adds the patch's own scan, degraded anew and interpolated back, as ``source``."""

    cache: ScanCache
    degradation: Degradation

    def __call__(self, patch: Patch, item: Item) -> Item:
        scan = Volume(patch.of(self.cache, "image").numpy(), np.eye(4))
        source, region = aligned(self.degradation(scan, patch.rng), scan.shape, scan.affine)
        return {"source": torch.from_numpy(source), "region": torch.from_numpy(region)}

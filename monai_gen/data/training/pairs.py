"""What a translation model is given: paired scans, or a degraded copy of the target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from monai_gen.data.cases import Case
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io.contrast_sets import read_contrasts
from monai_gen.data.io.contrasts import Contrast
from monai_gen.data.training.cache import ScanCache
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.patch_drawing import Item
from monai_gen.data.training.patches import Patch
from monai_gen.data.volume import Volume, pad_to, round_up
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError, brief


def aligned(source: Volume, shape: Sequence[int], affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A scan interpolated onto another grid by their affines, and the (1, X, Y, Z) region that it does not cover."""
    if source.has_grid(shape, affine):
        return source.array, np.zeros((1, *shape), bool)
    covered = Volume(np.ones((1, *source.shape), np.uint8), source.affine).resampled(shape, affine)
    return source.resampled(shape, affine, linear=True).array, covered.array == 0


def stacked_sources(
    names: Sequence[str], sources: Sequence[Contrast], scans: Sequence[Volume], rule: IntensityRule, grid: Volume
) -> tuple[np.ndarray, np.ndarray]:
    """A channel on the RAS ``grid`` for each of ``names``, and where each is unknown: everywhere, if it is missing.

    Each source is scaled by itself, so no other contrast has any part in its values.
    """
    values, unknown = np.zeros((len(names), *grid.shape), np.float32), np.ones((len(names), *grid.shape), bool)
    for own, scan in zip(sources, scans, strict=True):
        scaled = Case(own.name, (own.file,), modality=own.modality, target=own).normalize(scan.to_ras(), rule)
        place = names.index(own.name)
        values[place : place + 1], unknown[place : place + 1] = aligned(scaled, grid.shape, grid.affine)
    return values, unknown


def working_regions(grid: WorkingGrid, regions: Volume) -> np.ndarray:
    """Each channel of a boolean volume on the working grid."""
    channels = (Volume(region[None].astype(np.uint8), regions.affine) for region in regions.array)
    return np.concatenate([grid.working_label(channel).array > 0 for channel in channels])


class PairedScans(ScanCache):
    """Adds the case's sources on the patch's grid as ``source``, and what each does not cover as ``region``.

    With named contrasts, the item's ``contrast`` says which is the target.

    Args:
        modality: of a ``source_image`` that has no name.
        all_sources: the share of the items that show every source that their case has. The others show a random
            few, so that the model learns to do without any one.
    """

    def __init__(
        self,
        folder: Path,
        data: TrainingData,
        *,
        modality: str,
        all_sources: float = 0.5,
    ) -> None:
        roles = data.contrast_roles
        super().__init__(folder, data, roles.model_dump() if roles else modality)
        self.modality, self.roles, self.all_sources = modality, roles, all_sources
        self.names = roles.sources if roles else ("source",)
        if unpaired := [case.name for case in data.cases if not (case.sources and case.images)]:
            raise UserError(f"The cases {brief(unpaired, 5)} have no source_image. Add that column to the data list.")

    def prepare(self, case: Case) -> None:
        if not self.has(case):
            target, grid = case.read_image(), self.data.grid
            sources = [replace(own, modality=own.modality or self.modality) for own in case.sources]
            source, region = stacked_sources(self.names, sources, read_contrasts(sources), self.data.intensity, target)
            source = grid.working(Volume(source, target.affine)).array
            region = working_regions(grid, Volume(region, target.affine))
            self._write(case, {"source": torch.from_numpy(source), "region": torch.from_numpy(region)})

    def __call__(self, patch: Patch, item: Item) -> Item:
        source, region = patch.of(self, "source"), patch.of(self, "region")
        places = [self.names.index(own.name) for own in patch.case.sources]
        if len(places) > 1 and patch.rng.random() >= self.all_sources:
            hidden = patch.rng.permutation(places)[: patch.rng.integers(len(places))].tolist()
            source[hidden], region[hidden] = 0, True
        target = patch.case.target
        named = {"contrast": torch.tensor(self.roles.one_hot(target.name))} if self.roles and target else {}
        return {"source": source, "region": region} | named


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

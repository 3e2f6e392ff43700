"""Sampling on a model's working grid for a mask or scan that has another."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.data.io.bitmaps import is_bitmap
from monai_gen.data.training.pairs import working_regions
from monai_gen.data.volume import Volume
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.generation.starting_scan import GivenScan
from monai_gen.weights.manifest import Scans


def placed_as_in_training(volume: Volume, file: Path | None, scans: Scans | None) -> Volume:
    """The volume of this file. If training had a user's loader, a picture is placed as by MONAI's ``LoadImage``."""
    if file is None or scans is None or scans.unplaced_spacing is None or not is_bitmap(file):
        return volume
    return Volume(volume.array, np.diag([*scans.unplaced_spacing, 1.0]))


def sampled_on(
    grid: WorkingGrid, synthesize: Callable[..., Volume], mask: Volume, *, given: GivenScan | None, **options: Any
) -> Volume:
    """``synthesize`` on the working grid, and its image on the grid of ``mask``."""
    ras = mask.to_ras()
    if not grid.changes(ras):
        return synthesize(mask, given=given, **options)
    working = grid.working_label(ras)
    # A stack may have been turned, which a synthesizer would undo.
    working = Volume(working.array, np.diag([*working.spacing, 1]))
    if given is None:
        return grid.restored(synthesize(working, given=None, **options).array, mask)
    source = grid.working(Volume(given.source, ras.affine)).array
    seen = replace(
        given,
        mask=working,
        source=source,
        region=_hidden(grid, Volume(given.region, ras.affine), everything=given.original is not None),
        bounds=given.bounds and (0.0, 1.0),
        original=None if given.original is None else source,
        stack_axis=None if given.stack_axis is None else 2,
    )
    image = synthesize(working, given=seen, **options).array
    if given.bounds is None:
        return grid.restored(image, mask)
    # Put together on the scan's own grid, so that no voxel outside the region is interpolated.
    return mask.from_ras(given.composed(grid.restored(image, ras).array[:, *given.box]))


def _hidden(grid: WorkingGrid, region: Volume, *, everything: bool) -> np.ndarray:
    """With ``everything``, also each voxel into which the region's content was blurred."""
    nearest = working_regions(grid, region)
    if not everything:
        return nearest
    return nearest | (grid.working(Volume(region.array.astype(np.float32), region.affine)).array > 0.05)

"""Edits of a real scan: where to draw anew, and the label map that results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage

from monai_gen.data.cases import Case
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io.alignment import align_label
from monai_gen.data.io.formats import read_image, read_label
from monai_gen.data.labels.body import BODY_HU, body_mask
from monai_gen.data.labels.lesions import remove_lesions
from monai_gen.data.tissue import bright_tissue, filled
from monai_gen.data.training.hidden_regions import ellipsoid, grown
from monai_gen.data.volume import Volume
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError
from monai_gen.generation.starting_scan import GivenScan, within_slices
from monai_gen.utils.modalities import is_ct

# A lesion's blurred rim lies outside its label, and would give a removed one away.
_RIM_VOXELS = 2
_SIGNAL_LEVEL = 0.1


@dataclass(frozen=True)
class Edit:
    """Inserts a lesion, removes lesions, or extends the field of view.

    Args:
        lesions: the labels to remove. The first is the one to insert.
        hosts: the labels in which a random lesion may lie; by default, any tissue. A case's ``lesion_mask`` gives the
            lesion itself.
        radius_mm: the range of a random lesion's radii; by default, 3 to 5 of the smallest voxel side.
        extension: voxels to add at the left, right, posterior, anterior, inferior and superior ends.
        blend, context: see ``GivenScan``.
        grid: the model's. A 2D one changes only the slices that the lesion is in.
    """

    kind: Literal["insert", "remove", "extend"] = "insert"
    lesions: Sequence[int] = ()
    hosts: Sequence[int] = ()
    radius_mm: Sequence[float] | None = None
    extension: Sequence[int] = (0, 0, 0, 0, 0, 8)
    blend: int = 2
    context: int = 32
    grid: WorkingGrid = WorkingGrid()

    def __post_init__(self) -> None:
        if self.kind != "extend" and not self.lesions:
            raise UserError(f"edit is '{self.kind}', but the model was trained without labels. Use --edit extend.")
        if self.kind == "extend" and not any(self.extension):
            raise UserError("extend_voxels adds nothing. Give voxels for the left, right, back, front, bottom and top.")

    def __call__(self, case: Case, rule: IntensityRule, rng: np.random.Generator) -> GivenScan:
        native, scan = read_image(case.images[0], case.channels), case.read_image()
        source, bounds = case.normalize(scan, rule).array, rule.bounds(scan.array, case.modality or "unknown")
        own = case.read_label(scan.shape, scan.affine)
        label, original = np.zeros(scan.shape, np.uint8) if own is None else own.array[0], scan.array
        stack_axis = self._stack_axis(scan)
        if self.kind == "extend":
            sides = np.reshape(self.extension, (3, 2))
            if stack_axis is not None and sides[stack_axis].any():
                raise UserError(
                    f"extend_voxels adds slices to {case.images[0]}, and a 2D model cannot continue a stack. Set its "
                    f"values {2 * stack_axis + 1} and {2 * stack_axis + 2} to 0, and extend the slices themselves."
                )
            region = np.pad(np.zeros(scan.shape, bool), sides, constant_values=True)
            source, original = (np.pad(array, [(0, 0), *sides]) for array in (source, original))
            shift = np.eye(4)
            shift[:3, 3] = -sides[:, 0]
            mask = Volume(np.pad(label, sides)[None], scan.affine @ shift).oriented_like(native)
        else:
            if self.kind == "insert":
                lesion = self._new_lesion(case, Volume(source, scan.affine), _tissue(case, scan, rule), label, rng)
                label = label.astype(np.int16 if self.lesions[0] > 255 else label.dtype)
                label[lesion] = self.lesions[0]
            else:
                if not (lesion := np.isin(label, self.lesions)).any():
                    raise UserError(f"{case.label or case.images[0]} has no label {list(self.lesions)} to remove.")
                label = remove_lesions(label, dict.fromkeys(self.lesions, ()))
            region, mask = grown(lesion, within_slices(_RIM_VOXELS, stack_axis)), native.from_ras(label[None])
        return GivenScan(mask, source, region[None], bounds, original, self.blend, self.context, stack_axis=stack_axis)

    def _stack_axis(self, scan: Volume) -> int | None:
        return self.grid.axes(scan.shape, scan.spacing)[2] if self.grid.spatial_dims == 2 else None

    def _new_lesion(
        self, case: Case, scan: Volume, tissue: np.ndarray, label: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        if (path := case.file("lesion_mask")) is not None:
            given = align_label(read_label(path).to_ras(), scan.shape, scan.affine, paths=(path, case.images[0]))
            if not (lesion := given.array[0] > 0).any():
                raise UserError(f"{path} is empty, so there is no lesion to insert.")
            if (share := filled(tissue | (label > 0))[lesion].mean()) < 0.5:
                raise UserError(f"Only {share:.0%} of {path} lies in the tissue of {case.images[0]}. Draw it inside.")
            return lesion
        free = ~np.isin(label, self.lesions)
        if self.hosts:
            # A labelled organ is tissue, however dark it is.
            host = np.isin(label, self.hosts) & free & (tissue | (label > 0))
            if not host.any():
                raise UserError(
                    f"{case.label or case.images[0]} has none of host_labels, {list(self.hosts)}, to put a lesion in."
                )
            return self._random_lesion(scan, host, rng)
        if not (tissue & free).any():
            raise UserError(f"No tissue was found in {case.images[0]}. Name the labels for a lesion with host_labels.")
        # A seed's first choice is among all voxels with signal, so it lasts when the search for tissue changes.
        signal = (scan.array[0] > _SIGNAL_LEVEL) & free
        if signal.any() and tissue[lesion := self._random_lesion(scan, signal, rng)].all():
            return lesion
        return self._random_lesion(scan, tissue & free, rng)

    def _random_lesion(self, scan: Volume, host: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        low, high = self.radius_mm or np.multiply((3, 5), min(scan.spacing))
        radii = np.maximum(rng.uniform(low, high, 3) / scan.spacing, 1)
        if (axis := self._stack_axis(scan)) is not None and min(radii[axis], scan.shape[axis]) == 1:
            radii[axis] = 0.5  # It lies in one slice.
        core = ndimage.minimum_filter(host, (radii + 1).astype(int), mode="constant")
        centre = np.unravel_index(rng.choice(np.flatnonzero(core if core.any() else host)), host.shape)
        return ellipsoid(host.shape, centre, radii.tolist()) & host


def _tissue(case: Case, scan: Volume, rule: IntensityRule) -> np.ndarray:
    """From a scan in its own units. A CT shows it best, and its table is none."""
    for values, channel in zip(scan.array, rule.channels_of(case.modality or "unknown", len(scan.array)), strict=True):
        if is_ct(channel.modality):
            body = body_mask(Volume(values[None], scan.affine))
            return (values > BODY_HU) & (body if body.any() else True)
    return bright_tissue(scan.array[0])

"""Edits of a real scan: where to draw anew, and the label map that results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import ndimage

from monai_gen.data.cases import Case
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io.alignment import align_label
from monai_gen.data.io.formats import read_image, read_label
from monai_gen.data.labels.lesions import remove_lesions
from monai_gen.data.labels.names import describe_labels, label_ids
from monai_gen.data.tissue import filled
from monai_gen.data.training.hidden_regions import ellipsoid, grown
from monai_gen.data.volume import Volume
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError
from monai_gen.generation.starting_scan import GivenScan, InsertedScan, within_slices
from monai_gen.lesions.hosts import Site, tissue_of
from monai_gen.lesions.insertion import Inserter, Insertion
from monai_gen.weights import ModelFolder

# A lesion's blurred rim lies outside its label, and would give a removed one away.
_RIM_VOXELS = 2
_SIGNAL_LEVEL = 0.1


@dataclass(frozen=True)
class Edit:
    """Inserts a lesion, removes lesions, or extends the field of view.

    Args:
        lesions: the labels to insert or remove.
        hosts: the labels in which a random lesion may lie. A case's ``lesion_mask`` gives the lesion itself.
        radius_mm: the range of a random lesion's radius.
        inserter: draws the lesions that the model has learnt. Without one, the network draws the first of ``lesions``
            in an ellipsoid, by default in any tissue and with radii of 3 to 5 of the smallest voxel side.
        painter: with ``network``, the inserter gives only the outlines, and nothing is checked.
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
    inserter: Inserter | None = None
    painter: Literal["profile", "network"] = "profile"

    @classmethod
    def of(cls, model: ModelFolder, options: Mapping[str, Any]) -> "Edit":
        """``options`` may name labels, and may have an ``Inserter``'s ``count``, ``contrast`` and ``texture``."""
        manifest, options = model.manifest, dict(options)
        names, painter = manifest.labels.names, options.get("painter", "profile")
        if painter not in ("profile", "network"):
            raise UserError(f"painter is '{painter}'. Use profile or network.")
        profile = manifest.lesions if options.get("kind", "insert") == "insert" else None
        is_painted = profile is not None and painter == "profile"
        if not (is_painted or model.has("unet")):
            raise UserError(f"The model in {model.path} can only insert lesions. Train it with all its stages.")
        known = profile.labels if profile else getattr(manifest.with_role("mask"), "labels", [])
        lesions = label_ids(options.get("lesions") or known, names, setting="edit_labels")
        if unknown := set(lesions) - set(known):
            raise UserError(
                f"edit_labels has {describe_labels(unknown, names)}. The model can draw: "
                f"{describe_labels(known, names)}."
            )
        hosts = label_ids(options.get("hosts") or (), names, setting="host_labels")
        asked = {name: options.pop(name, None) for name in ("count", "contrast", "texture")}
        if (unused := [name for name in asked if asked[name]]) and not is_painted:
            raise UserError(
                f"lesion_{unused[0]} is for inserting learnt lesions. Unset it, or use --edit insert with a model "
                "whose stages included lesions."
            )
        attempts = options.pop("attempts", Inserter.attempts)
        asked |= {"radius_mm": options.get("radius_mm")}
        inserter = Inserter(profile, lesions, hosts, attempts=attempts, **asked) if profile else None
        options |= {"lesions": lesions, "hosts": hosts, "grid": manifest.grid}
        return cls(**options, inserter=inserter)

    def __post_init__(self) -> None:
        if self.kind != "extend" and not self.lesions:
            raise UserError(f"edit is '{self.kind}', but the model was trained without labels. Use --edit extend.")
        if self.kind == "extend" and not any(self.extension):
            raise UserError("extend_voxels adds nothing. Give voxels for the left, right, back, front, bottom and top.")

    def __call__(self, case: Case, rule: IntensityRule, rng: np.random.Generator) -> GivenScan:
        native, scan = read_image(case.images[0], case.channels), case.read_image()
        source, bounds = case.normalize(scan, rule).array, rule.bounds(scan.array, case.modality or "unknown")
        site = Site.of(case, scan, rule, self.lesions, self.grid.spatial_dims)
        label, original = site.label, scan.array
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
        elif self.kind == "insert" and self.inserter:
            made = self._inserted(case, site, rng, outline := _given_lesion(case, scan, site))
            mask = native.from_ras(made.label[None])
            if self.painter == "profile":
                parts: dict[str, Any] = {"insertion": made, "label_before": label, "outline": outline}
                return InsertedScan(mask, source, made.region[None], bounds, original, **parts)
            region = grown(made.label != label, within_slices(_RIM_VOXELS, stack_axis))
        else:
            if self.kind == "insert":
                if (lesion := _given_lesion(case, scan, site)) is None:
                    lesion = self._ellipsoid(case, Volume(source, scan.affine), tissue_of(scan, site.is_ct), label, rng)
                label = label.astype(np.int16 if self.lesions[0] > 255 else label.dtype)
                label[lesion] = self.lesions[0]
            else:
                if not (lesion := np.isin(label, self.lesions)).any():
                    raise UserError(f"{case.label or case.images[0]} has no label {list(self.lesions)} to remove.")
                label = remove_lesions(label, dict.fromkeys(self.lesions, ()))
            region, mask = grown(lesion, within_slices(_RIM_VOXELS, stack_axis)), native.from_ras(label[None])
        return GivenScan(mask, source, region[None], bounds, original, self.blend, self.context, stack_axis=stack_axis)

    def inserted(self, case: Case, scan: Volume, rule: IntensityRule, rng: np.random.Generator) -> Insertion:
        """Random learnt lesions in the case's scan, as its ``read_image`` gives it."""
        return self._inserted(case, Site.of(case, scan, rule, self.lesions, self.grid.spatial_dims), rng, None)

    def _inserted(self, case: Case, site: Site, rng: np.random.Generator, outline: np.ndarray | None) -> Insertion:
        assert self.inserter is not None
        try:
            return self.inserter(site, rng, outline)
        except UserError as error:
            raise UserError(f"{case.images[0]} cannot take a lesion. {error}") from error

    def _stack_axis(self, scan: Volume) -> int | None:
        return self.grid.axes(scan.shape, scan.spacing)[2] if self.grid.spatial_dims == 2 else None

    def _ellipsoid(
        self, case: Case, scan: Volume, tissue: np.ndarray, label: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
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


def _given_lesion(case: Case, scan: Volume, site: Site) -> np.ndarray | None:
    if (path := case.file("lesion_mask")) is None:
        return None
    given = align_label(read_label(path).to_ras(), scan.shape, scan.affine, paths=(path, case.images[0]))
    if not (lesion := given.array[0] > 0).any():
        raise UserError(f"{path} is empty, so there is no lesion to insert.")
    if (share := filled(tissue_of(scan, site.is_ct) | (site.label > 0))[lesion].mean()) < 0.5:
        raise UserError(f"Only {share:.0%} of {path} lies in the tissue of {case.images[0]}. Draw it inside.")
    return lesion

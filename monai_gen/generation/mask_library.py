"""Choosing masks from a library by body region and anatomy, and fitting them to a size and spacing."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
from nibabel import affines
from scipy import ndimage

from monai_gen.data.cases import Case, matched_to
from monai_gen.data.io.formats import read_label
from monai_gen.data.labels import ct_labels
from monai_gen.data.labels.lesions import vary_lesions
from monai_gen.data.labels.names import describe_labels
from monai_gen.data.volume import Volume, centred_affine, present_labels
from monai_gen.errors import UserError
from monai_gen.generation.regridding import placed_as_in_training
from monai_gen.generation.requests import SampleRequest, check_count, mask_cases, mask_checksum
from monai_gen.utils.files import content_checksum, path_inside, read_json
from monai_gen.utils.seeding import derive_seed, numpy_generator
from monai_gen.weights.manifest import Scans

logger = logging.getLogger(__name__)

MAISI_INDEX_PATTERN = "candidate_masks_*.json"
_ZOOM = (0.99, 1.01)
_LESION_SCALE = (0.8, 1.2)


@dataclass(frozen=True)
class LibraryMask:
    """``case`` is its entry in a folder or list. MAISI's index has none. ``scans`` are the model's."""

    path: Path
    labels: frozenset[int]
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    regions: frozenset[int]
    case: Case | None = field(default=None, hash=False)
    scans: Scans | None = field(default=None, compare=False)

    def read(self) -> Volume:
        mask = self.case.read_mask() if self.case else read_label(self.path)
        return placed_as_in_training(mask, self.path, self.scans)


def read_library(
    source: Path,
    label_names: Mapping[int, str] | None = None,
    aliases: Mapping[str, int | str] | None = None,
    scans: Scans | None = None,
) -> list[LibraryMask]:
    """MAISI's library, by its index or the folder that holds it, or any folder or list of masks.

    Masks that name their labels are read in the ids of ``label_names``.
    """
    index = next(iter(sorted(source.glob(MAISI_INDEX_PATTERN))), None) if source.is_dir() else source
    if index is not None and index.match(MAISI_INDEX_PATTERN):
        return _read_maisi_index(index)
    library, cases = [], mask_cases(source, aliases=aliases)
    for case in matched_to(cases, label_names) if label_names else cases:
        path = case.found_masks().path
        mask = placed_as_in_training(case.read_mask(), path, scans).to_ras()
        labels = frozenset(present_labels(mask.array))
        regions = frozenset(ct_labels.regions_present(labels))
        library.append(LibraryMask(path, labels, mask.shape, mask.spacing, regions, case, scans))
    return library


def _read_maisi_index(index: Path) -> list[LibraryMask]:
    # The archive unpacks beside its index, into a folder of its own or into none.
    roots = [*sorted(path for path in index.parent.glob("all_masks_*") if path.is_dir()), index.parent]
    library = []
    try:
        for entry in read_json(index):
            paths = [path_inside(root, entry["pseudo_label_filename"]) for root in roots]
            labels = frozenset(int(label) for label in entry["label_list"])
            regions: Collection[int] = ct_labels.regions_present(labels)
            if "top_region_index" in entry:
                regions = range(
                    int(np.argmax(entry["top_region_index"])), int(np.argmax(entry["bottom_region_index"])) + 1
                )
            path = next((path for path in paths if path.exists()), paths[0])
            library.append(LibraryMask(path, labels, tuple(entry["dim"]), tuple(entry["spacing"]), frozenset(regions)))
    except (KeyError, TypeError) as error:
        raise UserError(f"{index} is not an index of MAISI's masks: an entry lacks {error}.") from error
    return library


def fit_mask(mask: Volume, shape: Sequence[int], spacing: Sequence[float], keep: Collection[int] = ()) -> Volume:
    """The mask on a RAS grid of this size and spacing. Where it must be cropped, the crop centres on ``keep``."""
    mask = mask.to_ras()
    if mask.shape == tuple(shape) and np.allclose(mask.spacing, spacing, rtol=1e-3):
        return mask
    centre = (np.array(mask.shape) - 1) / 2
    wanted = np.isin(mask.array[0], list(keep))
    if wanted.any():
        ends = [np.flatnonzero(wanted.any(axis=tuple({0, 1, 2} - {axis})))[[0, -1]] for axis in range(3)]
        slack = np.maximum(np.array(mask.shape) - np.multiply(shape, spacing) / mask.spacing, 0) / 2
        centre = np.clip(np.mean(ends, axis=1), centre - slack, centre + slack)
    affine = centred_affine(shape, spacing)
    affine[:3, 3] += affines.apply_affine(mask.affine, centre)
    return mask.resampled(shape, affine)


def _fitted(mask: LibraryMask, shape: Sequence[int], spacing: Sequence[float], anatomy: Collection[int]) -> Volume:
    return fit_mask(mask.read(), shape, spacing, anatomy)


def _augmented(
    load: Callable[[], Volume], hosts: Mapping[int, Sequence[int]], anatomy: Collection[int], *key: object
) -> Volume:
    """The mask with its lesions resized and moved or, if it has none, slightly zoomed. It keeps ``anatomy``."""
    mask, rng = load(), numpy_generator(*key)
    if hosts:
        array = vary_lesions(mask.array[0], hosts, rng, spacing=mask.spacing, scale=_LESION_SCALE)
    else:
        step = 1 / rng.uniform(*_ZOOM)
        offset = (np.array(mask.shape) - 1) / 2 * (1 - step)
        array = ndimage.affine_transform(mask.array[0], np.eye(3) * step, offset, order=0, mode="nearest")
    return Volume(array[None], mask.affine) if set(anatomy) <= set(present_labels(array)) else mask


def requests_from_library(
    library: Sequence[LibraryMask],
    *,
    num_samples: int,
    shape: Sequence[int],
    spacing: Sequence[float],
    anatomy: Collection[int] = (),
    regions: Collection[int] = (),
    tumors: Collection[int] = (),
    label_names: Mapping[int, str] | None = None,
    seed: int = 0,
    first_index: int = 0,
    augment: bool = False,
    lesions: Mapping[int, Sequence[int]] | None = None,
) -> list[SampleRequest]:
    """Masks with all of ``anatomy`` and ``regions``, and none of ``tumors`` that was not asked for.

    Those nearest to the requested field of view come first. A mask that loses any of ``anatomy`` when it is fitted to
    the grid is passed over. If too few remain, they are used again with new noise, with a warning. With
    ``augment``, each sample's mask varies: its ``lesions``, given with their hosts, or else its zoom.
    """

    def distance(mask: LibraryMask) -> tuple[float, int]:
        ratios = np.multiply(mask.shape, mask.spacing) / np.multiply(shape, spacing), np.divide(mask.spacing, spacing)
        misfit = np.abs(np.log(ratios[0])).sum() + 0.25 * np.abs(np.log(ratios[1])).sum()
        return round(float(misfit), 1), derive_seed(seed, "library", mask.path.name, mask.shape)

    @cache
    def examined(mask: LibraryMask) -> tuple[list[int], str]:
        """Its labels and its checksum, on the requested grid."""
        fitted = _fitted(mask, shape, spacing, anatomy)
        return present_labels(fitted.array), mask_checksum(fitted)

    check_count(num_samples)
    unwanted = set(tumors) - set(anatomy)
    matching = [
        m for m in library if m.labels >= set(anatomy) and m.regions >= set(regions) and not m.labels & unwanted
    ]
    ranked = sorted(matching, key=distance)
    fitting = (mask for mask in ranked if not anatomy or set(examined(mask)[0]) >= set(anatomy))
    chosen = list(islice(fitting, num_samples))
    if not chosen:
        raise UserError(
            f"None of the library's {len(library)} masks shows [{describe_labels(anatomy, label_names or {})}] "
            f"in the regions {[list(ct_labels.REGIONS)[region] for region in regions]}, with no other tumour, within "
            f"{np.multiply(shape, spacing).round().tolist()} mm. Ask for less, or enlarge output_size or spacing."
        )
    if len(chosen) < num_samples:
        logger.warning(
            "Only %d library masks fit the request, so they are reused for %d samples.", len(chosen), num_samples
        )
    requests: list[SampleRequest] = []
    for index in range(first_index, num_samples):
        mask = chosen[index % len(chosen)]
        labels, content = examined(mask)
        load = partial(_fitted, mask, shape, spacing, anatomy)
        hosts = {label: among for label, among in (lesions or {}).items() if label in labels}
        requests.append(
            SampleRequest(
                Case("sample"),
                index,
                partial(_augmented, load, hosts, anatomy, seed, "augment", index) if augment else load,
                labels=labels,
                digest=content_checksum(content, seed) if augment else content,
                first_digest=content_checksum(mask.path.name, labels, list(shape), list(spacing)),
                first_mask=load,
                notes={"mask_reused": index >= len(chosen)},
                shape=tuple(shape),
                prefetch=True,
            )
        )
    return requests

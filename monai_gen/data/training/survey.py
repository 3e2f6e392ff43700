"""The data check: read every case once, and keep what training needs to know of it."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import affines
from tqdm import tqdm

from monai_gen import __version__, distributed
from monai_gen.data.cases import Case
from monai_gen.data.io.formats import read_image, read_label, read_volume
from monai_gen.data.modality import IntensityRule
from monai_gen.data.volume import Volume, present_labels, share_inside
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError
from monai_gen.files import array_checksum, content_checksum, write_json

MAISI_LATENT_FACTOR = 4
_LEAST_OVERLAP = 0.25


@dataclass(frozen=True)
class CaseFacts:
    """A case on its RAS grid. ``scan_digest`` covers the voxels; ``digest`` the labels and spacing too.

    Once it is ``on`` another grid, only ``affine`` and ``own_shape`` are the scan's own.
    """

    shape: Sequence[int]
    spacing: Sequence[float]
    num_channels: int
    labels: Sequence[int]
    scan_digest: str
    digest: str
    affine: Sequence[Sequence[float]] = ()
    own_shape: Sequence[int] | None = None

    @property
    def is_regridded(self) -> bool:
        return self.own_shape is not None

    def on(self, grid: WorkingGrid) -> "CaseFacts":
        shape, affine = grid.of(self.shape, np.array(self.affine))
        if np.array_equal(affine, self.affine):
            return self
        spacing = affines.voxel_sizes(affine).round(5).tolist()
        digest = content_checksum(self.digest, shape, spacing)
        return replace(self, shape=list(shape), spacing=spacing, digest=digest, own_shape=self.shape)


def read_latent(path: Path) -> tuple[Volume, tuple[int, ...]]:
    """One of MAISI's ``*_emb.nii.gz``, and the shape of the scan whose affine it carries."""
    latent = read_volume(path)
    if len(latent.array) < 2 or not np.isfinite(latent.array).all():
        raise UserError(f"{path} is named as a latent, but is not a finite (X, Y, Z, channels) array. Encode it again.")
    if not np.array_equal(latent.to_ras().affine, latent.affine):
        raise UserError(f"{path} is a latent of a scan that was not in RAS. Train from the scan itself.")
    shape = tuple(size * MAISI_LATENT_FACTOR for size in latent.shape)
    return Volume(latent.array.astype(np.float32), latent.affine), shape


def number_list(case: Case, key: str, length: int) -> list[float] | None:
    """A data list's vector, given as a list or as text in a CSV cell."""
    value = case.fields.get(key)
    if value is None:
        return None
    try:
        numbers = [float(item) for item in (re.findall(r"[^\s,;\[\]()]+", value) if isinstance(value, str) else value)]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != length:
        raise UserError(f"The {key} of {case.files[0]} is {value!r}. Give {length} numbers.")
    return numbers


def _examine(case: Case, rule: IntensityRule) -> CaseFacts | list[str]:
    try:
        if case.latent is not None:
            scan, shape = read_latent(case.latent)
        else:
            scan = case.read_image()
            shape = scan.shape
            case.normalize(scan, rule)
    except UserError as error:
        return [str(error), *_label_problems(case)]
    try:
        label = case.read_label(shape, scan.affine)
        spacing = (number_list(case, "spacing", 3) if case.latent else None) or scan.spacing
        paired = [_source_digest(case, case.source, scan)] if case.source else []
    except UserError as error:
        return [str(error)]
    scan_digest = array_checksum(scan.array)
    return CaseFacts(
        shape=list(shape),
        spacing=list(spacing),
        num_channels=1 if case.latent else len(scan.array),
        labels=[] if label is None else present_labels(label.array),
        affine=scan.affine.tolist(),
        scan_digest=scan_digest,
        digest=content_checksum(
            scan_digest, list(spacing), case.modality, label and array_checksum(label.array), *paired
        ),
    )


def _source_digest(case: Case, path: Path, scan: Volume) -> str:
    source = read_image(path)
    grids = (source.shape, source.affine), (scan.shape, scan.affine)
    if (overlap := max(share_inside(*grids[0], *grids[1]), share_inside(*grids[1], *grids[0]))) < _LEAST_OVERLAP:
        raise UserError(
            f"{path} and {case.files[0]} cover different places (they overlap by {overlap:.0%}). Register them, so "
            "that "
            "their affines agree."
        )
    return content_checksum(array_checksum(source.array), source.affine.round(3).tolist())


def _label_problems(case: Case) -> list[str]:
    """What is wrong with the label of a scan that could not be read."""
    try:
        if case.label is not None:
            read_label(case.label)
    except UserError as error:
        return [str(error)]
    return []


def _stamp(case: Case, rule: IntensityRule) -> str:
    """Changes whenever one of the case's files may have."""
    files = []
    for path in case.files:
        # A folder is a DICOM series; a header file may keep its voxels in a file beside it.
        detached = path.suffix.lower() in (".hdr", ".img", ".mhd", ".nhdr")
        files += sorted(path.iterdir() if path.is_dir() else path.parent.glob(f"{path.stem}.*") if detached else [path])
    times = [
        (file, (info := file.stat()).st_size, info.st_mtime_ns, info.st_ctime_ns) for file in files if file.exists()
    ]
    return content_checksum(__version__, list(CaseFacts.__annotations__), asdict(case), rule.model_dump(), times)


def survey(
    cases: Sequence[Case], rule: IntensityRule, *, memory: Path | None = None
) -> tuple[dict[str, CaseFacts], list[str]]:
    """The facts of every sound case, by name, and the faults of the others. Ranks share the work.

    ``memory`` is a JSON file that spares the next run from reading unchanged files again.
    """
    try:
        known = {key: CaseFacts(**facts) for key, facts in json.loads(memory.read_bytes()).items()} if memory else {}
    except (OSError, ValueError, TypeError, AttributeError):
        known = {}
    mine: dict[str, tuple[str, Any]] = {}
    for case in tqdm(
        distributed.shard(cases), desc="checking", unit="case", delay=2, disable=not distributed.is_main()
    ):
        stamp = _stamp(case, rule)
        mine[case.name] = stamp, known.get(stamp) or _examine(case, rule)
    results = dict(sorted(item for part in distributed.gather(mine) for item in part.items()))
    sound = {name: result for name, result in results.items() if isinstance(result[1], CaseFacts)}
    if memory is not None and distributed.is_main():
        write_json(memory, {stamp: asdict(facts) for stamp, facts in sound.values()})
    problems = [problem for name, (_, found) in results.items() if name not in sound for problem in found]
    return {name: facts for name, (_, facts) in sound.items()}, problems

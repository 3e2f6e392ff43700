"""The data check: read every case once, and keep what training needs to know of it."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import affines
from tqdm import tqdm

from monai_gen import __version__, distributed
from monai_gen.data.cases import Case
from monai_gen.data.hounsfield import looks_like_ct
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io.alignment import covered_share
from monai_gen.data.io.contrast_sets import read_contrasts
from monai_gen.data.io.formats import read_volume
from monai_gen.data.tissue import has_zero_background, is_all_labelled, thinned
from monai_gen.data.training.survey_notes import SurveyNotes
from monai_gen.data.volume import Volume, present_labels
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError
from monai_gen.utils.devices import free_memory_gb
from monai_gen.utils.files import array_checksum, content_checksum
from monai_gen.utils.modalities import is_ct

MAISI_LATENT_FACTOR = 4
# A later scan may be far larger than the first, so each thread gets room for a whole-body CT.
_BYTES_PER_VOXEL, _LARGE_SCAN_VOXELS, _MAX_THREADS = 20, 512 * 512 * 300, 16


@dataclass(frozen=True)
class CaseFacts:
    """A case on its RAS grid. ``scan_digest`` covers the voxels; ``digest`` the labels and spacing too.

    Once it is ``on`` another grid, only ``affine`` and ``own_shape`` are the scan's own. ``spans`` has the width of
    each channel's range of values.
    """

    shape: Sequence[int]
    spacing: Sequence[float]
    num_channels: int
    labels: Sequence[int]
    scan_digest: str
    digest: str
    affine: Sequence[Sequence[float]] = ()
    own_shape: Sequence[int] | None = None
    is_ct_marked_as_mr: bool = False
    is_ct_without_negatives: bool = False
    spans: Sequence[float] = ()
    zero_background: bool = False
    labels_cover_tissue: bool = False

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
        paired = _source_digests(case, scan)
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
        **({} if case.latent else _intensity_facts(case, scan, label, rule)),
    )


def _intensity_facts(case: Case, scan: Volume, label: Volume | None, rule: IntensityRule) -> dict[str, Any]:
    sparse = thinned(scan.array)
    signal = sparse[rule.without_ct(case.modality or "unknown", len(sparse))]
    is_zero = bool(len(signal)) and has_zero_background(signal)
    channels = list(zip(rule.channels_of(case.modality or "unknown", len(sparse)), scan.array, strict=True))
    return {
        "is_ct_marked_as_mr": any(own.modality.startswith("mri") and looks_like_ct(x) for own, x in channels),
        "is_ct_without_negatives": any(is_ct(own.modality) and x.min() >= 0 for own, x in channels),
        "spans": [float(np.ptp(values)) for values in sparse],
        "zero_background": is_zero,
        "labels_cover_tissue": is_zero and label is not None and is_all_labelled(signal, thinned(label.array)[0]),
    }


def _source_digests(case: Case, scan: Volume) -> list[str]:
    digests = []
    for own, source in zip(case.sources, read_contrasts(case.sources), strict=True):
        covered_share(source, scan, paths=(own.file, case.files[0]))
        if case.target and np.array_equal(source.to_ras().array, scan.array):
            raise UserError(
                f"The case {case.name} has the same voxels as {own.name} and as {case.target.name}. If one is "
                "missing, leave it out of the data."
            )
        digests.append(content_checksum(array_checksum(source.array), source.affine.round(3).tolist()))
    named = [own.channel.model_dump() for own in (case.target, *case.sources)] if case.target else None
    return [*digests, content_checksum(named)] if named else digests


def _label_problems(case: Case) -> list[str]:
    """What is wrong with the label of a scan that could not be read."""
    try:
        if case.label is not None:
            case.read_mask()
    except UserError as error:
        return [str(error)]
    return []


def _stamp(case: Case, rule: IntensityRule) -> str:
    """Changes whenever one of the case's files may have."""
    files = []
    for path in case.files:
        # A folder is a DICOM series; a header file may keep its voxels in a file beside it.
        detached = path.suffix.lower() in (".hdr", ".img", ".mhd", ".nhdr")
        beside = path.parent.glob(f"{path.stem}.*") if detached else [path]
        files += sorted(path.rglob("*") if path.is_dir() else beside)
    times = [
        (file, (info := file.stat()).st_size, info.st_mtime_ns, info.st_ctime_ns) for file in files if file.exists()
    ]
    return content_checksum(__version__, list(CaseFacts.__annotations__), asdict(case), rule.model_dump(), times)


def _findings(cases: Sequence[Case], rule: IntensityRule) -> Iterator[tuple[Case, CaseFacts | list[str]]]:
    """In order, from as many threads as the cores and the memory allow. Unpacking and NumPy leave Python's lock."""
    if not cases:
        return
    yield cases[0], (first := _examine(cases[0], rule))
    voxels = math.prod(first.shape) * first.num_channels if isinstance(first, CaseFacts) else 0
    room = free_memory_gb() * 2**30 / 2 // (_BYTES_PER_VOXEL * max(voxels, _LARGE_SCAN_VOXELS))
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    pool = ThreadPoolExecutor(int(max(min(cores, room, _MAX_THREADS), 1)))
    try:
        yield from zip(cases[1:], pool.map(lambda case: _examine(case, rule), cases[1:]), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def survey(
    cases: Sequence[Case], rule: IntensityRule, *, memory: Path | None = None
) -> tuple[dict[str, CaseFacts], list[str]]:
    """The facts of every sound case, by name, and the faults of the others. Ranks and cores share the work.

    ``memory`` is a JSON file that spares the next run from reading unchanged files again, also after a kill.
    """
    notes = SurveyNotes(memory)
    stamps, known = distributed.on_main(lambda: ({case.name: _stamp(case, rule) for case in cases}, notes.read()))
    results: dict[str, Any] = {name: CaseFacts(**known[stamp]) for name, stamp in stamps.items() if stamp in known}
    waiting, mine = distributed.shard([case for case in cases if case.name not in results]), {}
    progress = {"desc": "checking", "unit": "case", "delay": 2, "disable": not distributed.is_main()}
    for case, found in tqdm(_findings(waiting, rule), total=len(waiting), **progress):  # type: ignore[call-overload]
        mine[case.name] = found
        if isinstance(found, CaseFacts):
            notes.add(stamps[case.name], asdict(found))
    results = dict(sorted(item for part in (results, *distributed.gather(mine)) for item in part.items()))
    sound = {name: found for name, found in results.items() if isinstance(found, CaseFacts)}
    if distributed.is_main():
        notes.replace({stamps[name]: asdict(facts) for name, facts in sound.items()})
    return sound, [problem for name, found in results.items() if name not in sound for problem in found]

"""Sets of scans that are read one at a time, with what is derived from each kept on disk or in memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor
from tqdm import tqdm

from monai_gen import __version__, distributed
from monai_gen.data.cases import Case
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.training.packing import packed, rounded, unpacked
from monai_gen.data.training.survey import CaseFacts
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.evaluation.failures import failing_together
from monai_gen.metrics.thumbnails import CommonGrid, Resolution
from monai_gen.utils.files import content_checksum, write_bytes
from monai_gen.utils.seeding import derive_seed

Tensors = dict[str, Tensor]

# Part of every cache's name. Raise it when what is stored under a name changes.
_LAYOUT = 2


@dataclass(frozen=True)
class Scan:
    """A case on its RAS grid: ``channels`` (C, X, Y, Z) in about 0-1, and ``label`` (X, Y, Z). A stack runs along Z."""

    channels: Tensor
    label: Tensor | None
    spacing: Sequence[float]

    @property
    def image(self) -> Tensor:
        return self.channels[0]


class Stored(Sequence):
    """The tensors derived from each case of a set, read from ``kept`` or else from disk when they are asked for."""

    def __init__(self, paths: Sequence[Path], key: str | None, kept: Mapping[Path, bytes]) -> None:
        self.paths, self.key, self.kept = paths, key, kept

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        path = self.paths[index]
        tensors = load(self.kept.get(path) or path.read_bytes())
        if f"{self.key}/layout" in tensors:
            return unpacked(tensors.__getitem__, str(self.key))[0]
        return tensors[self.key] if self.key else tensors


def compact(key: str, image: Tensor, *, spatial_dims: int = 3) -> Tensors:
    """A (C, X, Y, Z) image packed for the cache, in steps that are far below each channel's contrast."""
    channels = []
    for channel in image.numpy():
        sample = channel.ravel()[:: channel.size // 2**20 | 1]
        channels.append(rounded(channel, float(np.clip(np.nanstd(sample) / 64, 2**-16, 2**-8))))
    return packed(key, np.stack(channels), spatial_dims=spatial_dims)


@dataclass(frozen=True)
class ScanSet:
    """What is derived is written to ``cache``, or kept in memory if there is none or it is ``read_only``.

    ``picked`` are the channels that are read; by default all. ``patients`` has each case's patient by its name.
    A case that it lacks is a patient of its own.
    """

    cases: Sequence[Case]
    facts: Mapping[str, CaseFacts]
    intensity: IntensityRule
    cache: Path | None
    spatial_dims: int = 3
    read_only: bool = False
    picked: tuple[int, ...] | None = None
    patients: Mapping[str, str] = field(default_factory=dict)
    kept: MutableMapping[Path, bytes] = field(default_factory=dict, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.cases)

    def of(self, cases: Iterable[Case]) -> ScanSet:
        return replace(self, cases=list(cases))

    def drawn(self, count: int | None = None, seed: int = 0) -> ScanSet:
        """At most ``count`` of the cases, in an order that the seed gives."""
        return self.of(sorted(self.cases, key=lambda case: derive_seed(seed, "draw", case.name))[:count])

    def patient(self, case: Case) -> str:
        return self.patients.get(case.name, case.name)

    @property
    def groups(self) -> list[str]:
        """Each scan's patient. Intervals are over these, since one patient's scans are not independent."""
        return [self.patient(case) for case in self.cases]

    def by_patient(self, values: Iterable[float]) -> list[float]:
        """From a value for each scan, each patient's mean of those that are finite."""
        found = defaultdict(list)
        for patient, value in zip(self.groups, values, strict=True):
            if math.isfinite(value):
                found[patient].append(value)
        return [float(np.mean(own)) for own in found.values()]

    def halves(self, seed: int) -> tuple[ScanSet, ScanSet]:
        """Two sets that share no patient."""
        first = set(list(dict.fromkeys(self.drawn(seed=seed).groups))[::2])
        return (
            self.of(case for case in self.cases if self.patient(case) in first),
            self.of(case for case in self.cases if self.patient(case) not in first),
        )

    @property
    def labelled(self) -> ScanSet:
        return self.of(case for case in self.cases if any(self.facts[case.name].labels))

    @property
    def labels(self) -> list[int]:
        return sorted({label for facts in self.all_facts for label in facts.labels} - {0})

    @property
    def all_facts(self) -> list[CaseFacts]:
        return [self.facts[case.name] for case in self.cases]

    @property
    def num_channels(self) -> int:
        return len(self.picked) if self.picked else max((facts.num_channels for facts in self.all_facts), default=1)

    def common_grid(self) -> CommonGrid:
        facts = self.all_facts
        return CommonGrid.around([f.shape for f in facts], [f.spacing for f in facts], self.spatial_dims)

    def read(self, case: Case) -> Scan:
        image, grid = case.normalize(case.read_image(), self.intensity), WorkingGrid(spatial_dims=self.spatial_dims)
        label = case.read_label(image.shape, image.affine)
        if grid.changes(image):
            image, label = grid.working(image), label and grid.working_label(label)
        channels = torch.from_numpy(image.array if self.picked is None else image.array[list(self.picked)])
        return Scan(channels, label and torch.from_numpy(label.array[0]), image.spacing)  # type: ignore[arg-type]

    def derived(
        self, name: str, derive: Callable[[Scan], Tensors], *protocol: object, key: str | None = None
    ) -> Stored:
        """``derive`` of each scan. Ranks share the scans that the cache lacks for this content and ``protocol``."""
        reading = __version__, _LAYOUT, self.intensity.model_dump(), self.spatial_dims, self.picked
        folder = Path(self.cache or "", f"{name}-{content_checksum(*reading, *protocol)[:12]}")
        paths = [folder / f"{facts.digest[:24]}.safetensors" for facts in self.all_facts]

        def is_missing(path: Path) -> bool:
            return path not in self.kept and not (self.cache and _is_whole(path))

        missing = distributed.on_main(lambda: [index for index, path in enumerate(paths) if is_missing(path)])
        made: dict[Path, bytes] = {}
        write = write_bytes if self.cache and not self.read_only else made.__setitem__
        with failing_together():
            share = distributed.shard(missing)
            for index in tqdm(share, name, delay=5, mininterval=5, disable=not distributed.is_main()):
                tensors = derive(self.read(self.cases[index]))
                write(paths[index], save({key: value.contiguous() for key, value in tensors.items()}))
        for part in distributed.gather(made):
            self.kept.update(part)
        return Stored(paths, key, self.kept)

    def values(self, name: str, derive: Callable[[Scan], Tensor], *protocol: object) -> Stored:
        """``derived``, for one tensor a scan."""
        return self.derived(name, lambda scan: {name: derive(scan)}, *protocol, key=name)

    def by_channel(self, name: str, derive: Callable[[Tensor], Tensor], *protocol: object) -> Tensor:
        """(channels, scans, ...): ``derive`` of each (X, Y, Z) image."""
        stored = self.values(name, lambda scan: torch.stack([derive(image) for image in scan.channels]), *protocol)
        return torch.stack(list(stored), dim=1)

    def scores(
        self, name: str, score: Callable[[Scan], Mapping[Any, float]], *protocol: object
    ) -> list[dict[str, float]]:
        """``derived``, for a few named numbers a scan."""
        rows = self.derived(name, lambda scan: {str(k): torch.tensor(v) for k, v in score(scan).items()}, *protocol)
        return [{key: float(value) for key, value in row.items()} for row in rows]

    def thumbnails(self, grid: CommonGrid | Resolution, channel: int = 0) -> Stored:
        def derive(scan: Scan) -> Tensors:
            parts = (compact(str(n), grid.thumbnail(x, scan.spacing)[None]) for n, x in enumerate(scan.channels))
            return {key: tensor for part in parts for key, tensor in part.items()}

        return self.derived("thumbnail", derive, grid, key=str(channel))


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, "pt"):
            return True
    except (OSError, SafetensorError):
        return False

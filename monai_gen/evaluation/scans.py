"""Sets of scans that are read one at a time, with what is derived from each kept on disk."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor
from tqdm import tqdm

from monai_gen import __version__, distributed
from monai_gen.data.cases import Case
from monai_gen.data.modality import IntensityRule
from monai_gen.data.training.survey import CaseFacts
from monai_gen.files import content_checksum, write_bytes
from monai_gen.metrics.copies import CommonGrid
from monai_gen.seeding import derive_seed

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Scan:
    """A case on its RAS grid: ``channels`` (C, X, Y, Z) in about 0-1, and ``label`` (X, Y, Z)."""

    channels: Tensor
    label: Tensor | None
    spacing: Sequence[float]

    @property
    def image(self) -> Tensor:
        return self.channels[0]


class Stored(Sequence):
    """The tensors derived from each case of a set, read from disk when they are asked for."""

    def __init__(self, paths: Sequence[Path], key: str | None = None) -> None:
        self.paths, self.key = paths, key

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        tensors = {key: value.clone() for key, value in load_file(self.paths[index]).items()}
        return tensors[self.key] if self.key else tensors


@dataclass(frozen=True)
class ScanSet:
    cases: Sequence[Case]
    facts: Mapping[str, CaseFacts]
    intensity: IntensityRule
    cache: Path

    def __len__(self) -> int:
        return len(self.cases)

    def of(self, cases: Iterable[Case]) -> ScanSet:
        return replace(self, cases=list(cases))

    def drawn(self, count: int | None = None, seed: int = 0) -> ScanSet:
        """At most ``count`` of the cases, in an order that the seed gives."""
        return self.of(sorted(self.cases, key=lambda case: derive_seed(seed, "draw", case.name))[:count])

    @property
    def labelled(self) -> ScanSet:
        return self.of(case for case in self.cases if any(self.facts[case.name].labels))

    @property
    def labels(self) -> list[int]:
        return sorted({label for facts in self.all_facts for label in facts.labels} - {0})

    @property
    def all_facts(self) -> list[CaseFacts]:
        return [self.facts[case.name] for case in self.cases]

    def common_grid(self) -> CommonGrid:
        return CommonGrid.around([f.shape for f in self.all_facts], [f.spacing for f in self.all_facts])

    def read(self, case: Case) -> Scan:
        image = case.normalize(case.read_image(), self.intensity)
        label = case.read_label(image.shape, image.affine)
        return Scan(torch.from_numpy(image.array), label and torch.from_numpy(label.array[0]), image.spacing)  # type: ignore[arg-type]

    def derived(
        self, name: str, derive: Callable[[Scan], Tensors], *protocol: object, key: str | None = None
    ) -> Stored:
        """``derive`` of each scan. Ranks share the scans that the cache lacks for this content and ``protocol``."""
        folder = self.cache / f"{name}-{content_checksum(__version__, self.intensity.model_dump(), *protocol)[:12]}"
        paths = [folder / f"{facts.digest[:24]}.safetensors" for facts in self.all_facts]
        missing = distributed.on_main(lambda: [index for index, path in enumerate(paths) if not _is_whole(path)])
        for index in tqdm(distributed.shard(missing), name, delay=5, mininterval=5, disable=not distributed.is_main()):
            tensors = derive(self.read(self.cases[index]))
            write_bytes(paths[index], save({key: value.contiguous() for key, value in tensors.items()}))
        distributed.barrier()
        return Stored(paths, key)

    def values(self, name: str, derive: Callable[[Scan], Tensor], *protocol: object) -> Stored:
        """``derived``, for one tensor a scan."""
        return self.derived(name, lambda scan: {name: derive(scan)}, *protocol, key=name)

    def scores(
        self, name: str, score: Callable[[Scan], Mapping[Any, float]], *protocol: object
    ) -> list[dict[str, float]]:
        """``derived``, for a few named numbers a scan."""
        rows = self.derived(name, lambda scan: {str(k): torch.tensor(v) for k, v in score(scan).items()}, *protocol)
        return [{key: float(value) for key, value in row.items()} for row in rows]

    def thumbnails(self, grid: CommonGrid) -> Stored:
        return self.values("thumbnail", lambda scan: grid.thumbnail(scan.image, scan.spacing), grid)


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, "pt"):
            return True
    except (OSError, SafetensorError):
        return False

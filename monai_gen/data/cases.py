"""What a data source lists, before any volume is read."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.data.io.formats import align_label, read_image, read_label, volume_stem
from monai_gen.data.modality import Channel, IntensityRule
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, raise_problems
from monai_gen.files import content_checksum

FILE_COLUMNS = ("source_image", "lesion_mask")
_MAX_NAME_BYTES = 150


@dataclass(frozen=True)
class Case:
    """One scan. ``images`` is one file, or one for each channel; ``fields`` has the data list's other columns."""

    name: str
    images: tuple[Path, ...] = ()
    label: Path | None = None
    latent: Path | None = None
    modality: str | None = None
    channels: tuple[int, ...] | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        """The files that training reads. A ready-made latent stands in for the scan."""
        return [*([self.latent] if self.latent else self.images), *filter(None, (self.label, self.source))]

    def file(self, column: str) -> Path | None:
        """The file in one of ``FILE_COLUMNS``."""
        return Path(self.fields[column]) if column in self.fields else None

    @property
    def source(self) -> Path | None:
        """The paired scan that this one is translated from."""
        return self.file("source_image")

    def read_image(self) -> Volume:
        """The scan in RAS, in its own units."""
        first, *others = (read_image(path, self.channels).to_ras() for path in self.images)
        for path, other in zip(self.images[1:], others, strict=True):
            if not other.has_grid(first.shape, first.affine):
                raise UserError(f"{path} is on another grid than {self.images[0]}. Resample the channels to one grid.")
        return Volume(np.concatenate([first.array, *(other.array for other in others)]), first.affine)

    def normalize(self, image: Volume, rule: IntensityRule) -> Volume:
        try:
            return Volume(rule.normalize(image.array, self.modality or "unknown"), image.affine)
        except UserError as error:
            raise UserError(f"{self.images[0]} {error}") from error

    def read_label(self, shape: Sequence[int], affine: np.ndarray) -> Volume | None:
        """The label map on the scan's RAS grid."""
        if self.label is None:
            return None
        return align_label(read_label(self.label).to_ras(), shape, affine, paths=(self.label, self.files[0]))


@dataclass(frozen=True)
class DataList:
    """``problems`` holds the faults of single entries, so that the data check can list them with its own.

    ``channels`` names the contrasts of cases that have several.
    """

    cases: list[Case]
    label_names: dict[int, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    channels: tuple[Channel, ...] = ()


def case_names(paths: Sequence[Path]) -> list[str]:
    """Each file's name without its suffix, with as many parent folders as tell it from the others.

    Names are safe as file names, and differ even where the file system ignores letter case.
    """
    repeated = [f"{path} is listed {count} times." for path, count in Counter(paths).items() if count > 1]
    raise_problems("Each scan may be listed only once:", repeated)
    parts = [(*path.parts[1:-1], volume_stem(path)) for path in paths]
    depths = [1] * len(paths)
    while True:
        names = [_safe_name(part[-depth:]) for part, depth in zip(parts, depths, strict=True)]
        counts = Counter(name.lower() for name in names)
        clashes = [index for index, name in enumerate(names) if counts[name.lower()] > 1]
        # More folders cannot separate files that share theirs.
        siblings = Counter((paths[index].parent, names[index].lower()) for index in clashes)
        deeper = [
            index
            for index in clashes
            if depths[index] < len(parts[index])
            and siblings[paths[index].parent, names[index].lower()] < counts[names[index].lower()]
        ]
        if not deeper:
            break
        for index in deeper:
            depths[index] += 1
    for index in clashes:
        names[index] += "_" + content_checksum(paths[index].parts[-depths[index] :])[:8]
    return names


def _safe_name(parts: Sequence[str]) -> str:
    name = re.sub(r"[^\w.+-]", "_", "_".join(parts)).lstrip(".") or "case"
    return name.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")

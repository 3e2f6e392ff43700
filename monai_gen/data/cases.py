"""What a data source lists, before any volume is read."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from monai_gen.data.contrast_roles import ContrastRoles
from monai_gen.data.intensity import Channel, IntensityRule
from monai_gen.data.io.alignment import align_contrast, align_label
from monai_gen.data.io.contrasts import Contrast
from monai_gen.data.io.formats import read_image
from monai_gen.data.io.listing import volume_stem
from monai_gen.data.labels.aliases import Aliases, check_aliases
from monai_gen.data.labels.masks import Masks, find_masks
from monai_gen.data.labels.names import ids_named
from monai_gen.data.labels.numbering import check_comparable, in_common_table, in_models_table
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError, raise_problems
from monai_gen.utils.files import content_checksum

logger = logging.getLogger(__name__)

_MAX_NAME_BYTES = 150


@dataclass(frozen=True)
class Case:
    """One scan. ``images`` is one file, or one for each channel; ``fields`` has the data list's other columns.

    ``label`` is a file or folder, or the first of several. ``masks`` has them all, with the id of each name in them.
    For translation, ``contrasts`` has the row's scans one by one. In a training pair it has only those to read, and
    ``target`` is the one that ``images`` holds.
    """

    name: str
    images: tuple[Path, ...] = ()
    label: Path | None = None
    latent: Path | None = None
    modality: str | None = None
    channels: tuple[int, ...] | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    masks: Masks | None = field(default=None, compare=False, repr=False)
    contrasts: tuple[Contrast, ...] = ()
    target: Contrast | None = None

    @property
    def files(self) -> list[Path]:
        """The files that training reads. A ready-made latent stands in for the scan."""
        labels = self.masks.paths if self.masks and self.masks.path == self.label else [self.label]
        files = (*([self.latent] if self.latent else self.images), *labels, *(own.path for own in self.sources))
        return list(dict.fromkeys(filter(None, files)))

    def file(self, column: str) -> Path | None:
        """The file in a column such as ``lesion_mask``."""
        return Path(self.fields[column]) if column in self.fields else None

    @property
    def sources(self) -> tuple[Contrast, ...]:
        """The paired scans that this one is translated from."""
        path = self.file("source_image")
        return tuple(own for own in self.contrasts or [Contrast("source", path=path)] if own.path)

    def read_image(self) -> Volume:
        """The scan in RAS, in its own units. Every contrast is on the first one's grid."""
        first = read_image(self.images[0], self.channels).to_ras()
        others = [
            align_contrast(read_image(path).to_ras(), first, paths=(path, self.images[0])) for path in self.images[1:]
        ]
        return Volume(np.concatenate([first.array, *others]), first.affine) if others else first

    def normalize(self, image: Volume, rule: IntensityRule) -> Volume:
        if self.target is not None:
            rule = rule.model_copy(update={"channels": (self.target.channel,)})
        try:
            return Volume(rule.normalize(image.array, self.modality or "unknown"), image.affine)
        except UserError as error:
            raise UserError(f"{self.images[0]} {error}") from error

    def read_label(self, shape: Sequence[int], affine: np.ndarray) -> Volume | None:
        """The label map on the scan's RAS grid."""
        if self.label is None:
            return None
        return align_label(self.read_mask().to_ras(), shape, affine, paths=(self.label, self.files[0]))

    def read_mask(self) -> Volume:
        """The label map on its own grid and in its own orientation. Contours take their scan's."""
        return self.found_masks().read()

    def found_masks(self) -> Masks:
        """``masks``, or for a case that no data list made, what the headers of ``label`` say."""
        assert self.label is not None
        if self.masks and self.masks.path == self.label:
            return self.masks
        try:
            masks = find_masks(self.label, self.images)
        except UserError as error:
            raise UserError(f"The case {self.name}{':' * str(error).startswith('/')} {error}") from error
        return in_common_table([masks], {})[0][0]


def with_masks(cases: Sequence[Case], masks: Sequence[Masks]) -> list[Case]:
    """``masks`` has one for each labelled case."""
    remaining = iter(masks)
    return [replace(case, masks=next(remaining)) if case.label else case for case in cases]


def matched_to(cases: Sequence[Case], names: Mapping[int, str]) -> list[Case]:
    """The cases with their labels read in a model's ids, by name. Each change is logged."""
    return with_masks(cases, in_models_table([case.found_masks() for case in cases if case.label], names))


@dataclass(frozen=True)
class DataList:
    """``problems`` holds the faults of single entries, so that the data check can list them with its own.

    ``channels`` names the contrasts of cases that have several. ``label_names`` is the table in which every case's
    labels are read, and ``declared_names`` the part of it that is not from the label files themselves. ``regions``
    and ``regions_class_order`` are nnU-Net's. ``aliases`` also apply to names that are given later.
    ``contrast_roles`` says what the training pairs of a translation between named contrasts read and write.
    """

    cases: list[Case]
    label_names: dict[int, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    channels: tuple[Channel, ...] = ()
    declared_names: dict[int, str] | None = None
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    regions_class_order: Sequence[int] = ()
    aliases: Aliases = field(default_factory=dict)
    contrast_roles: ContrastRoles | None = None

    def with_label_names(self, given: Mapping[int, str], known: Mapping[int, str] | None = None) -> "DataList":
        """With ``given`` over the source's own table. Files that name their labels are renumbered to match.

        Their other names get the ids that ``known`` has for them, such as those of a model that is trained further.
        """
        if not (given or known or self.declared_names):
            check_comparable([case.masks for case in self.cases if case.masks])
        if not (given or known or self.aliases) and self.declared_names is not None:
            return self
        declared = {**(self.label_names if self.declared_names is None else self.declared_names), **given}
        masks = [case.found_masks() for case in self.cases if case.label]
        check_aliases(masks, declared, self.aliases)
        masks, names = in_common_table(masks, declared, known, self.aliases)
        return replace(self, cases=with_masks(self.cases, masks), label_names=names, declared_names=declared)

    def without_regions(self, labels: Iterable[int | str]) -> list[int | str]:
        """The labels, with each of nnU-Net's regions replaced by its ids."""
        names, result = dict(enumerate([*self.regions, *self.label_names.values()])), list[int | str]()
        for label in labels:
            found = [] if isinstance(label, int) else ids_named(label, names)
            result += self.regions.get(names[found[0]], [label]) if found else [label]
        return list(dict.fromkeys(result))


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

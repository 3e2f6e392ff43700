"""Patches of real, synthetic and unlabelled scans in one stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from monai_gen.data.cases import Case
from monai_gen.data.labels.landmarks import label_points
from monai_gen.data.training.cache import ScanCache
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.patch_drawing import Item, Transform, augmented
from monai_gen.segmentation.patches import read_pair, read_with_margin
from monai_gen.utils.seeding import numpy_generator

_ON_LABEL = 0.5


class PairCache(ScanCache):
    """Scans with their ``label`` and its ``points``. An unlabelled one has only background."""

    def prepare(self, case: Case) -> None:
        if not self.has(case):
            image, label = self.data.network_input(case).array, self.data.network_label(case)
            array = np.zeros(image[:1].shape, np.uint8) if label is None else label.array
            volumes = {"image": torch.from_numpy(image), "label": torch.from_numpy(array)}
            self._write(case, volumes | {"points": label_points(array[0], case.name)})


@dataclass(frozen=True)
class PairSource:
    """Cases to take patches from. ``cases`` are some of those of ``cache.data``."""

    cache: PairCache
    cases: Sequence[Case]

    @classmethod
    def of(cls, folder: Path, data: TrainingData, *, held_out: bool = False) -> "PairSource":
        """The labelled training cases, or the labelled held-out ones."""
        return cls(
            PairCache(folder, data), [case for case in (data.validation if held_out else data.train) if case.label]
        )

    @classmethod
    def unlabelled(cls, folder: Path, data: TrainingData, guessed: TrainingData | None = None) -> "PairSource":
        """The training cases without a label. Their labels in ``guessed`` only say where to look."""
        names, own = {case.name for case in data.train if not case.label}, guessed or data
        return cls(PairCache(folder, own), [case for case in own.train if case.name in names])

    def __len__(self) -> int:
        return len(self.cases)

    def path(self, index: int) -> Path:
        self.cache.prepare(self.cases[index])
        return self.cache.path(self.cases[index])


class MixedPatches(Dataset):
    """A labelled patch as ``image`` and ``label``, beside one that is ``unlabelled`` if there are such scans.

    An item is a function of (seed, epoch, position). Its real patches are the same with and without synthetic ones.
    Indexed by a position alone, it is a patch over a label of that real case.

    Args:
        labels: the label of each class.
        size: of a patch. Two lengths give (C, X, Y) patches of the slices along Z.
        synthetic_share: of the labelled patches.
        margin: ``spatial`` gets this share of ``size`` more on each side, and the middle of its result is kept.
        spatial, intensity: MONAI dictionary transforms. ``unlabelled_plain`` has had only the first.
        unlabelled: ``unlabelled_box`` is 1 around such a scan's guessed labels, or all over a scan that has none.
    """

    def __init__(
        self,
        real: PairSource,
        *,
        labels: Sequence[int],
        size: Sequence[int],
        synthetic: PairSource | None = None,
        synthetic_share: float = 0.5,
        unlabelled: PairSource | None = None,
        margin: float = 0.0,
        spatial: Transform = None,
        intensity: Transform = None,
        seed: int = 0,
    ) -> None:
        self.real, self.synthetic, self.unlabelled, self.synthetic_share = real, synthetic, unlabelled, synthetic_share
        self.labels, self.size, self.spatial, self.intensity, self.seed = labels, size, spatial, intensity, seed
        self.margin = margin

    def __len__(self) -> int:
        return len(self.real) + len(self.unlabelled or ())

    def __getitem__(self, key: int | tuple[int, int]) -> dict[str, Any]:
        if not isinstance(key, tuple):
            rng = numpy_generator(self.seed, "held out", self.real.cases[key].name)
            return read_pair(self.real.path(key), self.labels, self.size, rng, on_label=1)
        is_synthetic = numpy_generator(self.seed, "source", *key).random() < self.synthetic_share
        item = self._patch(
            self.synthetic if self.synthetic and is_synthetic else self.real, self.labels, "labelled", *key
        )
        del item["plain"]
        if not self.unlabelled:
            return item
        other = self._patch(self.unlabelled, None, "unlabelled", *key)
        return item | {
            "unlabelled": other["image"],
            "unlabelled_plain": other["plain"],
            "unlabelled_box": other["label"],
        }

    def _patch(self, source: PairSource, labels: Sequence[int] | None, *key: object) -> Item:
        rng = numpy_generator(self.seed, "patch", *key)
        index = int(rng.integers(len(source)))
        # A generator that learnt from a teacher draws, in a slice without labels, what that teacher missed.
        item = read_with_margin(
            source.path(index), labels, self.size, rng, on_label=_ON_LABEL, margin=self.margin,
            empty_slices=source is not self.synthetic,
        )  # fmt: skip
        item = augmented(item, self.spatial, self.seed, "spatial", *key)
        middle = [
            slice((has - own) // 2, (has + own) // 2)
            for has, own in zip(item["image"].shape[1:], self.size, strict=True)
        ]
        item = {name: own[:, *middle] for name, own in item.items()}
        changed = augmented({"image": item["image"].clone()}, self.intensity, self.seed, "intensity", *key)
        return item | changed | {"plain": item["image"], "case": source.cases[index].name}

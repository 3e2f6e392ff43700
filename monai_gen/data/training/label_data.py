"""A training set seen as label maps alone, for a model that generates masks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import ndimage, stats

from monai_gen.data.cases import Case
from monai_gen.data.labels.names import describe_labels, ignore_label, label_ids
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError

ABSENT = -1.0


def size_context(sizes: Sequence[float]) -> list[float]:
    """Sizes as the U-Net reads them: centred, and large enough for a short run to learn from."""
    return [30 * (max(size, -0.5) - 0.5) for size in sizes]


@dataclass(frozen=True)
class LabelData(TrainingData):
    """As for MAISI's mask model, the autoencoder reads bit planes and gives a score for each of ``labels``.

    Args:
        sizes: by case, for each of ``size_labels``, the share of training cases in which that label is smaller, or
            -1 if the case lacks it.
        one_piece: the labels that are one connected piece in nine training cases of ten.
    """

    size_labels: Sequence[int] = ()
    sizes: Any = None
    one_piece: Sequence[int] = ()

    @classmethod
    def of(cls, data: TrainingData, size_labels: Sequence[int | str] | None = None) -> "LabelData":
        if not data.labelled:
            raise UserError("A mask model needs training cases with labels.")
        data = replace(data, **{role: [c for c in getattr(data, role) if c.label] for role in ("train", "validation")})  # type: ignore[arg-type]
        foreground = [label for label in data.labels if label and label != ignore_label(data.label_names)]
        chosen = label_ids(size_labels, data.label_names, setting="size_labels") if size_labels else foreground
        if absent := set(chosen) - set(foreground):
            raise UserError(
                f"size_labels has {describe_labels(absent, data.label_names)}, which no training case contains."
            )
        volumes, whole = [], Counter[int]()
        for number, case in enumerate(data.cases):
            mask = case.read_mask()
            volumes.append(np.bincount(mask.array.ravel(), minlength=max(chosen) + 1)[chosen] * np.prod(mask.spacing))
            for label, box in enumerate(ndimage.find_objects(mask.array[0]) if number < len(data.train) else [], 1):
                whole[label] += box is None or ndimage.label(mask.array[0][box] == label, np.ones((3, 3, 3)))[1] == 1
        ranks = [
            np.where(own > 0, stats.percentileofscore(seen[seen > 0], own, kind="mean") / 100, ABSENT).round(3)
            for own, seen in zip(np.transpose(volumes), np.transpose(volumes[: len(data.train)]), strict=True)
        ]
        return cls(
            **{name: getattr(data, name) for name in data.__dataclass_fields__},
            size_labels=chosen,
            sizes={case.name: row for case, row in zip(data.cases, np.transpose(ranks).tolist(), strict=True)},
            one_piece=[label for label in foreground if whole[label] >= 0.9 * len(data.train)],
        )

    @property
    def num_channels(self) -> int:
        return max(len(self.labels) - 1, 1).bit_length()

    def entries(self, case: Case) -> dict[str, Any]:
        return super().entries(case) | {"context": [size_context(self.sizes[case.name])]}

    def network_input(self, case: Case) -> Volume:
        """The bit planes of each voxel's place in ``labels``. A label that training lacks counts as the first."""
        mask = self.network_label(case)
        assert mask is not None
        places = np.zeros(max(*self.labels, int(mask.array.max())) + 1, np.int16)
        places[self.labels] = range(len(self.labels))
        classes = places[mask.array[0]]
        return Volume(
            np.stack([classes >> bit & 1 for bit in range(self.num_channels)]).astype(np.float32), mask.affine
        )

    def with_classes(self, item: dict[str, Any]) -> dict[str, Any]:
        """A patch of bit planes, with the autoencoder's target added as ``classes``."""
        powers = 2 ** torch.arange(self.num_channels).view(-1, 1, 1, 1)
        return item | {"classes": (item["image"].long() * powers).sum(0, keepdim=True)}

    def label_map(self, planes: np.ndarray) -> np.ndarray:
        """(X, Y, Z) labels from bit planes, or from the decoder's scores."""
        if len(planes) == len(self.labels):
            return np.array(self.labels)[planes.argmax(0)]
        return np.array(self.labels)[np.tensordot(2 ** np.arange(len(planes)), planes.astype(int), 1)]

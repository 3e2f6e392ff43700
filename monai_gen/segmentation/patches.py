"""Training patches of image/label pairs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from monai_gen.data.training.keyed_cache import open_tensors
from monai_gen.data.training.patch_drawing import augmented, patch_start
from monai_gen.data.volume import pad_to
from monai_gen.utils.seeding import numpy_generator

_VOLUMES = ("image", "label")
# On each side of a guessed label map, as a share of the extent of its few points.
_ROOM = 0.25


def read_pair(
    path: Path, labels: Sequence[int], size: Sequence[int], rng: np.random.Generator, *, on_label: float = 0.5
) -> dict[str, Tensor]:
    """A random patch's ``image``, and its ``label`` as places in ``labels``. ``on_label`` of them hold a label."""
    box = (*size, 1)[:3]
    with open_tensors(path) as file:
        points = file.read("points").numpy()[:, 1:]
        start = patch_start(file.shape("image")[1:], box, rng, points=points, on_points=on_label)
        image, label = (pad_to(file.read(name, start, box), box) for name in _VOLUMES)
    return _as_classes(image, label, labels, len(size))


def read_with_margin(
    path: Path,
    labels: Sequence[int] | None,
    size: Sequence[int],
    rng: np.random.Generator,
    *,
    on_label: float,
    margin: float,
    empty_slices: bool = True,
) -> dict[str, Tensor]:
    """As ``read_pair``, but a label lies near the middle, and each side has ``margin`` of ``size`` more, or zeros.

    Without ``labels``, the label map is only a guess. The patch's ``label`` is then 1 in a box around it.
    Without ``empty_slices``, a 2D patch is always of a slice that has a label.
    """
    box, more = np.array([*size, 1][:3]), np.array([*(round(margin * length) for length in size), 0][:3])
    with open_tensors(path) as file:
        shape, points = np.array(file.shape("image")[1:]), file.read("points").numpy()[:, 1:]
        start = np.array(patch_start(shape.tolist(), box.tolist(), rng))
        if not empty_slices and len(size) == 2 and len(points):
            start[2] = rng.choice(points)[2]
        if rng.random() < on_label and len(points):
            near = rng.choice(points) - box // 2 + rng.integers(-(box // 4), box // 4 + 1)
            if labels is None and len(size) == 2:
                near[2] = start[2]  # The guess may have missed whole slices.
            start = near.clip(0, np.maximum(shape - box, 0))
        low, high = np.maximum(start - more, 0), np.minimum(start + box + more, shape)
        image, label = (file.read(name, low.tolist(), (high - low).tolist()) for name in _VOLUMES)
    if labels is None:
        label = torch.zeros(label.shape)
        label[0][_box_around(points[:, : len(size)] - low[: len(size)])] = 1
    pads = np.stack([low - start + more, start + box + more - high], axis=1)[::-1].ravel().tolist()
    return _as_classes(F.pad(image, pads), F.pad(label.float(), pads), labels or [0, 1], len(size))


def _box_around(points: np.ndarray) -> tuple[slice, ...]:
    """With room for what a guess has missed. Without points it is everything."""
    if not len(points):
        return ()
    room = np.ceil(_ROOM * np.ptp(points, axis=0)).astype(int) + 1
    return tuple(map(slice, (points.min(0) - room).clip(0), (points.max(0) + room + 1).clip(0)))


def _as_classes(image: Tensor, label: Tensor, labels: Sequence[int], spatial_dims: int) -> dict[str, Tensor]:
    if spatial_dims == 2:
        image, label = image[..., 0], label[..., 0]
    table = torch.zeros(max(*labels, int(label.long().max())) + 1)
    table[list(labels)] = torch.arange(len(labels)).float()
    return {"image": image, "label": table[label.long()]}


class PairPatches(torch.utils.data.Dataset):
    """Patches of each set equally often, half of them over a label. Only the patch is read from disk.

    Args:
        paths: for each set, its safetensors files, with ``image`` and ``label`` packed, and the label's ``points``.
        labels: the label of each class.
        size: of a patch. Two lengths give (C, X, Y) patches of the slices along Z.
    """

    def __init__(
        self, paths: Sequence[Sequence[Path]], labels: Sequence[int], size: Sequence[int], transform: Any, seed: int
    ) -> None:
        self.paths = paths
        self.labels, self.size, self.transform, self.seed = labels, size, transform, seed

    def __len__(self) -> int:
        return len(self.paths) * max(map(len, self.paths))

    def __getitem__(self, key: tuple[int, int]) -> dict[str, Tensor]:
        rng, (place, which) = numpy_generator(self.seed, "pairs", *key), divmod(key[1], len(self.paths))
        item = read_pair(self.paths[which][place % len(self.paths[which])], self.labels, self.size, rng)
        return augmented(item, self.transform, self.seed, *key)

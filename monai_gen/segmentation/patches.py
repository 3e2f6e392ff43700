"""Training patches of image/label pairs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from monai_gen.data.training.packing import packed_shape, unpacked
from monai_gen.data.training.patches import augmented, random_start, start_around
from monai_gen.data.volume import pad_to
from monai_gen.seeding import numpy_generator


def read_pair(
    path: Path, labels: Sequence[int], size: Sequence[int], rng: np.random.Generator, *, on_label: float = 0.5
) -> dict[str, Tensor]:
    """A random patch's ``image``, and its ``label`` as places in ``labels``. ``on_label`` of them hold a label."""
    box = (*size, 1)[:3]
    with safe_open(path, "pt") as file:
        shape, points = packed_shape(file.get_slice, "image")[1:], file.get_tensor("points").numpy()
        start = random_start(shape, box, rng)
        if rng.random() < on_label and len(points):
            start = start_around(rng.choice(points)[1:], shape, box, rng)
        image, label = (pad_to(unpacked(file.get_slice, name, start, box), box) for name in ("image", "label"))
    if len(size) == 2:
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

"""Training patches of image/label pairs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from monai_gen.data.training.packing import packed_shape, unpacked
from monai_gen.data.training.patches import augmented, random_start, start_around
from monai_gen.data.volume import pad_to
from monai_gen.seeding import numpy_generator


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
        size = (*self.size, 1)[:3]
        with safe_open(self.paths[which][place % len(self.paths[which])], "pt") as file:
            shape = packed_shape(file.get_slice, "image")[1:]
            start = random_start(shape, size, rng)
            if rng.random() < 0.5:
                start = start_around(rng.choice(file.get_tensor("points").numpy())[1:], shape, size, rng)
            image, label = (pad_to(unpacked(file.get_slice, name, start, size), size) for name in ("image", "label"))
        if len(self.size) == 2:
            image, label = image[..., 0], label[..., 0]
        table = torch.zeros(max(*self.labels, int(label.max())) + 1)
        table[list(self.labels)] = torch.arange(len(self.labels)).float()
        return augmented({"image": image, "label": table[label.long()]}, self.transform, self.seed, *key)

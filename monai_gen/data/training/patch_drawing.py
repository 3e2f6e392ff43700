"""What every dataset of patches shares: where a patch starts, and how its random numbers are seeded."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from monai.transforms import Randomizable
from monai.utils import convert_to_tensor
from torch import Tensor
from torch.utils.data import Dataset

from monai_gen.utils.seeding import derive_seed, numpy_generator

Item = dict[str, Any]
Transform = Callable[[Item], Item] | None


def patch_start(
    shape: Sequence[int],
    size: Sequence[int],
    rng: np.random.Generator,
    *,
    points: np.ndarray | None = None,
    on_points: float = 0.5,
) -> list[int]:
    """A random patch's first voxel. The share ``on_points`` of the patches hold one of the (N, 3) ``points``."""
    last = np.maximum(np.subtract(shape, size), 0)
    # Uniform starts would seldom show a volume's rim, so starts beyond it are drawn too, and moved inside.
    beyond = np.minimum(last, size) // 2
    start = np.clip(rng.integers(-beyond, last + beyond + 1), 0, last)
    if points is not None and rng.random() < on_points and len(points):
        point = rng.choice(points)
        start = rng.integers(np.clip(point - size + 1, 0, last), np.minimum(point, last) + 1)
    return start.tolist()


def augmented(item: Item, transform: Transform, *key: object) -> Item:
    """The item after a MONAI transform that ``key`` seeds, with plain tensors."""
    if transform is None:
        return item
    if isinstance(transform, Randomizable):
        transform.set_random_state(derive_seed(*key) % 2**32)
    return {name: convert_to_tensor(x) if isinstance(x, Tensor) else x for name, x in transform(item).items()}


class SeededPatches(Dataset):
    """One patch for each of ``names`` in each epoch. An item is a pure function of (seed, epoch, name).

    It is indexed by a name's position, or by (epoch, position). A subclass only says how a patch is drawn.
    """

    def __init__(self, names: Sequence[str], transform: Transform, seed: int) -> None:
        self.names, self.transform, self.seed = list(names), transform, seed

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, key: int | tuple[int, int]) -> Item:
        epoch, index = key if isinstance(key, tuple) else (0, key)
        name = self.names[index]
        item = self._draw(epoch, index, numpy_generator(self.seed, "patch", epoch, name))
        return {**augmented(item, self.transform, self.seed, "transform", epoch, name), "case": name}

    def _draw(self, epoch: int, index: int, rng: np.random.Generator) -> Item:
        raise NotImplementedError

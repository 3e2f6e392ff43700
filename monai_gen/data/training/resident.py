"""Latents and label maps that stay on the device, where patches are cut from them. Batches are the same either way."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_gen.data.cases import Case
from monai_gen.data.training.cache import LatentCache
from monai_gen.data.training.keyed_cache import open_tensors
from monai_gen.data.training.patch_drawing import Item
from monai_gen.data.training.patches import LatentPatches, Patch, padded
from monai_gen.data.volume import pad_to
from monai_gen.utils.device_memory import default_device_memory_gb
from monai_gen.utils.devices import send
from monai_gen.utils.host_copies import with_host_copy

_SHARE_OF_MEMORY = 0.1
# Called with a file's path, a tensor's name, and a box's start and size.
_Read = Callable[[str, str, Sequence[int], Sequence[int]], Tensor]


class _Outlines(LatentPatches):
    """The same draws, for loader workers. ``image`` is the posterior's noise, and ``label`` whether the body goes."""

    def __init__(self, patches: LatentPatches, shapes: dict[str, list[int]]) -> None:
        vars(self).update(vars(patches), shapes=shapes)

    def _latent(self, cache: LatentCache, case: Case, start: list, size: list, rng: np.random.Generator) -> Item:
        channels, *shape = vars(self)["shapes"][path := str(cache.path(case))]
        noise = rng.standard_normal((channels, *np.minimum(size, np.subtract(shape, start))), np.float32)
        return padded(torch.from_numpy(noise), size) | {"file": path, "box": torch.tensor([start, size])}

    def _label(self, cache: LatentCache, patch: Patch) -> Tensor:
        return torch.tensor(self._drops_body(patch))


class ResidentLatents:
    """Holds all that ``patches`` reads. A loader draws from ``outlines``, and hands each batch to ``complete``."""

    def __init__(self, patches: LatentPatches, shapes: dict[str, list[int]], device: torch.device) -> None:
        self.patches, self.outlines, self.device, self._files = (
            patches,
            _Outlines(patches, shapes),
            device,
            _files(patches),
        )
        names = ("mean", "deviation", "label") if patches.labelled else ("mean", "deviation")
        self._tensors = {(file, name): self._from_disk(file, name).to(device) for file in shapes for name in names}

    @classmethod
    def where_they_fit(cls, patches: Any, device: torch.device) -> "ResidentLatents | None":
        """None if they take over a tenth of the spare memory, or if any code needs to see an item on the host."""
        if type(patches) is not LatentPatches or patches.extras or patches.transform is not None:
            return None
        room, shapes = _SHARE_OF_MEMORY * default_device_memory_gb(device) * 2**30, {}
        for path, (cache, case) in _files(patches).items():
            with open_tensors(cache.path(case)) as file:
                shapes[path] = file.shape("mean")
                room -= 2 * torch.float32.itemsize * np.prod(shapes[path])
                room -= (
                    patches.label_type.itemsize * np.prod(file.shape("label")) if patches.labelled and case.label else 0
                )
            if room < 0:
                return None
        return cls(patches, shapes, device)

    def _from_disk(self, file: str, name: str, start: Sequence[int] = (), size: Sequence[int] = ()) -> Tensor:
        cache, case = self._files[file]
        values = torch.zeros(1, 1, 1, 1) if name == "label" and not case.label else cache.read(case, name, start, size)
        return values.to(self.patches.label_type) if name == "label" else values

    def _from_device(self, file: str, name: str, start: Sequence[int], size: Sequence[int]) -> Tensor:
        if name == "label" and not self._files[file][1].label:
            return self._tensors[file, name]  # One voxel of background, which padding repeats.
        return self._tensors[file, name][:, *map(slice, start, np.add(start, size).tolist())]

    def complete(self, batch: dict[str, Any]) -> dict[str, Any]:
        files, boxes, noise = batch.pop("file"), batch.pop("box").numpy(), send(batch["image"], self.device)
        drops_body, is_flat, shape = batch.get("label"), noise.ndim == 4, boxes[:, 1].max(0)

        def cut(read: _Read, name: str, factors: Any = 1) -> Tensor:
            parts = (read(file, name, *(box * factors).tolist()) for file, box in zip(files, boxes, strict=True))
            stacked = torch.stack([pad_to(part, (shape * factors).tolist()) for part in parts])
            return stacked[..., 0] if is_flat else stacked

        def labels(read: _Read) -> Tensor:
            label, body = cut(read, "label", self.patches.factors), self.patches.cache.body_label
            for row in np.flatnonzero(np.asarray(drops_body)).tolist():
                label[row].masked_fill_(label[row].eq(body or 0), 0)
            return label

        batch["image"] = cut(self._from_device, "mean") + cut(self._from_device, "deviation") * noise
        if self.patches.labelled:
            batch["label"] = with_host_copy(labels(self._from_device), lambda: labels(self._from_disk))
        return batch


def _files(patches: LatentPatches) -> dict[str, tuple[LatentCache, Case]]:
    cache = patches.cache
    return {
        str(own.path(case)): (own, case)
        for case in patches.cases
        for own in (cache, *(cache.copies_of(case) if patches.augmented_share else ()))
    }

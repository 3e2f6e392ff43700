"""Datasets over a teacher's cached samples. An item is a pure function of (seed, epoch, request)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from monai_gen.data.training.packing import packed_shape, unpacked
from monai_gen.data.training.patches import Item, random_start
from monai_gen.data.volume import Volume, round_up
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.trajectories import TrajectoryCache
from monai_gen.seeding import numpy_generator

_CUT_MARGIN = 2  # latent voxels


def _not_loaded() -> Volume:
    raise RuntimeError("A cached sample has its own label map.")


class _TaughtPatches(Dataset):
    """Indexed by a request's position, or by (epoch, position).

    Args:
        patch_size: in latent voxels, or None for whole samples.
        stride: what every latent axis must be a multiple of.
    """

    def __init__(
        self,
        cache: TrajectoryCache,
        requests: Sequence[SampleRequest],
        *,
        patch_size: Sequence[int] | None = None,
        stride: int = 1,
        seed: int = 0,
    ) -> None:
        self.cache, self.seed = cache, seed
        # Without their closures, which workers that are spawned could not be sent.
        self.requests = [
            replace(SampleRequest(own.case, own.index, _not_loaded), digest=own.digest) for own in requests
        ]
        self.patch_size = None if patch_size is None else round_up(patch_size, stride)

    def __len__(self) -> int:
        return len(self.requests)

    def __getitem__(self, key: int | tuple[int, int]) -> Item:
        epoch, index = key if isinstance(key, tuple) else (0, key)
        request = self.requests[index]
        with self.cache.open(request) as file:
            shape = np.array(file.get_slice("positions").get_shape()[2:])
            factors = packed_shape(file.get_slice, "label")[1:] // shape
            size = np.minimum(self.patch_size or shape, shape)
            rng = numpy_generator(self.seed, "patch", epoch, request.name)
            start = np.array(random_start(shape.tolist(), size.tolist(), rng), dtype=int)
            box = [slice(int(low), int(low + length)) for low, length in zip(start, size, strict=True)]
            item = self._read(request, file, box, (start * factors).tolist(), (size * factors).tolist())
        return {"valid": torch.ones_like(item["image"][:1]), "case": request.name} | item

    def _read(self, request: SampleRequest, file: Any, box: list[slice], corner: list[int], extent: list[int]) -> Item:
        """``box`` is in latent voxels, and ``corner`` and ``extent`` are the same in the image's."""
        raise NotImplementedError


class TrajectoryPatches(_TaughtPatches):
    """The teacher's latent as ``image``, ``positions`` (calls * C, x, y, z) where each of the student's calls starts,
    and all that the conditioners read."""

    def _read(self, request: SampleRequest, file: Any, box: list[slice], corner: list[int], extent: list[int]) -> Item:
        names = (name for name in file.keys() if name.startswith("batch/"))  # noqa: SIM118
        item: Item = {name.removeprefix("batch/"): file.get_tensor(name) for name in names}
        if "position" in item:
            item["position"] = item["position"][:, *box]
        positions = file.get_slice("positions")[:, :, *box].float()
        item |= {"image": positions[-1], "positions": positions[:-1].flatten(0, 1)}
        item |= {
            "label": unpacked(file.get_slice, "label", corner, extent),
            "fields": self.cache.facts(request)["fields"],
        }
        return item | {"latent_shape": torch.tensor(positions.shape[2:])}


class DecodedPatches(_TaughtPatches):
    """The teacher's normalised ``latent``, and as ``image`` that part of its decoder's image of the whole latent.

    ``valid`` is 0 beside the faces where the patch was cut out. The image there depends on latent that the patch lacks,
    and a decoder that was scored on it would take a volume's real faces for cuts.
    """

    def _read(self, request: SampleRequest, file: Any, box: list[slice], corner: list[int], extent: list[int]) -> Item:
        with self.cache.open(request, image=True) as decoded:
            image = unpacked(decoded.get_slice, "image", corner, extent).float()
        positions, valid = file.get_slice("positions"), torch.zeros_like(image[:1])
        valid[:, *map(_away_from_cuts, box, positions.get_shape()[2:], extent)] = 1
        return {"image": image, "latent": positions[:, :, *box][-1].float(), "valid": valid}


def _away_from_cuts(part: slice, whole: int, extent: int) -> slice:
    """Of the ``extent`` image voxels that ``part`` of a latent axis decodes to."""
    length = part.stop - part.start
    margin = min(_CUT_MARGIN, length // 4) * extent // length
    return slice(margin * (part.start > 0), extent - margin * (part.stop < whole))

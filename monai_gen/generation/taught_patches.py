"""Datasets over a teacher's cached samples. An item is a pure function of (seed, epoch, request)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from monai_gen.data.training.buckets import bucketed
from monai_gen.data.training.keyed_cache import TensorFile, open_tensors
from monai_gen.data.training.patch_drawing import Item, SeededPatches, patch_start
from monai_gen.data.volume import Volume, pad_to, round_up
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.trajectories import TrajectoryCache

_CUT_MARGIN = 2  # latent voxels


def _not_loaded() -> Volume:
    raise RuntimeError("A cached sample has its own label map.")


class _Box(NamedTuple):
    start: list[int]
    size: list[int]


class _TaughtPatches(SeededPatches):
    """The same random box of a teacher's latents and of their volumes at full resolution.

    Args:
        patch_size: in latent voxels, or None for whole samples.
        stride: what every latent axis must be a multiple of.
        few_shapes: pad the items to three shapes, as a compiled network needs.
    """

    def __init__(
        self,
        cache: TrajectoryCache,
        requests: Sequence[SampleRequest],
        *,
        patch_size: Sequence[int] | None = None,
        stride: int = 1,
        seed: int = 0,
        few_shapes: bool = False,
    ) -> None:
        super().__init__([request.name for request in requests], None, seed)
        self.cache = cache
        # Without their closures, which workers that are spawned could not be sent.
        self.requests = [
            replace(SampleRequest(own.case, own.index, _not_loaded), digest=own.digest) for own in requests
        ]
        self.patch_size = None if patch_size is None else round_up(patch_size, stride)
        self._buckets = bucketed(list(map(self._size, self.requests))) if few_shapes and requests else []

    def _size(self, request: SampleRequest) -> list[int]:
        with open_tensors(self.cache.path(request)) as file:
            shape = file.shape("positions")[2:]
        return np.minimum(self.patch_size or shape, shape).tolist()

    def _draw(self, epoch: int, index: int, rng: np.random.Generator) -> Item:
        request = self.requests[index]
        size = self._size(request)
        with open_tensors(self.cache.path(request)) as file:
            shape = file.shape("positions")[2:]
            latent = _Box(patch_start(shape, size, rng), size)
            full = _Box(*(np.floor_divide(file.shape("label")[1:], shape) * latent).tolist())
            item = self._read(request, file, latent, full)
        item = {"valid": torch.ones_like(item["image"][:1])} | item
        for key, value in item.items() if self._buckets else ():
            if isinstance(value, torch.Tensor) and value.ndim == 4:
                grown = np.floor_divide(value.shape[1:], size) * self._buckets[index]
                item[key] = pad_to(value, grown.tolist(), repeat_edge=key != "valid")
        return item

    def _read(self, request: SampleRequest, file: TensorFile, latent: _Box, full: _Box) -> Item:
        """``latent`` is the patch in latent voxels, and ``full`` in the image's."""
        raise NotImplementedError


class TrajectoryPatches(_TaughtPatches):
    """The teacher's latent as ``image``, ``positions`` (calls * C, x, y, z) where each of the student's calls starts,
    and all that the conditioners read."""

    def _read(self, request: SampleRequest, file: TensorFile, latent: _Box, full: _Box) -> Item:
        item: Item = {name.removeprefix("batch/"): file.read(name) for name in file.names if name.startswith("batch/")}
        if "position" in item:
            item["position"] = file.read("batch/position", *latent)
        positions = file.read("positions", *latent).float()
        return item | {
            "image": positions[-1],
            "positions": positions[:-1].flatten(0, 1),
            "label": file.read("label", *full),
            "fields": self.cache.facts(request)["fields"],
            "latent_shape": torch.tensor(latent.size),
        }


class DecodedPatches(_TaughtPatches):
    """The teacher's normalised ``latent``, and as ``image`` that part of its decoder's image of the whole latent.

    ``valid`` is 0 beside the faces where the patch was cut out. The image there depends on latent that the patch lacks,
    and a decoder that was scored on it would take a volume's real faces for cuts.
    """

    def _read(self, request: SampleRequest, file: TensorFile, latent: _Box, full: _Box) -> Item:
        image = self.cache.images.read(request, "image", *full).float()
        valid = torch.zeros_like(image[:1])
        valid[:, *map(_away_from_cuts, *latent, file.shape("positions")[2:], full.size)] = 1
        return {"image": image, "latent": file.read("positions", *latent)[-1].float(), "valid": valid}


def _away_from_cuts(start: int, length: int, whole: int, extent: int) -> slice:
    """Of the ``extent`` image voxels that a part of a latent axis decodes to."""
    margin = min(_CUT_MARGIN, length // 4) * extent // length
    return slice(margin * (start > 0), extent - margin * (start + length < whole))

"""A teacher's way from noise to a latent, seen at its student's noise levels, and the cache that keeps it."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from monai_gen.data.training.keyed_cache import KeyedCache, open_tensors
from monai_gen.data.training.packing import packed
from monai_gen.data.volume import Volume
from monai_gen.diffusion.student import StudentProcess
from monai_gen.errors import UserError
from monai_gen.generation.requests import SampleRequest
from monai_gen.generation.synthesis import Synthesizer
from monai_gen.inferers.sampler import Sampler
from monai_gen.networks import Guided
from monai_gen.utils.files import content_checksum
from monai_gen.weights.manifest import Manifest

# Part of the cache's name. Raise it when what a file holds changes.
_LAYOUT = 1


def trajectory(
    inferer: Callable[..., Tensor], noise: Tensor, denoiser: Guided, conditions: Any, taus: Sequence[float]
) -> Tensor:
    """(B, len(taus), C, ...): the inferer's positions on the solvers' straight flow, at ``taus`` that fall to 0.

    Between two of its calls the way is taken as straight, so the inferer keeps its own timesteps and its own result.
    """
    found: list[Tensor] = []
    last: list[tuple[float, Tensor]] = []

    def visit(tau: float, position: Tensor) -> None:
        before, start = last.pop() if last else (tau, position)
        for wanted in (own for own in taus[len(found) :] if own >= tau):
            found.append(torch.lerp(position, start, min((wanted - tau) / (before - tau), 1) if before > tau else 0))
        last.append((tau, position))

    def on_call(_module: Any, arguments: tuple) -> None:
        alpha, sigma = (float(value[0]) for value in denoiser.process.mixture(arguments[1]))
        visit(sigma / (alpha + sigma), arguments[0].float() / (alpha + sigma))

    with denoiser.register_forward_pre_hook(on_call):
        visit(0.0, inferer(noise, denoiser, conditions).float())
    return torch.stack(found, dim=1)


class TrajectoryRecorder(Synthesizer):
    """Samples as ``Synthesizer`` does, and keeps the way and the networks' batch in place of an image."""

    def __init__(self, *, taus: Sequence[float], inferer: Callable[..., Tensor], **options: Any) -> None:
        super().__init__(inferer=partial(trajectory, inferer, taus=taus), **options)

    def record(self, mask: Volume, **options: Any) -> tuple[dict[str, Any], Tensor]:
        """The batch of one sample, and its (len(taus), C, x, y, z) positions. ``options`` are a call's."""
        batch, noise = self._start(mask, **options)
        return batch, self._latent(batch, noise)[0].cpu()


def sampling_protocol(inferer: Any, guidance: Mapping[str, float]) -> list[Any]:
    """Plain values that change when the way of sampling does."""
    plain = (int, float, str, list, tuple, Tensor)
    own = {key: str(value) for key, value in getattr(inferer, "__dict__", {}).items() if isinstance(value, plain)}
    if isinstance(inferer, Sampler):
        own["reuse_interval"] = "2"  # A former argument, which is part of the names of stored caches.
    return [type(inferer).__name__, own, dict(guidance)]


class _RequestCache(KeyedCache[SampleRequest]):
    def _stem(self, key: SampleRequest) -> str:
        regions = {name: value for name, value in key.case.fields.items() if name.endswith("_region_index")}
        return f"{key.name}-{content_checksum(key.digest, key.case.modality, regions)[:12]}"


class _ImageCache(_RequestCache):
    def _stem(self, key: SampleRequest) -> str:
        return f"{super()._stem(key)}-image"

    def write(self, request: SampleRequest, image: Tensor) -> None:
        """``image`` is (C, X, Y, Z), as the teacher's decoder gives it."""
        self._write(request, packed("image", _halved(image, request).numpy()))


class TrajectoryCache(_RequestCache):
    """A file for each request, with ``positions``, ``label`` and the rest of its batch. Some are in ``images`` too.

    The keyword arguments are all that shapes a trajectory. With others, the cache is in another folder.
    """

    def __init__(
        self,
        folder: Path | str,
        *,
        teacher: Manifest,
        inferer: Callable[..., Tensor],
        process: StudentProcess,
        modality: str | None = None,
        seed: int = 0,
    ) -> None:
        sampling = sampling_protocol(inferer, process.guidance), process.call_timesteps, modality, seed
        weights = {part: stored.sha256 for part, stored in teacher.networks.items()}
        super().__init__(folder, _LAYOUT, weights, sampling)
        self.images = _ImageCache(folder, _LAYOUT, weights, sampling)

    def facts(self, request: SampleRequest) -> dict[str, Any]:
        """The sample's ``modality``, ``fields``, and the ``shape`` and ``spacing`` that the teacher worked at."""
        with open_tensors(self.path(request)) as file:
            return json.loads(file.metadata["facts"])

    def write(self, request: SampleRequest, batch: Mapping[str, Any], positions: Tensor, **facts: Any) -> None:
        tensors = {f"batch/{key}": x[0] for key, x in batch.items() if key not in ("label", "fields")}
        tensors |= packed("label", batch["label"][0].numpy()) | {"positions": _halved(positions, request)}
        self._write(request, tensors, facts=json.dumps(facts | {"fields": request.fields}))

    def latent(self, request: SampleRequest) -> Tensor:
        """(C, x, y, z), normalised: where the trajectory ends."""
        return self.read(request, "positions")[-1].float()


def _halved(values: Tensor, request: SampleRequest) -> Tensor:
    if not (values := values.half().contiguous()).isfinite().all():
        raise UserError(f"The teacher's {request.name} is not finite. Use --precision fp32, or lower the guidance.")
    return values

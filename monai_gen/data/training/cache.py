"""Normalised scans and latents on disk, in files from which a patch can be read alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from monai_gen.data.cases import Case
from monai_gen.data.labels.landmarks import label_points
from monai_gen.data.slices import Factor
from monai_gen.data.training.augmentation import CODE_LENGTH, AugmentedCopies
from monai_gen.data.training.dataset import TrainingData
from monai_gen.data.training.keyed_cache import KeyedCache
from monai_gen.data.training.packing import packed, rounded
from monai_gen.errors import UserError
from monai_gen.utils.files import content_checksum

# Half a HU in the default window.
_RESAMPLED_STEP = 2**-12


class _CaseCache(KeyedCache[Case]):
    """A file for each case of a training set."""

    def __init__(self, folder: Path | str, data: TrainingData, *maker: object) -> None:
        super().__init__(folder, data.intensity.model_dump(), *maker)
        self.data = data

    def _stem(self, key: Case) -> str:
        return f"{key.name}-{self.data.facts[key.name].digest[:12]}"


class ScanCache(_CaseCache):
    """Scans in RAS and about 0-1, under the key ``image``. Each is packed when it is first needed."""

    _version = 2

    def prepare(self, case: Case) -> None:
        if not case.images:
            raise UserError(f"{case.latent} is a latent, and an autoencoder trains on scans. Leave that stage out.")
        if not self.has(case):
            self._write(case, {"image": torch.from_numpy(self.data.network_input(case).array)})

    def _write(self, key: Case, tensors: Mapping[str, Tensor], **metadata: str) -> None:
        # Interpolation fills every bit of a value, which would triple the file.
        resampled = self.data.grid.spacing and self.data.facts[key.name].is_regridded
        content: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            if tensor.ndim != 4:
                content[name] = tensor
                continue
            array = tensor.numpy()
            array = rounded(array, _RESAMPLED_STEP) if resampled and tensor.is_floating_point() else array
            content |= packed(name, array, spatial_dims=self.data.spatial_dims)
        super()._write(key, content, **metadata)


class LatentCache(_CaseCache):
    """Each case's posterior ``mean`` and ``deviation``, unscaled, with its ``label`` at full resolution.

    Args:
        autoencoder: the identity of the weights that make the latents.
        factor: image voxels for each latent voxel, along an axis or along each.
        augmentation: gives each training scan copies, which ``copies`` holds: a cache for each number.
        body_label: what the label maps of CT get inside the body, where they have background.
    """

    _version = 1

    def __init__(
        self,
        folder: Path,
        data: TrainingData,
        *,
        autoencoder: str,
        factor: Factor,
        augmentation: AugmentedCopies | None = None,
        body_label: int | None = None,
    ) -> None:
        maker = [autoencoder, *([] if body_label is None else [body_label])]
        super().__init__(folder, data, *maker)
        self.factor, self.augmentation, self.body_label = factor, augmentation, body_label
        self.copies = [
            LatentCache(folder, data, autoencoder=content_checksum(*maker, own), factor=factor)
            for own in (augmentation.identities(data) if augmentation else ())
        ]
        self._augmented = {case.name for case in data.train if case.latent is None}

    def copies_of(self, case: Case) -> list["LatentCache"]:
        """Held-out cases have none, and neither have those that are given as latents."""
        return self.copies if case.name in self._augmented else []

    def draw_copy(self, case: Case, rng: np.random.Generator, share: float) -> tuple["LatentCache", dict[str, Tensor]]:
        """A random copy's cache in ``share`` of the draws, or else this one, and the entry that tells the networks."""
        if not (self.augmentation and self.copies and share):
            return self, {}
        if not (copies := self.copies_of(case)) or rng.random() >= share:
            return self, {"augmentation": torch.zeros(CODE_LENGTH)}
        number = int(rng.integers(len(copies)))
        return copies[number], {"augmentation": torch.from_numpy(self.augmentation.code(self.data, case, number))}

    def is_complete(self, case: Case) -> bool:
        return all(cache.has(case) for cache in (self, *self.copies_of(case)))

    def write(self, case: Case, mean: Tensor, deviation: Tensor, label: np.ndarray | None) -> None:
        """``mean`` and ``deviation`` are (C, x, y, z); ``label`` is (1, X, Y, Z)."""
        if not (mean.isfinite().all() and deviation.isfinite().all()):
            raise UserError(f"The latent of {case.files[0]} is not finite. Use --precision fp32, or train again.")
        tensors = {"mean": mean, "deviation": deviation, "moments": moments_of(mean, deviation)}
        if self.factor == 1 and not deviation.any():  # Its zeros would be as large as the scan.
            tensors |= packed("deviation", tensors.pop("deviation").numpy(), spatial_dims=self.data.spatial_dims)
        if label is not None:
            tensors |= {"label": torch.from_numpy(label), "points": label_points(label[0], case.name)}
        self._write(case, tensors)

    def require(self, cases: Sequence[Case]) -> None:
        if missing := [case.name for case in cases if not self.is_complete(case)]:
            raise UserError(
                f"{len(missing)} case(s), such as {missing[0]}, have no latent from this autoencoder and intensity "
                "rule. Run encode.yaml with the same data and output_dir."
            )

    def statistics(self) -> tuple[list[float], list[float]]:
        """Each channel's mean, and one over its deviation, for posterior draws of all the training cases."""
        return statistics_of([self.read(case, "moments") for case in self.data.train])


def moments_of(mean: Tensor, deviation: Tensor) -> Tensor:
    """The count, the sum and the sum of squares, by channel, for draws from a (C, ...) posterior."""
    flat = mean.double().flatten(1)
    squares = (flat.square() + deviation.double().flatten(1).square()).sum(1)
    return torch.stack([torch.full_like(squares, flat.shape[1]), flat.sum(1), squares])


def statistics_of(moments: Sequence[Tensor]) -> tuple[list[float], list[float]]:
    """Each channel's mean, and one over its deviation."""
    count, total, squares = torch.stack(list(moments)).sum(0)
    mean = total / count
    return mean.tolist(), (squares / count - mean.square()).clamp(min=1e-12).rsqrt().tolist()

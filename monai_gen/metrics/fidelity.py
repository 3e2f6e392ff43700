"""How close one volume is to another. Images are (B, C, X, Y, Z) with a data range of 1.

Each measure takes a slab at a time, so its memory grows with neither the volume nor its labels.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_gen.losses.masked import masked_mean

_SSIM_WINDOW = 7
_SSIM_SIGMA = 1.5
_SLAB_VOXELS = 2**22


def _slabs(shape: Sequence[int], overlap: int = 0) -> Iterator[slice]:
    """Along the first axis. Each reaches ``overlap`` planes into the next."""
    planes = max(_SLAB_VOXELS // math.prod(shape[1:]), overlap, 1)
    return (slice(low, low + planes + overlap) for low in range(0, shape[0] - overlap, planes))


def _pooled(parts: Iterable[tuple[Tensor, Tensor | None]]) -> Tensor:
    """Each sample's mean over slabs of values, where their masks are 1."""
    means, weights = [], []
    for values, valid in parts:
        means.append(masked_mean(values, valid))
        weights.append(
            torch.full_like(means[-1], values.shape[2]) if valid is None else valid.flatten(1).float().sum(1)
        )
    if len(means) == 1:
        return means[0]
    return (torch.stack(means) * torch.stack(weights)).sum(0) / torch.stack(weights).sum(0).clamp(min=1)


def _decibels(error: Tensor) -> Tensor:
    return -10 * torch.log10(error.clamp(min=1e-12))


def psnr(prediction: Tensor, target: Tensor, valid: Tensor | None = None) -> Tensor:
    """Each sample's PSNR in dB, over the voxels where ``valid`` is 1."""
    parts = (
        ((prediction[:, :, slab] - target[:, :, slab]).square(), None if valid is None else valid[:, :, slab])
        for slab in _slabs(target.shape[2:])
    )
    return _decibels(_pooled(parts))


def _window(shape: Sequence[int], spatial_dims: int) -> list[int]:
    return [min(_SSIM_WINDOW, size) if axis < spatial_dims else 1 for axis, size in enumerate(shape)]


def _local_mean(volume: Tensor, window: Sequence[int]) -> Tensor:
    # An axis at a time. MONAI's SSIM gives the same values with a dense kernel, at 16 times the work.
    for axis, size in enumerate(window, start=2):
        weights = torch.softmax(-0.5 * ((torch.arange(size) - (size - 1) / 2) / _SSIM_SIGMA) ** 2, 0).tolist()
        length = volume.shape[axis] - size + 1
        total = volume.narrow(axis, 0, length) * weights[0]
        for offset in range(1, size):
            total.add_(volume.narrow(axis, offset, length), alpha=weights[offset])
        volume = total
    return volume


def _ssim_map(x: Tensor, y: Tensor, window: Sequence[int]) -> Tensor:
    x, y = x.float(), y.float()
    mean_x, mean_y = _local_mean(x, window), _local_mean(y, window)
    product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
    covariance, variances = _local_mean(x * y, window) - product, _local_mean(x * x + y * y, window) - squares
    return (2 * covariance + 0.03**2) / (variances + 0.03**2) * (2 * product + 0.01**2) / (squares + 0.01**2)


def ssim(prediction: Tensor, target: Tensor, valid: Tensor | None = None, *, spatial_dims: int = 3) -> Tensor:
    """Each sample's mean SSIM in Gaussian windows of 7 voxels, over the windows that lie wholly in ``valid``.

    Pictures may be (B, C, X, Y). With ``spatial_dims=2``, a window lies within one slice of a stack.
    """
    window = _window(target.shape[2:], spatial_dims)
    pool = F.max_pool3d if len(window) == 3 else F.max_pool2d
    return _pooled(
        (
            _ssim_map(prediction[:, :, slab], target[:, :, slab], window),
            None if valid is None else -pool(-valid[:, :, slab], window, stride=1),
        )
        for slab in _slabs(target.shape[2:], window[0] - 1)
    )


def _tally(label: Tensor, length: int, values: Tensor | None = None) -> Tensor:
    """For each label below ``length``, its voxels or the sum of their ``values``."""
    weights = None if values is None else values.flatten().cpu().double()
    return torch.bincount(label.flatten().cpu().int(), weights, length)[:length]


def fidelity_by_label(
    prediction: Tensor, target: Tensor, label: Tensor | None, *, spatial_dims: int = 3
) -> dict[str, float]:
    """``psnr`` and ``ssim`` of one (C, X, Y, Z) image, and ``psnr_N`` and ``ssim_N`` inside each (X, Y, Z) label."""
    shape = target.shape[1:]
    window, length = _window(shape, spatial_dims), 1 if label is None else int(label.max()) + 1
    label = torch.zeros((), dtype=torch.uint8).expand(shape) if label is None else label
    errors, voxels, similarities, windows = sums = torch.zeros(4, length, dtype=torch.float64)
    for slab in _slabs(shape, window[0] - 1):
        x, y, own = prediction[:, slab], target[:, slab], label[slab]
        new = slice(window[0] - 1 if slab.start else 0, None)
        error, similarity = (x[:, new] - y[:, new]).square().mean(0), _ssim_map(x[None], y[None], window)[0].mean(0)
        centres = own[*(slice(size // 2, size // 2 + n) for size, n in zip(window, similarity.shape, strict=True))]
        pairs = (own[new], error), (own[new], None), (centres, similarity), (centres, None)
        sums += torch.stack([_tally(places, length, values) for places, values in pairs])
    scores = {"psnr": _decibels(errors.sum() / voxels.sum()), "ssim": similarities.sum() / windows.sum()}
    for value in (voxels[1:].nonzero()[:, 0] + 1).tolist():
        scores[f"psnr_{value}"] = _decibels(errors[value] / voxels[value])
        if windows[value]:
            scores[f"ssim_{value}"] = similarities[value] / windows[value]
    return {key: float(score) for key, score in scores.items()}


def dice(predicted: Tensor, label: Tensor, labels: Iterable[int] | None = None) -> float:
    """The mean Dice of two label maps, over those of ``labels`` that ``label`` has; NaN if it has none."""
    length = int(label.max()) + 1
    found, wanted, shared = counts = torch.zeros(3, length, dtype=torch.int64)
    for slab in _slabs(label.shape):
        own, true = predicted[slab].cpu().int(), label[slab].cpu().int()
        counts += torch.stack([_tally(places, length) for places in (own, true, true * (own == true))])
    chosen = [int(n) for n in (range(length) if labels is None else labels) if 0 < n < length and wanted[int(n)]]
    return float((2 * shared[chosen] / (found + wanted)[chosen]).mean()) if chosen else math.nan

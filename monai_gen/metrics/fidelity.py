"""How close one volume is to another. Images are (B, C, X, Y, Z) with a data range of 1."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from monai_gen.losses import masked_mean

_SSIM_WINDOW = 7
_SSIM_SIGMA = 1.5


def psnr(prediction: Tensor, target: Tensor, valid: Tensor | None = None) -> Tensor:
    """Each sample's PSNR in dB, over the voxels where ``valid`` is 1."""
    return -10 * torch.log10(masked_mean((prediction - target).square(), valid).clamp(min=1e-12))


def _window(volume: Tensor) -> list[int]:
    return [min(_SSIM_WINDOW, size) for size in volume.shape[2:]]


def _local_mean(volume: Tensor) -> Tensor:
    # An axis at a time. MONAI's SSIM gives the same values with a dense kernel, at 16 times the work.
    for axis, size in enumerate(_window(volume), start=2):
        weights = torch.softmax(-0.5 * ((torch.arange(size) - (size - 1) / 2) / _SSIM_SIGMA) ** 2, 0).tolist()
        length = volume.shape[axis] - size + 1
        total = volume.narrow(axis, 0, length) * weights[0]
        for offset in range(1, size):
            total.add_(volume.narrow(axis, offset, length), alpha=weights[offset])
        volume = total
    return volume


def _ssim_map(x: Tensor, y: Tensor) -> Tensor:
    x, y = x.float(), y.float()
    mean_x, mean_y = _local_mean(x), _local_mean(y)
    product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
    contrast = (2 * (_local_mean(x * y) - product) + 0.03**2) / (_local_mean(x * x + y * y) - squares + 0.03**2)
    return contrast * (2 * product + 0.01**2) / (squares + 0.01**2)


def ssim(prediction: Tensor, target: Tensor, valid: Tensor | None = None) -> Tensor:
    """Each sample's mean SSIM in Gaussian windows of 7 voxels, over the windows that lie wholly in ``valid``."""
    inside = None if valid is None else -F.max_pool3d(-valid, _window(target), stride=1)
    return masked_mean(_ssim_map(prediction, target), inside)


def fidelity_by_label(prediction: Tensor, target: Tensor, label: Tensor | None) -> dict[str, float]:
    """``psnr`` and ``ssim`` of one (C, X, Y, Z) image, and ``psnr_N`` and ``ssim_N`` inside each (X, Y, Z) label."""
    errors, similarity = (prediction - target).square().mean(0), _ssim_map(prediction[None], target[None])[0].mean(0)
    scores = {"psnr": float(psnr(prediction[None], target[None])), "ssim": float(similarity.mean())}
    if label is not None:
        centres = label[
            *(slice(size // 2, size // 2 + n) for size, n in zip(_window(target[None]), similarity.shape, strict=True))
        ]
        for value in label.unique().tolist():
            if value:
                scores[f"psnr_{value}"] = float(-10 * errors[label == value].mean().clamp(min=1e-12).log10())
                if (inside := centres == value).any():
                    scores[f"ssim_{value}"] = float(similarity[inside].mean())
    return scores


def dice(predicted: Tensor, label: Tensor, labels: Iterable[int]) -> float:
    """The mean Dice of two label maps, over those of ``labels`` that ``label`` has; NaN if it has none."""
    scores = []
    for value in labels:
        if value and (wanted := label.int() == value).any():
            found = predicted == value
            scores.append(2 * (found & wanted).sum() / (found.sum() + wanted.sum()))
    return float(torch.stack(scores).mean()) if scores else float("nan")

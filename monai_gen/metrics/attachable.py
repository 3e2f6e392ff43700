"""The report's measures as Ignite metrics, for an evaluator during training.

Each reads ``pred`` and the real ``image``, as (B, C, X, Y, Z) or (B, C, X, Y) in about 0-1, and ``label`` where it
needs one. It keeps a small summary of each volume, and computes over those of every rank. With too few volumes it gives
NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from ignite.metrics import Metric
from torch import Tensor

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.metrics.copies import CopyDetector
from monai_gen.metrics.distances import covered, frechet_distance, kernel_distance, mean_over_planes
from monai_gen.metrics.fidelity import dice, fidelity_by_label
from monai_gen.metrics.intensity import label_medians
from monai_gen.metrics.spectrum import fine_detail, radial_spectrum
from monai_gen.metrics.thumbnails import CommonGrid, Resolution, sketch
from monai_gen.metrics.variety import neighbour_ssim

_UNIT_SPACING = (1.0, 1.0, 1.0)


def _volumes(output: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    return output["pred"], output["image"], output.get("label")


class VolumeMetric(Metric):
    """A subclass overrides ``summarize`` and ``score``. ``output_transform`` gives (pred, image, label or None).

    ``channel`` is the one that is measured.
    """

    required_output_keys = None
    least = 1

    def __init__(self, output_transform: Callable = _volumes, *, channel: int = 0) -> None:
        self.channel = channel
        super().__init__(output_transform, skip_unrolling=True)

    def summarize(self, pred: Tensor, image: Tensor, label: Tensor | None) -> Any:
        """What to keep of one (X, Y, Z) sample, its real image and its label map."""
        raise NotImplementedError

    def score(self, summaries: list[Any]) -> Any:
        raise NotImplementedError

    def reset(self) -> None:
        self._summaries: list[Any] = []

    def update(self, output: tuple[Tensor, Tensor, Tensor | None]) -> None:
        pred, image, label = output
        # An autoencoder's `label` is its target image, as MONAI's metrics expect.
        has_map = label is not None and not torch.equal(label.to(image), image)
        for index in range(len(pred)):
            own, real = (
                torch.atleast_3d(volumes[index, self.channel]).detach().float().cpu() for volumes in (pred, image)
            )
            labels = torch.atleast_3d(label[index, 0]).cpu().long() if has_map and label is not None else None
            self._summaries.append(self.summarize(own, real, labels))

    def compute(self) -> Any:
        summaries = [summary for share in distributed.gather(self._summaries) for summary in share]
        return self.score(summaries) if len(summaries) >= self.least else math.nan

    def _required(self, label: Tensor | None) -> Tensor:
        if label is None:
            raise UserError(f"{type(self).__name__} needs label maps, and this evaluator's output has none.")
        return label


class FrechetDistance(VolumeMetric):
    """The Fréchet distance between the samples' features and the real images', as the mean over the planes.

    Args:
        features: a ``monai_gen.metrics.features.SliceFeatures``, or a function that gives features as it does.
        options: ``output_transform`` and ``channel``, as for ``VolumeMetric``.

    Example::

        FrechetDistance(SliceFeatures("facebook/dinov2-small")).attach(evaluator, "frechet")
    """

    least = 2
    distance = staticmethod(frechet_distance)

    def __init__(self, features: Callable[[Tensor], Tensor], **options: Any) -> None:
        self.features = features
        super().__init__(**options)

    def summarize(self, pred: Tensor, image: Tensor, label: Tensor | None) -> Tensor:
        return torch.stack([self.features(pred), self.features(image)])

    def score(self, summaries: list[Tensor]) -> float:
        return mean_over_planes(self.distance, *torch.stack(summaries, dim=1))


class KernelDistance(FrechetDistance):
    """The kernel distance between the samples' features and the real images', as the mean over the planes.

    Args:
        features: a ``monai_gen.metrics.features.SliceFeatures``, or a function that gives features as it does.
        options: ``output_transform`` and ``channel``, as for ``VolumeMetric``.

    Example::

        KernelDistance(SliceFeatures("facebook/dinov2-small")).attach(evaluator, "kernel")
    """

    distance = staticmethod(kernel_distance)


class FineDetail(VolumeMetric):
    """The samples' power above 0.25 cycles per voxel, in dB over the real images'. Blur is negative.

    Args:
        output_transform: takes (pred, image, label or None) from the engine's output.
        channel: the one that is measured.

    Example::

        FineDetail().attach(evaluator, "fine_detail")
    """

    def summarize(self, pred: Tensor, image: Tensor, label: Tensor | None) -> float:
        return float(fine_detail(radial_spectrum(pred) - radial_spectrum(image)))

    def score(self, summaries: list[float]) -> float:
        return float(np.mean(summaries))


class LabelIntensityGap(VolumeMetric):
    """How far the samples' median inside a label is from the real images', as the mean over labels.

    Args:
        output_transform: takes (pred, image, label or None) from the engine's output.
        channel: the one that is measured.

    Example::

        LabelIntensityGap().attach(evaluator, "intensity_gap")
    """

    def summarize(self, pred: Tensor, image: Tensor, label: Tensor | None) -> dict[int, float]:
        own, real = (label_medians(volume.numpy(), self._required(label).numpy()) for volume in (pred, image))
        return {value: own[value] - real[value] for value in own}

    def score(self, summaries: list[dict[int, float]]) -> float:
        return float(np.mean(np.abs(list(_means(summaries).values()))))


class MaskDice(VolumeMetric):
    """The Dice of each sample's segmentation with its mask.

    Args:
        segmenter: maps an (X, Y, Z) image to a label map.
        options: ``output_transform`` and ``channel``, as for ``VolumeMetric``.

    Example::

        MaskDice(lambda image: network(image[None, None])[0].argmax(0)).attach(evaluator, "mask_dice")
    """

    def __init__(self, segmenter: Callable[[Tensor], Tensor], **options: Any) -> None:
        self.segmenter = segmenter
        super().__init__(**options)

    def summarize(self, pred: Tensor, image: Tensor, label: Tensor | None) -> float:
        return dice(self.segmenter(pred), self._required(label))

    def score(self, summaries: list[float]) -> float:
        return float(torch.tensor(summaries).nanmean())


class Fidelity(VolumeMetric):
    """``psnr`` and ``ssim`` of reconstructions, and ``psnr_N`` and ``ssim_N`` inside each label.

    Args:
        output_transform: takes (pred, image, label or None) from the engine's output.
        channel: the one that is measured.

    Example::

        Fidelity().attach(evaluator, "fidelity")
    """

    def summarize(self, pred: Tensor, image: Tensor, label: Tensor | None) -> dict[str, float]:
        return fidelity_by_label(pred[None], image[None], label)

    def score(self, summaries: list[dict[str, float]]) -> dict[str, float]:
        return _means(summaries)


class _OnCommonGrid(VolumeMetric):
    """``shape`` is a typical volume's. Voxels are taken to be of one size."""

    def __init__(self, shape: Sequence[int], **options: Any) -> None:
        self.grid = CommonGrid.around([(*shape, 1)[:3]], [_UNIT_SPACING])
        super().__init__(**options)

    def _thumbnail(self, volume: Tensor) -> Tensor:
        return self.grid.thumbnail(torch.atleast_3d(volume), _UNIT_SPACING)


class PairwiseSSIM(_OnCommonGrid):
    """The SSIM between different samples. It is 1 if they are all the same.

    Args:
        shape: a typical volume's. All are laid on a grid of this size, and their voxels are taken to be alike.
        options: ``output_transform`` and ``channel``, as for ``VolumeMetric``.

    Example::

        PairwiseSSIM((64, 64, 64)).attach(evaluator, "pairwise_ssim")
    """

    least = 2

    def summarize(self, pred: Tensor, image: Tensor, label: Tensor | None) -> Tensor:
        return self._thumbnail(pred)

    def score(self, summaries: list[Tensor]) -> float:
        return float(np.mean(neighbour_ssim(summaries)))


class Coverage(_OnCommonGrid):
    """The share of real images that have a sample among their nearest neighbours.

    Args:
        shape: a typical volume's. All are laid on a grid of this size, and their voxels are taken to be alike.
        options: ``output_transform`` and ``channel``, as for ``VolumeMetric``.

    Example::

        Coverage((64, 64, 64)).attach(evaluator, "coverage")
    """

    least = 2

    def summarize(self, pred: Tensor, image: Tensor, label: Tensor | None) -> Tensor:
        return torch.stack([sketch(self._thumbnail(volume)) for volume in (image, pred)])

    def score(self, summaries: list[Tensor]) -> float:
        return float(covered(*torch.stack(summaries, dim=1)).float().mean())


class CopyRate(VolumeMetric):
    """The share of samples that are clearly nearer to a training image than 95% of the real images are.

    Args:
        training: the (X, Y, Z) training images.
        options: ``output_transform`` and ``channel``, as for ``VolumeMetric``.

    Example::

        CopyRate([item["image"][0] for item in training_set]).attach(evaluator, "copy_rate")
    """

    def __init__(self, training: Sequence[Tensor], **options: Any) -> None:
        super().__init__(**options)
        shape = (*training[0].shape, 1)[:3]
        self.resolution = Resolution.of([shape], [_UNIT_SPACING], 2 if shape[2] == 1 else 3)
        thumbnails = [self._thumbnail(image) for image in training]
        self.detector = CopyDetector(thumbnails, spatial_dims=self.resolution.spatial_dims)

    def _thumbnail(self, volume: Tensor) -> Tensor:
        return self.resolution.thumbnail(torch.atleast_3d(volume), _UNIT_SPACING)

    def summarize(self, pred: Tensor, image: Tensor, label: Tensor | None) -> list[float]:
        return [self.detector.matches(self._thumbnail(volume))[0].similarity for volume in (pred, image)]

    def score(self, summaries: list[list[float]]) -> float:
        samples, real = np.array(summaries).T
        return float((samples > self.detector.threshold(real.tolist()).value).mean())


def _means(rows: Sequence[dict[Any, float]]) -> dict[Any, float]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: float(np.mean([row[key] for row in rows if key in row])) for key in keys}

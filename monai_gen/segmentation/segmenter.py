"""A segmentation network, run in windows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from monai.inferers import sliding_window_inference
from torch import Tensor, nn

from monai_gen.data.volume import pad_to, round_up
from monai_gen.errors import UserError
from monai_gen.networks.tuning.fast import to_device
from monai_gen.utils.devices import autocast, resolve_device

MULTIPLE = 8
# Of classes times voxels, at any one time: 256 MB.
_MAX_SCORES = 2**26


class WindowedSegmenter:
    """Maps an (X, Y, Z) or (C, X, Y, Z) RAS image in about 0-1 to a label map, in overlapping windows.

    Scores are kept for one tile of the image at a time, and the more classes there are, the smaller a tile is.

    Args:
        network: from (B, C, X, Y, Z) to a score for each class, or a TorchScript or ``torch.export`` file of one.
        labels: the label of each class; by default, its own number.
        window: in voxels. Two lengths are for a 2D network, which gets the slices along Z.
        shrink: let the window be smaller, for a small image or for very many classes.
        blend: how overlapping windows are weighted: ``constant``, or ``gaussian`` to trust their middles.
        overlap: of neighbouring windows, as a share of one.
        batch_size: the windows in one call of the network.
    """

    def __init__(
        self,
        network: nn.Module | Path,
        *,
        labels: Sequence[int] | None = None,
        window: Sequence[int] = (96, 96, 96),
        shrink: bool = False,
        device: str | torch.device | None = None,
        precision: str = "fp32",
        blend: str = "constant",
        overlap: float = 0.25,
        batch_size: int = 1,
    ) -> None:
        self.labels, self.window, self.shrink, self.blend = labels, tuple(window), shrink, blend
        self.overlap, self.batch_size = overlap, batch_size
        self.device, self.precision = resolve_device(device), precision
        network = network.eval() if isinstance(network, nn.Module) else _read_network(Path(network))
        self.network = to_device(network, self.device)

    @cached_property
    def first_kernel(self) -> tuple[int, ...]:
        """The shape (out, in, *sides) of the network's first kernel, or () if it has none."""
        return next((tuple(x.shape) for x in self.network.state_dict().values() if x.ndim >= 4), ())

    @torch.no_grad()
    def __call__(self, image: Tensor, *, probability: Tensor | None = None) -> Tensor:
        """An (X, Y, Z) ``probability`` is filled with that of each voxel's label."""
        image = image if image.ndim == 4 else image[None]
        shape, window = image.shape[1:], list(self.window)
        if self.shrink:
            window = list(map(min, window, round_up(shape, MULTIPLE)))
        probe = [min(size, 2 * MULTIPLE) for size in window] if self.shrink else window
        classes = len(self.labels or ()) or self._scores(torch.zeros(1, len(image), *probe)).shape[1]
        while self.shrink and classes * math.prod(window) > _MAX_SCORES and max(window) > MULTIPLE:
            window[window.index(max(window))] -= MULTIPLE
        window, result = [*window, 1][:3], torch.empty(shape, dtype=torch.int64)
        table = torch.tensor(self.labels) if self.labels else torch.arange(max(classes, 2))
        for tile, core, kept in _tiles(shape, window, _MAX_SCORES // classes):
            logits: Any = sliding_window_inference(
                pad_to(image[:, *tile], window)[None], window, self.batch_size, self._scores,
                overlap=self.overlap, mode=self.blend, sw_device=self.device,
            )  # fmt: skip
            logits = logits[0][:, *kept]
            result[core] = table[(logits.max(0).indices if classes > 1 else (logits[0] > 0).long()).cpu()]
            if probability is not None:
                probability[core] = (logits.softmax(0).amax(0) if classes > 1 else logits[0].abs().sigmoid()).cpu()
            del logits
        return result

    def _scores(self, patch: Tensor) -> Tensor:
        """Of (B, C, X, Y, Z) windows, which may be one slice thick."""
        one_slice = patch.ndim > len(self.window) + 2
        with autocast(self.precision, self.device):
            scores = self.network((patch[..., 0] if one_slice else patch).to(self.device)).float()
        return scores[..., None] if one_slice else scores


def _tiles(shape: Sequence[int], window: Sequence[int], voxels: int) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """Overlapping boxes of at most so many voxels, or of one window.

    With each comes the part that it is most central to: its place in the image, and in the box.
    """
    size = list(shape)
    while math.prod(map(max, size, window)) > voxels and (larger := [n for n in range(3) if size[n] > window[n]]):
        axis = max(larger, key=lambda axis: size[axis] / window[axis])
        size[axis] = max(size[axis] // 2, window[axis])
    spans = [list(_spans(*lengths)) for lengths in zip(shape, size, window, strict=True)]
    return (tuple(zip(*parts, strict=True)) for parts in itertools.product(*spans))


def _spans(length: int, size: int, window: int) -> Iterator[tuple[slice, slice, slice]]:
    starts = [*range(0, length - size, size - window // 4), length - size]
    edges = [0, *((start + size + following) // 2 for start, following in itertools.pairwise(starts)), length]
    for start, (low, high) in zip(starts, itertools.pairwise(edges), strict=True):
        yield slice(start, start + size), slice(low, high), slice(low - start, high - start)


def _read_network(path: Path) -> nn.Module:
    try:
        return torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path, "cpu").eval()
    except Exception as error:
        raise UserError(
            f"segmenter is {path}, which is not a TorchScript or torch.export (.pt2) file. Export the network to one, "
            "or declare it in an overlay."
        ) from error

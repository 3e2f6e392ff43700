"""A segmentation network, run in windows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from monai.inferers import sliding_window_inference
from torch import Tensor, nn

from monai_gen.data.volume import crop_to, pad_to, round_up
from monai_gen.devices import autocast, resolve_device
from monai_gen.errors import UserError
from monai_gen.networks.tuning.fast import to_device

MULTIPLE = 8


class WindowedSegmenter:
    """Maps an (X, Y, Z) RAS image in about 0-1 to a label map, in overlapping windows.

    Args:
        network: from (B, 1, X, Y, Z) to a score for each class, or a TorchScript or ``torch.export`` file of one.
        labels: the label of each class; by default, its own number.
        window: in voxels. With ``shrink``, a smaller image is run whole.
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
    ) -> None:
        self.labels, self.window, self.shrink = labels, tuple(window), shrink
        self.device, self.precision = resolve_device(device), precision
        network = network.eval() if isinstance(network, nn.Module) else _read_network(Path(network))
        self.network = to_device(network, self.device)

    @torch.no_grad()
    def __call__(self, image: Tensor) -> Tensor:
        window = tuple(map(min, self.window, round_up(image.shape, MULTIPLE))) if self.shrink else self.window

        def scores(patch: Tensor) -> Tensor:
            with autocast(self.precision, self.device):
                return self.network(patch).float()

        logits: Any = sliding_window_inference(
            pad_to(image, window)[None, None], window, 1, scores, sw_device=self.device
        )
        classes = crop_to(logits[0].argmax(0) if logits.shape[1] > 1 else (logits[0, 0] > 0).long(), image.shape).cpu()
        return classes if self.labels is None else torch.tensor(self.labels)[classes]


def _read_network(path: Path) -> nn.Module:
    try:
        return torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path, "cpu").eval()
    except Exception as error:
        raise UserError(
            f"segmenter is {path}, which is not a TorchScript or torch.export (.pt2) file. Export the network to one, "
            "or declare it in an overlay."
        ) from error

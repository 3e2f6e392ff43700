"""The small segmenter that tells whether samples follow their masks and can stand in for real scans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from safetensors import safe_open
from torch import Tensor, nn

from monai_gen.data.cache import label_points
from monai_gen.data.loaders import TrainingLoader
from monai_gen.data.patches import augmented, random_start, start_over
from monai_gen.data.volume import crop_to, pad_to, round_up
from monai_gen.devices import autocast, resolve_device
from monai_gen.engines import BaseTrainer, Muon, OptimizerStep, WarmupDecay
from monai_gen.engines.batches import Batch
from monai_gen.errors import UserError
from monai_gen.evaluation.scans import Scan, ScanSet
from monai_gen.files import content_checksum, weights_checksum
from monai_gen.handlers import Checkpointer, ProgressBar
from monai_gen.metrics.fidelity import dice
from monai_gen.networks import accelerate
from monai_gen.seeding import numpy_generator, seeded

_MULTIPLE = 8


class Segmenter:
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
        self.network = (network.eval() if isinstance(network, nn.Module) else _read_network(Path(network))).to(
            self.device
        )

    @torch.no_grad()
    def __call__(self, image: Tensor) -> Tensor:
        window = tuple(map(min, self.window, round_up(image.shape, _MULTIPLE))) if self.shrink else self.window

        def scores(patch: Tensor) -> Tensor:
            with autocast(self.precision, self.device):
                return self.network(patch).float()

        logits: Any = sliding_window_inference(
            pad_to(image, window)[None, None], window, 1, scores, sw_device=self.device
        )
        classes = crop_to(logits[0].argmax(0) if logits.shape[1] > 1 else (logits[0, 0] > 0).long(), image.shape).cpu()
        return classes if self.labels is None else torch.tensor(self.labels)[classes]

    def dice(self, scans: ScanSet) -> list[float]:
        """For each labelled scan, the mean over its labels."""

        def score(scan: Scan) -> Tensor:
            assert scan.label is not None
            return torch.tensor(dice(self(scan.image), scan.label, self.labels or scan.label.unique().tolist()))

        protocol = weights_checksum(self.network), self.labels, self.window, self.precision
        return [float(value) for value in scans.labelled.values("dice", score, protocol)]


def _read_network(path: Path) -> nn.Module:
    try:
        return torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path, "cpu").eval()
    except Exception as error:
        raise UserError(
            f"segmenter is {path}, which is not a TorchScript or torch.export (.pt2) file. Export the network to one, "
            "or declare it in an overlay."
        ) from error


class _Pairs(torch.utils.data.Dataset):
    """Patches of each set equally often, half of them over a label. Only the patch is read from disk."""

    def __init__(
        self, sets: Sequence[ScanSet], labels: Sequence[int], size: Sequence[int], transform: Any, seed: int
    ) -> None:
        def store(scan: Scan) -> dict[str, Tensor]:
            assert scan.label is not None
            return {"image": scan.image, "label": scan.label, "points": label_points(scan.label.numpy(), "")}

        self.paths = [scans.derived("pairs", store).paths for scans in sets]
        self.labels, self.size, self.transform, self.seed = labels, size, transform, seed

    def __len__(self) -> int:
        return len(self.paths) * max(map(len, self.paths))

    def __getitem__(self, key: tuple[int, int]) -> dict[str, Tensor]:
        rng, (place, which) = numpy_generator(self.seed, "pairs", *key), divmod(key[1], len(self.paths))
        with safe_open(self.paths[which][place % len(self.paths[which])], "pt") as file:
            volumes: list[Any] = [file.get_slice(name) for name in ("image", "label")]
            shape = volumes[0].get_shape()
            start = random_start(shape, self.size, rng)
            if rng.random() < 0.5:
                start = start_over(rng.choice(file.get_tensor("points").numpy())[1:], shape, self.size, rng)
            box = [slice(low, min(low + size, end)) for low, size, end in zip(start, self.size, shape, strict=True)]
            image, label = (pad_to(volume[*box].clone()[None], self.size) for volume in volumes)
        table = torch.zeros(max(*self.labels, int(label.max())) + 1)
        table[list(self.labels)] = torch.arange(len(self.labels)).float()
        return augmented({"image": image, "label": table[label.long()]}, self.transform, self.seed, *key)


class _SegmenterTrainer(BaseTrainer):
    loss = DiceCELoss(to_onehot_y=True, softmax=True, batch=True)

    def forward(self, batch: Batch) -> dict[str, Any]:
        return {"image": batch["image"], "label": batch["label"], "pred": self.model(batch["image"]).float()}

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        return {"segmentation": self.loss(output["pred"].contiguous(), output["label"])}


@dataclass(frozen=True)
class SegmenterRecipe:
    """Trains every segmenter of a report in the same way. A finished one is read back from ``folder``.

    Args:
        network: a MONAI segmentation network that lacks only ``out_channels``. Its stride must divide 8.
        patch_size: at most the median scan.
        transform: augments ``image`` and ``label``.
    """

    network: partial
    folder: Path
    steps: int = 1000
    batch_size: int = 2
    learning_rate: float = 5e-3
    patch_size: Sequence[int] = (64, 64, 64)
    transform: Callable | None = None
    device: str | torch.device | None = None
    precision: str = "auto"
    seed: int = 0

    def protocol(self) -> dict[str, Any]:
        parts = getattr(self.transform, "transforms", [self.transform] if self.transform else [])
        return {
            "network": {"name": self.network.func.__name__, **self.network.keywords},
            "augmentation": [type(part).__name__ for part in parts],
            **{
                key: getattr(self, key)
                for key in ("steps", "batch_size", "learning_rate", "patch_size", "precision", "seed")
            },
        }

    def train(self, sets: Sequence[ScanSet], *, like: ScanSet, title: str = "segmenter") -> Segmenter:
        """On the labelled scans of ``sets``, with the labels and the patch size that suit the real scans ``like``."""
        sets, labels = [scans.labelled for scans in sets], [0, *like.labels]
        typical = np.median([facts.shape for facts in like.all_facts], axis=0).astype(int) // _MULTIPLE * _MULTIPLE
        size = np.clip(typical, _MULTIPLE, round_up(self.patch_size, _MULTIPLE)).tolist()
        pairs = _Pairs(sets, labels, size, self.transform, self.seed)
        # An augmented item stands for the transform's arguments, which cannot be listed.
        probes = [round(float(pairs[epoch, 0]["image"].mean()), 4) for epoch in range(8)]
        contents = [[facts.digest for facts in scans.all_facts] for scans in sets]
        key = content_checksum(self.protocol(), contents, labels, size, probes)[:12]
        with seeded("segmenter", self.seed):
            network = accelerate(self.network(out_channels=len(labels)))
        optimizer = Muon(network.parameters(), self.learning_rate)
        _SegmenterTrainer(
            network=network,
            optimizer=OptimizerStep(optimizer, schedule=WarmupDecay(self.steps), max_grad_norm=1.0),
            train_data_loader=TrainingLoader(pairs, batch_size=self.batch_size, seed=self.seed),
            max_steps=self.steps,
            device=self.device,
            precision=self.precision,
            seed=self.seed,
            decollate=False,
            train_handlers=[ProgressBar(title), Checkpointer(self.folder / key, every_seconds=60, keep=1)],
        ).run()
        window = [2 * length for length in size]
        return Segmenter(
            network, labels=labels, window=window, shrink=True, device=self.device, precision=self.precision
        )

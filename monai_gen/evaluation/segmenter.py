"""The small segmenter that tells whether samples follow their masks and can stand in for real scans."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from monai_gen import distributed
from monai_gen.data.labels.landmarks import label_points
from monai_gen.data.training.loaders import TrainingLoader
from monai_gen.data.training.packing import packed
from monai_gen.data.volume import round_up
from monai_gen.engines import OptimizerStep, WarmupDecay
from monai_gen.engines.muon import Muon
from monai_gen.evaluation.scans import Scan, ScanSet, compact
from monai_gen.handlers import Checkpointer, ProgressBar
from monai_gen.metrics.fidelity import dice
from monai_gen.networks.tuning.fast import accelerate
from monai_gen.segmentation import SegmenterTrainer
from monai_gen.segmentation.patches import PairPatches
from monai_gen.segmentation.segmenter import MULTIPLE, WindowedSegmenter
from monai_gen.utils.files import content_checksum, weights_checksum
from monai_gen.utils.seeding import seeded


class Segmenter(WindowedSegmenter):
    """A ``WindowedSegmenter`` that scores the report's scans."""

    @property
    def takes_one_channel(self) -> bool:
        return self.first_kernel[1:2] == (1,)

    def dice(self, scans: ScanSet) -> list[float]:
        """For each patient, the mean over the labels of their scans or whole stacks."""

        def score(scan: Scan) -> Tensor:
            assert scan.label is not None
            image = scan.image if len(scan.channels) == 1 or self.takes_one_channel else scan.channels
            return torch.tensor(dice(self(image), scan.label, self.labels))

        protocol = weights_checksum(self.network), self.labels, self.window, self.precision
        return scans.labelled.by_patient(map(float, scans.labelled.values("dice", score, protocol)))


def _pair(scan: Scan, spatial_dims: int) -> dict[str, Tensor]:
    assert scan.label is not None
    label = scan.label.numpy()
    volumes = compact("image", scan.channels, spatial_dims=spatial_dims)
    return volumes | packed("label", label[None], spatial_dims=spatial_dims) | {"points": label_points(label, "")}


@dataclass(frozen=True)
class SegmenterRecipe:
    """Trains every segmenter of a report in the same way. A finished one is read back from ``folder``.

    It is stored under a checksum of its scans and of this recipe, so reports may share the folder.

    Args:
        network: a segmentation network that lacks only ``out_channels``. Its stride must divide 8. It is also
            given ``in_channels`` for several channels, and ``spatial_dims`` in 2D.
        patch_size: at most the median scan. In 2D, patches are twice as wide, and a batch has twice as many.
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

    def supplied(self, network: Segmenter | nn.Module | Path, spatial_dims: int) -> Segmenter:
        """A user's own segmenter, which gets windows of this recipe's patch size."""
        if isinstance(network, Segmenter):
            return network
        segmenter = Segmenter(network, window=self.patch_size, device=self.device)
        segmenter.window = segmenter.window[: len(segmenter.first_kernel[2:]) or spatial_dims]
        return segmenter

    def train(self, sets: Sequence[ScanSet], *, like: ScanSet, title: str = "segmenter") -> Segmenter:
        """On the labelled scans of ``sets``, with the labels and the patch size that suit the real scans ``like``."""
        sets, labels = [scans.labelled for scans in sets], [0, *like.labels]
        dims, wider = like.spatial_dims, 2 if like.spatial_dims == 2 else 1
        typical = np.median([facts.shape for facts in like.all_facts], axis=0).astype(int) // MULTIPLE * MULTIPLE
        size = np.clip(
            typical[:dims], MULTIPLE, np.multiply(round_up(self.patch_size, MULTIPLE)[:dims], wider)
        ).tolist()
        paths = [scans.derived("pairs", partial(_pair, spatial_dims=dims)).paths for scans in sets]
        pairs = PairPatches(paths, labels, size, self.transform, self.seed)
        shaping = {"in_channels": like.num_channels} if like.num_channels > 1 else {}
        shaping |= {"spatial_dims": dims} if dims == 2 else {}
        # An augmented item stands for the transform's arguments, which cannot be listed.
        probes = [round(float(pairs[epoch, 0]["image"].mean()), 4) for epoch in range(8)]
        contents = [[facts.digest for facts in scans.all_facts] for scans in sets]
        key = content_checksum(self.protocol(), contents, labels, size, probes, shaping)[:12]
        with seeded("segmenter", self.seed):
            network = accelerate(self.network(out_channels=len(labels), **shaping))
        # Of two reports that need the same segmenter, one waits and then reads it.
        with FileLock(self.folder / key / "lock") if distributed.is_main() else nullcontext():
            self._fit(network, TrainingLoader(pairs, batch_size=self.batch_size * wider, seed=self.seed), key, title)
        window = [2 * length for length in size]
        return Segmenter(
            network, labels=labels, window=window, shrink=True, device=self.device, precision=self.precision
        )

    def _fit(self, network: nn.Module, loader: TrainingLoader, key: str, title: str) -> None:
        optimizer = Muon(network.parameters(), self.learning_rate)
        SegmenterTrainer(
            network=network,
            optimizer=OptimizerStep(optimizer, schedule=WarmupDecay(self.steps), max_grad_norm=1.0),
            train_data_loader=loader,
            max_steps=self.steps,
            device=self.device,
            precision=self.precision,
            seed=self.seed,
            decollate=False,
            train_handlers=[ProgressBar(title), Checkpointer(self.folder / key, every_seconds=60, keep=1)],
        ).run()

"""Training and validation of a segmenter."""

from collections.abc import Callable
from typing import Any

import torch
from monai.losses import DiceCELoss
from torch import Tensor

from monai_gen.engines import BaseTrainer
from monai_gen.engines.batches import Batch
from monai_gen.engines.evaluators import BaseEvaluator
from monai_gen.metrics.fidelity import dice
from monai_gen.utils.devices import autocast


class SegmenterTrainer(BaseTrainer):
    """Trains any network that scores each class of each voxel of ``batch["image"]``, against ``batch["label"]``.

    Args:
        loss_function: called with the scores and the classes, as MONAI's are. The default is Dice and cross-entropy.
        options: the arguments of ``BaseTrainer``, such as ``network``, ``optimizer`` and ``train_data_loader``.

    Example::

        network = UNet(spatial_dims=3, in_channels=1, out_channels=2, channels=(8, 16), strides=(2,))
        optimizer = torch.optim.AdamW(network.parameters())
        SegmenterTrainer(network=network, optimizer=optimizer, train_data_loader=loader, max_steps=100).run()
    """

    loss: Callable[..., Tensor] = DiceCELoss(to_onehot_y=True, softmax=True, batch=True)

    def __init__(self, *, loss_function: Callable[..., Tensor] | None = None, **options: Any) -> None:
        self.loss = loss_function or self.loss
        super().__init__(**options)

    def forward(self, batch: Batch) -> dict[str, Any]:
        return {"image": batch["image"], "label": batch["label"], "pred": self.model(batch["image"]).float()}

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        return {"segmentation": self.loss(output["pred"].contiguous(), output["label"])}


class SegmenterEvaluator(BaseEvaluator):
    """``dice`` of each item, over the classes that it has."""

    def evaluate(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Tensor]]:
        with autocast(self.precision, batch["image"].device):
            scores = self.network(batch["image"]).float()
        found = torch.tensor([dice(own.argmax(0), true[0]) for own, true in zip(scores, batch["label"], strict=True)])
        return {"image": batch["image"], "label": batch["label"], "pred": scores}, {"dice": found.nan_to_num(1.0)}

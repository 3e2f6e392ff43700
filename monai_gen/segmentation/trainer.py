"""Training of a segmenter."""

from typing import Any

from monai.losses import DiceCELoss
from torch import Tensor

from monai_gen.engines import BaseTrainer
from monai_gen.engines.batches import Batch


class SegmenterTrainer(BaseTrainer):
    """Dice and cross-entropy of the network's scores for ``batch["image"]`` against the classes ``batch["label"]``."""

    loss = DiceCELoss(to_onehot_y=True, softmax=True, batch=True)

    def forward(self, batch: Batch) -> dict[str, Any]:
        return {"image": batch["image"], "label": batch["label"], "pred": self.model(batch["image"]).float()}

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        return {"segmentation": self.loss(output["pred"].contiguous(), output["label"])}

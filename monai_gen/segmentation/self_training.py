"""Training of a segmenter on unlabelled scans too, with labels that its own EMA guesses."""

from typing import Any

import torch
import torch.nn.functional as F
from monai.losses import DiceLoss
from monai.networks import eval_mode, one_hot
from torch import Tensor, nn
from torch.func import functional_call

from monai_gen.engines.batches import Batch
from monai_gen.segmentation.trainer import SegmenterTrainer
from monai_gen.utils.devices import send

_DICE = DiceLoss(batch=True)
# The share of a patch that is pasted lies between these.
_PASTED = (0.25, 0.6)


def weighted_dice_ce(scores: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """``DiceCELoss`` with a weight for each voxel, which MONAI's does not take."""
    entropy = F.cross_entropy(scores, classes[:, 0].long(), reduction="none")[:, None]
    overlap = _DICE(scores.softmax(1) * weights, one_hot(classes, scores.shape[1]) * weights)
    return overlap + (entropy * weights).mean()


class SelfTrainingTrainer(SegmenterTrainer):
    """Swaps a random box between each labelled patch and an unlabelled one, and trains on both mixtures.

    The EMA labels ``batch["unlabelled_plain"]``, and the network sees ``batch["unlabelled"]``: the same patch with its
    intensities changed. ``state.output`` has the mixture that is labelled outside the box. A batch without those
    entries trains as in ``SegmenterTrainer``.

    Where an optional ``batch["unlabelled_box"]`` is 0, the guess is background. One patch cannot show that a bright
    blob is not the organ, so such mistakes would otherwise teach themselves.

    Args:
        start: the steps on labelled patches alone, before any guess is worth learning from.
        threshold: voxels whose likeliest class has less than this probability are left out.
        options: the arguments of ``SegmenterTrainer``.

    Example::

        optimizer = OptimizerStep(torch.optim.AdamW(network.parameters()), ema_decay=0.99)
        SelfTrainingTrainer(
            network=network, optimizer=optimizer, train_data_loader=loader, max_steps=1000, start=200
        ).run()
    """

    def __init__(self, *, start: int = 0, threshold: float = 0.8, **options: Any) -> None:
        self.start, self.threshold = start, threshold
        super().__init__(**options)

    @torch.no_grad()
    def guess(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Each voxel's class and its weight in the loss, both (B, 1, ...)."""
        names, step = {id(own): name for name, own in self.network.named_parameters()}, self.optimizer_step
        # Not by swapping the EMA in: autocast would keep its casts of those weights for the training pass.
        weights: dict[str, Any] = {
            names[id(own)]: x.detach() for own, x in zip(step.parameters, step.average or step.parameters, strict=True)
        }
        # Running statistics belong to the live weights and to one rank. Without them, a layer takes the batch's.
        for name, layer in self.network.named_modules():
            if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
                weights |= dict.fromkeys([f"{name}.running_mean", f"{name}.running_var"])
        with eval_mode(self.network):
            likeliest = functional_call(self.network, weights, image).float().softmax(1).max(1, keepdim=True)
        return likeliest.indices.float(), (likeliest.values >= self.threshold).float()

    def boxes(self, image: Tensor) -> Tensor:
        """(B, 1, ...), true inside a random box."""
        shape, inside = torch.tensor(image.shape[2:]), torch.zeros(len(image), 1, *image.shape[2:], dtype=torch.bool)
        for own, generator in zip(inside, self.generators("box", len(image)), strict=True):
            share, *places = torch.rand(1 + len(shape), generator=generator).tolist()
            size = (shape * (_PASTED[0] + share * (_PASTED[1] - _PASTED[0])) ** (1 / len(shape))).round().long()
            start = (torch.tensor(places) * (shape - size + 1)).long()
            own[0][*map(slice, start.tolist(), (start + size).tolist())] = True
        return send(inside, image.device)

    def forward(self, batch: Batch) -> dict[str, Any]:
        if "unlabelled" not in batch or self.state.step < self.start:
            return super().forward(batch)
        (guessed, sure), box = self.guess(batch["unlabelled_plain"]), self.boxes(batch["image"])
        if "unlabelled_box" in batch:
            guessed, sure = guessed * batch["unlabelled_box"], sure.maximum(1 - batch["unlabelled_box"])

        def mixed(labelled: Tensor, unlabelled: Tensor) -> Tensor:
            return torch.cat([torch.where(box, unlabelled, labelled), torch.where(box, labelled, unlabelled)])

        image, label = mixed(batch["image"], batch["unlabelled"]), mixed(batch["label"], guessed)
        scores, count = self.model(image).float(), len(box)
        both = {"mixed_pred": scores, "mixed_label": label, "mixed_weights": mixed(torch.ones_like(sure), sure)}
        return {"image": image[:count], "label": label[:count], "pred": scores[:count], **both}

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        if "mixed_pred" not in output:
            return super().losses(batch, output)
        scores, label, weights = (output.pop(f"mixed_{key}") for key in ("pred", "label", "weights"))
        return {"segmentation": weighted_dice_ce(scores.contiguous(), label, weights)}

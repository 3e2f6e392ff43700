"""Training of a ControlNet on a frozen U-Net."""

from typing import Any

import torch
from torch import Tensor

from monai_gen.engines.batches import Batch
from monai_gen.engines.diffusion import DiffusionTrainer, ElementwiseLoss
from monai_gen.errors import UserError
from monai_gen.losses.roi import RegionContrastiveLoss
from monai_gen.networks import Denoiser


class ControlNetTrainer(DiffusionTrainer):
    """The diffusion trainer for a denoiser with a ControlNet, with the label map in ``batch["label"]``.

    Args:
        denoiser: one with a ControlNet.
        loss_function: ``l1``, ``l2``, or a function of (prediction, target) that keeps their shape.
        contrastive_weight: the weight of MAISI's region-contrastive term, which takes a second pass without lesions.
        options: see ``DiffusionTrainer``.

    Example::

        denoiser = Denoiser(unet, RFlowScheduler(), controlnet=controlnet)
        optimizer = torch.optim.AdamW(controlnet.parameters(), 1e-4)
        ControlNetTrainer(denoiser=denoiser, optimizer=optimizer, train_data_loader=loader, max_steps=1000).run()
    """

    def __init__(
        self,
        *,
        denoiser: Denoiser,
        loss_function: str | ElementwiseLoss = "l1",
        contrastive_weight: float = 0.0,
        **options: Any,
    ) -> None:
        if denoiser.controlnet is None:
            raise UserError("ControlNetTrainer needs a denoiser with a controlnet.")
        if contrastive_weight and not ("mask" in denoiser.conditioners and denoiser.conditioners["mask"].lesions):
            raise UserError("contrastive_weight needs lesions to remove from the mask. Set roi_labels.")
        self.contrastive_weight, self.contrastive_loss = contrastive_weight, RegionContrastiveLoss()
        super().__init__(denoiser=denoiser, loss_function=loss_function, **options)

    def predict(self, noisy: Tensor, timesteps: Tensor, inputs: dict[str, Any]) -> dict[str, Tensor]:
        if not self.contrastive_weight:
            return super().predict(noisy, timesteps, inputs)
        healthy = inputs | self.denoiser.conditioners["mask"].null({"control": inputs["control"]})
        both = {key: torch.cat([value, healthy[key]]) for key, value in inputs.items()}
        prediction, without_roi = super().predict(torch.cat([noisy, noisy]), timesteps.repeat(2), both)["pred"].chunk(2)
        return {"pred": prediction, "pred_without_roi": without_roi, "roi": healthy["control"] != inputs["control"]}

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        terms = super().losses(batch, output)
        if self.contrastive_weight:
            arguments = (output[key] for key in ("pred", "pred_without_roi", "target", "roi"))
            terms["contrastive"] = self.contrastive_weight * self.contrastive_loss(*arguments, batch.get("valid"))
        return terms

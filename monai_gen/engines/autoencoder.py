"""Training of a KL autoencoder, with an optional discriminator."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from monai.losses import PatchAdversarialLoss
from torch import Tensor, nn
from torch.optim import Optimizer

from monai_gen.engines.batches import Batch
from monai_gen.engines.optimizer_step import OptimizerStep
from monai_gen.engines.trainer import BaseTrainer
from monai_gen.errors import UserError
from monai_gen.losses import SpectralLoss, kl_divergence, masked_mean
from monai_gen.networks import accelerate


class _Reconstruction(nn.Module):
    """One call through the autoencoder, with the posterior's noise supplied by the trainer."""

    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, image: Tensor, draw_noise: Any) -> tuple[Tensor, Tensor, Tensor]:
        mean, deviation = (value.float() for value in self.autoencoder.encode(image))
        return self.autoencoder.decode(mean + deviation * draw_noise(mean)).float(), mean, deviation


class AutoencoderTrainer(BaseTrainer):
    """Reconstructs ``batch["image"]``, leaving out voxels where ``batch["valid"]`` is 0.

    ``state.output`` also has the posterior's ``mean`` and ``deviation``, and each term as ``NAME_loss``.

    Args:
        autoencoder: MONAI's ``AutoencoderKL`` or ``AutoencoderKlMaisi``.
        discriminator: a ``PatchDiscriminator``, trained with least squares by ``discriminator_optimizer``. Give it
            instance norm, so that a sample's score does not depend on its batch.
        adversarial_start: the step from which the discriminator trains and its term counts.
        perceptual_loss: a function of (prediction, target), such as ``FeatureLoss`` or MONAI's ``PerceptualLoss``.
        options: see ``BaseTrainer``.
    """

    def __init__(
        self,
        *,
        autoencoder: nn.Module,
        kl_weight: float = 1e-6,
        spectral_weight: float = 1.0,
        discriminator: nn.Module | None = None,
        discriminator_optimizer: Optimizer | OptimizerStep | None = None,
        adversarial_weight: float = 0.01,
        adversarial_start: int = 0,
        perceptual_loss: nn.Module | None = None,
        perceptual_weight: float = 0.1,
        activation_checkpointing: bool = False,
        train_handlers: Iterable | None = None,
        **options: Any,
    ) -> None:
        self.autoencoder = accelerate(autoencoder, checkpointing=activation_checkpointing)
        super().__init__(network=_Reconstruction(autoencoder), **options)
        self.kl_weight, self.spectral_weight, self.spectral_loss = kl_weight, spectral_weight, SpectralLoss()
        self.adversarial_weight, self.adversarial_start = adversarial_weight, adversarial_start
        self.adversarial_loss = PatchAdversarialLoss(
            reduction="none", criterion="least_squares", no_activation_leastsq=True
        )
        self.perceptual_loss, self.perceptual_weight = perceptual_loss, perceptual_weight
        if perceptual_loss is not None:
            perceptual_loss.to(self.state.device)
        self.discriminator = discriminator if adversarial_weight else None
        if self.discriminator is not None:
            if discriminator_optimizer is None:
                raise UserError("A discriminator needs a discriminator_optimizer.")
            accelerate(self.discriminator)
            self._critic, self.discriminator_step = self.add_network(
                "discriminator", self.discriminator, discriminator_optimizer
            )
            self.discriminator_step.accumulation_steps = self.optimizer_step.accumulation_steps
        self._attach(None, None, train_handlers)

    @property
    def _adversarial(self) -> bool:
        return self.discriminator is not None and self.state.step >= self.adversarial_start

    def forward(self, batch: Batch) -> dict[str, Any]:
        image = batch["image"].float()
        prediction, mean, deviation = self.model(image, lambda like: self.random_like("posterior", like))
        return {"image": image, "label": image, "pred": prediction, "mean": mean, "deviation": deviation}

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        target, valid = output["label"], batch.get("valid")
        prediction = self._without_padding(output, valid)
        latent_valid = None if valid is None else F.adaptive_max_pool3d(valid, output["mean"].shape[2:])
        terms = {
            "l1": masked_mean((prediction - target).abs(), valid),
            "kl": self.kl_weight * kl_divergence(output["mean"], output["deviation"], latent_valid),
        }
        if self.spectral_weight:
            terms["spectral"] = self.spectral_weight * self.spectral_loss(prediction, target)
        if self.perceptual_loss is not None:
            with self.autocast():
                terms["perceptual"] = self.perceptual_weight * self.perceptual_loss(prediction, target).float()
        if self._adversarial and self.discriminator is not None:
            self.discriminator.requires_grad_(False)
            scores = self._scores(self.discriminator, prediction)
            self.discriminator.requires_grad_(True)
            terms["adversarial"] = self.adversarial_weight * self._least_squares(scores, real=True)
        return terms

    def backward(self, batch: Batch, output: dict[str, Any]) -> None:
        super().backward(batch, output)
        if self._adversarial:
            fake = self._without_padding(output, batch.get("valid")).detach()
            real_scores, fake_scores = self._scores(self._critic, torch.cat([output["label"], fake])).chunk(2)
            loss = (self._least_squares(real_scores, real=True) + self._least_squares(fake_scores, real=False)) / 2
            self.faults.observe(batch.get("case"), {"discriminator": loss})
            output["discriminator_loss"] = loss.mean()
            self.discriminator_step.backward(output["discriminator_loss"], len(fake))

    @staticmethod
    def _without_padding(output: dict[str, Any], valid: Tensor | None) -> Tensor:
        """The prediction with the target's own values in the padding, so that no term sees an error there."""
        return output["pred"] if valid is None else torch.where(valid > 0, output["pred"], output["label"])

    def _scores(self, discriminator: nn.Module, images: Tensor) -> Tensor:
        with self.autocast():
            return discriminator(images)[-1].float()

    def _least_squares(self, scores: Tensor, *, real: bool) -> Tensor:
        return masked_mean(self.adversarial_loss([scores], target_is_real=real, for_discriminator=True)[0])

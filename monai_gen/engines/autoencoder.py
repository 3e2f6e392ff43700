"""Training of a KL or VQ autoencoder, with an optional discriminator."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from monai.losses import PatchAdversarialLoss
from torch import Tensor, nn
from torch.optim import Optimizer

from monai_gen.engines.batches import Batch, entry
from monai_gen.engines.bottleneck import Reconstruction
from monai_gen.engines.first_pass import check_autoencoder_loader
from monai_gen.engines.images import pad_for_autoencoder
from monai_gen.engines.optimizer_step import OptimizerStep
from monai_gen.engines.trainer import BaseTrainer
from monai_gen.errors import UserError
from monai_gen.losses.masked import masked_mean
from monai_gen.losses.pooling import max_pooled
from monai_gen.losses.reconstruction import SpectralLoss, kl_divergence
from monai_gen.networks.tuning.fast import accelerate


class _AdversarialLoss(PatchAdversarialLoss):
    def get_target_tensor(self, input: Tensor, target_is_real: bool) -> Tensor:
        """MONAI's is made on the host, and its upload waits for the device."""
        return input.new_full((), self.real_label if target_is_real else self.fake_label).expand_as(input)


class AutoencoderTrainer(BaseTrainer):
    """Maps ``batch[input_key]`` to ``batch[target_key]``, leaving out voxels where ``batch["valid"]`` is 0.

    ``state.output`` also has the posterior's ``mean`` and ``deviation``, and each term as ``NAME_loss``.

    Args:
        autoencoder: MONAI's ``AutoencoderKL``, ``AutoencoderKlMaisi`` or ``VQVAE``.
        input_key, target_key: entries of the batch. The target is by default the input. A target of whole numbers is
            taken as classes, and scored by cross-entropy alone.
        kl_weight, spectral_weight, adversarial_weight, perceptual_weight: each term's weight, beside 1 for L1.
        latent_dropout: the share of latent elements that are set to zero in training.
        encoder_freeze_step: after this many steps only the decoder trains, so latents stay valid.
        discriminator, discriminator_optimizer: a ``PatchDiscriminator``, trained with least squares, and its optimiser.
            Give it instance norm, so that a sample's score does not depend on its batch.
        adversarial_start: the step from which the discriminator trains and its terms count.
        feature_matching_weight: the weight of an L1 term on the discriminator's inner features.
        perceptual_loss: a module that is called with (prediction, target), such as MONAI's ``PerceptualLoss``.
        activation_checkpointing: recompute each block in the backward pass, to save memory.
        train_handlers, options: see ``BaseTrainer``.

    Example::

        optimizer = torch.optim.AdamW(autoencoder.parameters(), 1e-3)
        AutoencoderTrainer(autoencoder=autoencoder, optimizer=optimizer, train_data_loader=loader, max_steps=1000).run()
    """

    def __init__(
        self,
        *,
        autoencoder: nn.Module,
        input_key: str = "image",
        target_key: str | None = None,
        kl_weight: float = 1e-6,
        spectral_weight: float = 1.0,
        latent_dropout: float = 0.0,
        encoder_freeze_step: int | None = None,
        discriminator: nn.Module | None = None,
        discriminator_optimizer: Optimizer | OptimizerStep | None = None,
        adversarial_weight: float = 0.01,
        adversarial_start: int = 0,
        feature_matching_weight: float = 0.0,
        perceptual_loss: nn.Module | None = None,
        perceptual_weight: float = 0.1,
        activation_checkpointing: bool = False,
        train_handlers: Iterable | None = None,
        **options: Any,
    ) -> None:
        self.autoencoder = accelerate(autoencoder, checkpointing=activation_checkpointing)
        self._reconstruction = Reconstruction(autoencoder)
        super().__init__(network=self._reconstruction, **options)
        self.input_key, self.target_key = input_key, target_key or input_key
        self.latent_dropout, self.encoder_freeze_step = latent_dropout, encoder_freeze_step
        self.kl_weight, self.spectral_weight = kl_weight, spectral_weight
        self.spectral_loss = SpectralLoss(correlated_only=True)
        self.adversarial_weight, self.adversarial_start = adversarial_weight, adversarial_start
        self.feature_matching_weight = feature_matching_weight
        self.adversarial_loss = _AdversarialLoss(
            reduction="none", criterion="least_squares", no_activation_leastsq=True
        )
        self.perceptual_loss, self.perceptual_weight = perceptual_loss, perceptual_weight
        if perceptual_loss is not None:
            perceptual_loss.to(self.state.device)
        self.discriminator = discriminator if adversarial_weight or feature_matching_weight else None
        if self.discriminator is not None:
            if discriminator_optimizer is None:
                raise UserError("A discriminator needs a discriminator_optimizer.")
            accelerate(self.discriminator)
            self._critic, self.discriminator_step = self.add_network(
                "discriminator", self.discriminator, discriminator_optimizer
            )
            self._judge = self.compiled(self.discriminator)  # For the autoencoder's terms, so ranks exchange nothing.
            self.discriminator_step.accumulation_steps = self.optimizer_step.accumulation_steps
        check_autoencoder_loader(self, autoencoder, input_key)
        self._attach(None, None, train_handlers)

    def _is_adversarial(self, output: dict[str, Any]) -> bool:
        started = self.discriminator is not None and self.state.step >= self.adversarial_start
        return started and output["label"].is_floating_point()

    @property
    def _frozen(self) -> bool:
        return self.encoder_freeze_step is not None and self.state.step >= self.encoder_freeze_step

    def forward(self, batch: Batch) -> dict[str, Any]:
        pad_for_autoencoder(batch, self.autoencoder, self.input_key)
        image = entry(batch, self.input_key).float()
        target = image if self.target_key == self.input_key else entry(batch, self.target_key)
        if self._frozen:
            # The averaged encoder is the one that is stored, and that made the latents.
            self.optimizer_step.adopt_average(self._reconstruction.encoder_parameters())
        return {
            "image": image,
            "label": target,
            **self.model(image, self.random_like, self.latent_dropout, self._frozen),
        }

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        target, valid = output["label"], batch.get("valid")
        if "commitment" in output:
            terms = {"commitment": output["commitment"]}
        else:
            latent_valid = None if valid is None else max_pooled(valid, output["mean"].shape[2:])
            terms = {"kl": self.kl_weight * kl_divergence(output["mean"], output["deviation"], latent_valid)}
        if not target.is_floating_point():
            errors = F.cross_entropy(output["pred"], target[:, 0].long(), reduction="none")
            return {"cross_entropy": masked_mean(errors[:, None], valid), **terms}
        prediction = self._without_padding(output, valid)
        terms = {"l1": masked_mean((prediction - target).abs(), valid), **terms}
        if self.spectral_weight:
            terms["spectral"] = self.spectral_weight * self.spectral_loss(prediction, target)
        if self.perceptual_loss is not None:
            with self.autocast():
                terms["perceptual"] = self.perceptual_weight * self.perceptual_loss(prediction, target).float()
        return terms | (self._adversarial_terms(prediction, target) if self._is_adversarial(output) else {})

    def _adversarial_terms(self, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
        assert self.discriminator is not None
        self.discriminator.requires_grad_(False)
        *features, scores = self._layers(self._judge, prediction)
        terms = {"adversarial": self.adversarial_weight * self._least_squares(scores, real=True)}
        if self.feature_matching_weight:
            pairs = zip(features, self._layers(self._judge, target)[:-1], strict=True)
            distances = torch.stack([masked_mean((own - real).abs()) for own, real in pairs])
            terms["feature_matching"] = self.feature_matching_weight * distances.mean(0)
        self.discriminator.requires_grad_(True)
        return terms

    def backward(self, batch: Batch, output: dict[str, Any]) -> None:
        super().backward(batch, output)
        for parameter in self._reconstruction.encoder_parameters() if self._frozen else ():
            parameter.grad = None  # With a zero gradient, momentum would still move it.
        if self._is_adversarial(output):
            fake = self._without_padding(output, batch.get("valid")).detach()
            real_scores, fake_scores = self._layers(self._critic, torch.cat([output["label"], fake]))[-1].chunk(2)
            loss = (self._least_squares(real_scores, real=True) + self._least_squares(fake_scores, real=False)) / 2
            self.faults.observe(batch.get("case"), {"discriminator": loss})
            output["discriminator_loss"] = loss.mean()
            self.discriminator_step.backward(output["discriminator_loss"], len(fake))

    @staticmethod
    def _without_padding(output: dict[str, Any], valid: Tensor | None) -> Tensor:
        """The prediction with the target's own values in the padding, so that no term sees an error there."""
        return output["pred"] if valid is None else torch.where(valid > 0, output["pred"], output["label"])

    def _layers(self, discriminator: Callable, images: Tensor) -> list[Tensor]:
        """Each layer's output. The last is the scores."""
        with self.autocast():
            return [features.float() for features in discriminator(images)]

    def _least_squares(self, scores: Tensor, *, real: bool) -> Tensor:
        return masked_mean(self.adversarial_loss([scores], target_is_real=real, for_discriminator=True)[0])

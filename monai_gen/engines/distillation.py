"""Training of a light autoencoder, or of its decoder alone, in a frozen teacher's latent space."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from monai_gen.engines.batches import Batch
from monai_gen.engines.evaluators import AutoencoderEvaluator
from monai_gen.engines.trainer import BaseTrainer
from monai_gen.losses.masked import masked_mean
from monai_gen.losses.reconstruction import SpectralLoss
from monai_gen.networks import Codec
from monai_gen.networks.tuning.fast import accelerate, freeze, to_device
from monai_gen.utils.internals import frozen_twin_of


class _Decoding(nn.Module):
    def __init__(self, autoencoder: Any, codec: Codec | None) -> None:
        super().__init__()
        self.autoencoder, self.codec = autoencoder, codec or Codec()

    def compile_parts(self, compiled: Callable[[Callable], Callable]) -> None:
        """The codec uploads its statistics, which must stay outside a graph."""
        vars(self)["_decode"] = compiled(self._decode)

    def _decode(self, latent: Tensor) -> Tensor:
        return self.autoencoder.decode(latent).float()

    def forward(self, latent: Tensor) -> Tensor:
        return self._decode(self.codec.denormalize(latent))


class _EncodingAndDecoding(nn.Module):
    """All of the student's work in one forward pass, as data parallelism needs."""

    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, image: Tensor, teacher_latent: Tensor, noise: Tensor) -> dict[str, Tensor]:
        crossed = self.autoencoder.decode(teacher_latent).float()
        mean, deviation = (value.float() for value in self.autoencoder.encode(image))
        latent = mean + deviation * noise
        own = {"mean": mean, "deviation": deviation, "latent": latent}
        return {"pred": self.autoencoder.decode(latent).float(), "student_of_teacher": crossed, **own}


class DistillationTrainer(BaseTrainer):
    """Makes a student interchangeable with its teacher, both KL autoencoders, on ``batch["image"]``.

    The terms are ``l1`` and ``spectral`` against the image, and ``decoder``: the student's image of the teacher's
    latent against the teacher's own. If the student's encoder trains, ``latent`` matches the two posteriors, and
    ``encoder`` scores the teacher's image of the student's latent, with gradients through the frozen teacher.

    Args:
        student: the autoencoder to train, whose latent has the teacher's shape.
        teacher: the trained autoencoder. It is None if each batch already holds a ``latent`` and the teacher's
            ``image`` of it. The decoder then trains alone, by ``l1`` and ``spectral``.
        codec: without a teacher, it has the statistics by which ``latent`` was normalised.
        train_encoder: False trains the decoder alone, on the teacher's latents.
        teacher_weight, latent_weight, spectral_weight: the weights of ``decoder`` and ``encoder``, of ``latent``, and
            of ``spectral``, beside 1 for ``l1``.
        options: see ``BaseTrainer``.

    Example::

        optimizer = torch.optim.AdamW(student.parameters(), 1e-3)
        DistillationTrainer(
            student=student, teacher=autoencoder, optimizer=optimizer, train_data_loader=loader, max_steps=1000
        ).run()
    """

    def __init__(
        self,
        *,
        student: nn.Module,
        teacher: nn.Module | None = None,
        codec: Codec | None = None,
        train_encoder: bool = True,
        teacher_weight: float = 0.5,
        latent_weight: float = 1.0,
        spectral_weight: float = 1.0,
        **options: Any,
    ) -> None:
        self.autoencoder, self.train_encoder = accelerate(student), train_encoder and teacher is not None
        self.teacher: Any = None if teacher is None else accelerate(frozen_twin_of(teacher))
        self.teacher_weight, self.latent_weight = teacher_weight, latent_weight
        self.spectral_weight, self.spectral_loss = spectral_weight, SpectralLoss(correlated_only=True)
        decoding = _Decoding(student, codec if teacher is None else None)
        super().__init__(network=_EncodingAndDecoding(student) if self.train_encoder else decoding, **options)
        if self.teacher is not None:
            freeze(to_device(self.teacher, self.state.device))
            frozen: Any = self.teacher
            self._teacher_encode, self._teacher_decode = self.compiled(frozen.encode), self.compiled(frozen.decode)

    def forward(self, batch: Batch) -> dict[str, Any]:
        image = batch["image"].float()
        output = {"image": image, "label": image}
        if self.teacher is None:
            return output | {"pred": self.model(batch["latent"])}
        with torch.no_grad():
            mean, deviation = (value.float() for value in self._teacher_encode(image))
            noise = self.random_like("posterior", mean)
            latent = mean + deviation * noise
            decoded = self._teacher_decode(latent).float()
        output |= {"teacher_mean": mean, "teacher_deviation": deviation, "teacher": decoded}
        if not self.train_encoder:
            return output | dict.fromkeys(("pred", "student_of_teacher"), self.model(latent))
        output |= self.model(image, latent, noise)
        return output | {"teacher_of_student": self._teacher_decode(output["latent"]).float()}

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        image, valid = output["image"], batch.get("valid")

        def from_teacher(key: str) -> Tensor:
            return self.teacher_weight * masked_mean((output[key] - output["teacher"]).abs(), valid)

        prediction = output["pred"] if valid is None else torch.where(valid > 0, output["pred"], image)
        terms = {
            "l1": masked_mean((prediction - image).abs(), valid),
            "spectral": self.spectral_weight * self.spectral_loss(prediction, image),
        }
        if self.teacher is not None:
            terms["decoder"] = from_teacher("student_of_teacher")
        if self.train_encoder:
            gaps = sum((output[key] - output[f"teacher_{key}"]).abs() for key in ("mean", "deviation"))
            terms |= {"latent": self.latent_weight * masked_mean(gaps), "encoder": from_teacher("teacher_of_student")}  # type: ignore[arg-type]
        return terms


class LightDecoderEvaluator(AutoencoderEvaluator):
    """Scores a decoder's image of ``batch["latent"]`` against the teacher's, which is ``batch["image"]``."""

    def __init__(self, *, autoencoder: nn.Module, codec: Codec | None = None, **options: Any) -> None:
        super().__init__(network=_Decoding(autoencoder, codec), input_key="latent", target_key="image", **options)

    def _reconstruct(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

"""Training of a narrow autoencoder in a frozen teacher's latent space."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from monai_gen.engines.batches import Batch
from monai_gen.engines.trainer import BaseTrainer
from monai_gen.losses import SpectralLoss, masked_mean
from monai_gen.networks import accelerate
from monai_gen.networks.tuning.fast import freeze, to_device


class _StudentPass(nn.Module):
    def __init__(self, autoencoder: Any, encodes: bool) -> None:
        super().__init__()
        self.autoencoder, self.encodes = autoencoder, encodes

    def forward(
        self, image: Tensor, teacher_latent: Tensor, draw: Callable[[Tensor, Tensor], Tensor]
    ) -> dict[str, Tensor]:
        crossed = self.autoencoder.decode(teacher_latent).float()
        if not self.encodes:
            return {"pred": crossed, "student_of_teacher": crossed}
        mean, deviation = (value.float() for value in self.autoencoder.encode(image))
        latent = draw(mean, deviation)
        own = {"mean": mean, "deviation": deviation, "latent": latent}
        return {"pred": self.autoencoder.decode(latent).float(), "student_of_teacher": crossed, **own}


class DistillationTrainer(BaseTrainer):
    """Makes a student interchangeable with its teacher, both KL autoencoders, on ``batch["image"]``.

    The terms are ``l1`` and ``spectral`` against the image, and ``decoder``: the student's image of the teacher's
    latent against the teacher's own. If the student's encoder trains, ``latent`` matches the two posteriors, and
    ``encoder`` scores the teacher's image of the student's latent, with gradients through the frozen teacher.

    Args:
        train_encoder: False trains the decoder alone, on the teacher's latents.
        options: see ``BaseTrainer``.
    """

    def __init__(
        self,
        *,
        student: nn.Module,
        teacher: nn.Module,
        train_encoder: bool = True,
        teacher_weight: float = 0.5,
        latent_weight: float = 1.0,
        spectral_weight: float = 1.0,
        **options: Any,
    ) -> None:
        self.autoencoder, self.teacher = accelerate(student), accelerate(teacher)
        self.teacher_weight, self.latent_weight = teacher_weight, latent_weight
        self.spectral_weight, self.spectral_loss = spectral_weight, SpectralLoss(correlated_only=True)
        super().__init__(network=_StudentPass(student, train_encoder), **options)
        freeze(to_device(teacher, self.state.device))

    def forward(self, batch: Batch) -> dict[str, Any]:
        image = batch["image"].float()
        teacher: Any = self.teacher

        def draw(mean: Tensor, deviation: Tensor) -> Tensor:
            return mean + deviation * self.random_like("posterior", mean)

        with torch.no_grad():
            mean, deviation = (value.float() for value in teacher.encode(image))
            latent = draw(mean, deviation)
            taught = {"teacher_mean": mean, "teacher_deviation": deviation, "teacher": teacher.decode(latent).float()}
        output = {"image": image, "label": image, **taught, **self.model(image, latent, draw)}
        if "latent" in output:
            output["teacher_of_student"] = teacher.decode(output["latent"]).float()
        return output

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        image, valid = output["image"], batch.get("valid")

        def from_teacher(key: str) -> Tensor:
            return self.teacher_weight * masked_mean((output[key] - output["teacher"]).abs(), valid)

        prediction = output["pred"] if valid is None else torch.where(valid > 0, output["pred"], image)
        terms = {
            "l1": masked_mean((prediction - image).abs(), valid),
            "spectral": self.spectral_weight * self.spectral_loss(prediction, image),
            "decoder": from_teacher("student_of_teacher"),
        }
        if "latent" in output:
            gaps = sum((output[key] - output[f"teacher_{key}"]).abs() for key in ("mean", "deviation"))
            terms |= {"latent": self.latent_weight * masked_mean(gaps), "encoder": from_teacher("teacher_of_student")}  # type: ignore[arg-type]
        return terms

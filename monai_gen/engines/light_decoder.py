"""Training of a light decoder on a teacher's own samples."""

from typing import Any

import torch
from torch import Tensor, nn

from monai_gen.devices import autocast
from monai_gen.engines.batches import Batch
from monai_gen.engines.evaluators import BaseEvaluator
from monai_gen.engines.trainer import BaseTrainer
from monai_gen.losses import SpectralLoss, masked_mean
from monai_gen.metrics.fidelity import psnr, ssim
from monai_gen.networks import Codec, accelerate


class _Decoding(nn.Module):
    def __init__(self, autoencoder: Any, codec: Codec | None) -> None:
        super().__init__()
        self.autoencoder, self.codec = autoencoder, codec or Codec()

    def forward(self, latent: Tensor) -> Tensor:
        return self.autoencoder.decode(self.codec.denormalize(latent)).float()


class LightDecoderTrainer(BaseTrainer):
    """Trains an autoencoder's decoder to turn ``batch["latent"]`` into ``batch["image"]``, by ``l1`` and ``spectral``.

    Args:
        codec: has the statistics by which the latent was normalised. Its autoencoder is not used.
        options: see ``BaseTrainer``.
    """

    def __init__(
        self, *, autoencoder: nn.Module, codec: Codec | None = None, spectral_weight: float = 1.0, **options: Any
    ) -> None:
        self.spectral_weight, self.spectral_loss = spectral_weight, SpectralLoss(correlated_only=True)
        super().__init__(network=_Decoding(accelerate(autoencoder), codec), **options)

    def forward(self, batch: Batch) -> dict[str, Any]:
        return {"image": batch["image"], "label": batch["image"], "pred": self.model(batch["latent"])}

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        image, valid = output["image"], batch.get("valid")
        prediction = output["pred"] if valid is None else torch.where(valid > 0, output["pred"], image)
        spectral = self.spectral_weight * self.spectral_loss(prediction, image)
        return {"l1": masked_mean((prediction - image).abs(), valid), "spectral": spectral}


class LightDecoderEvaluator(BaseEvaluator):
    """``psnr`` and ``ssim`` of the decoder's image against the teacher's, for a range of 1."""

    def __init__(self, *, autoencoder: nn.Module, codec: Codec | None = None, **options: Any) -> None:
        super().__init__(network=_Decoding(autoencoder, codec), **options)

    def evaluate(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Tensor]]:
        image, valid = batch["image"], batch.get("valid")
        with autocast(self.precision, image.device):
            prediction = self.network(batch["latent"])
        scores = {"psnr": psnr(prediction, image, valid), "ssim": ssim(prediction, image, valid)}
        return {"image": image, "label": image, "pred": prediction}, scores

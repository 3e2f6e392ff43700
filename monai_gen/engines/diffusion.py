"""Training of a denoiser, for any process and any conditioners."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from monai_gen.diffusion.process import shift_levels
from monai_gen.diffusion.student import NOT_TRAINABLE, StudentProcess
from monai_gen.engines.batches import Batch
from monai_gen.engines.first_pass import prepare_diffusion
from monai_gen.engines.images import latent_of
from monai_gen.engines.trainer import BaseTrainer
from monai_gen.errors import UserError
from monai_gen.losses import RoiWeights
from monai_gen.losses.image_space import ImageSpaceLoss
from monai_gen.losses.masked import masked_mean
from monai_gen.networks import Codec, Denoiser
from monai_gen.utils.devices import send
from monai_gen.utils.host_copies import on_host, uploaded

ElementwiseLoss = Callable[[Tensor, Tensor], Tensor]

_NAMED_LOSSES: dict[str, ElementwiseLoss] = {
    "l1": lambda prediction, target: F.l1_loss(prediction, target, reduction="none"),
    "l2": lambda prediction, target: F.mse_loss(prediction, target, reduction="none"),
}


def elementwise_loss(loss: str | ElementwiseLoss) -> ElementwiseLoss:
    if isinstance(loss, str) and loss not in _NAMED_LOSSES:
        raise UserError(f"The loss is '{loss}'. Use l1, l2, or a loss with reduction='none'.")
    return _NAMED_LOSSES[loss] if isinstance(loss, str) else loss


class DiffusionTrainer(BaseTrainer):
    """Noises the latent of ``batch["image"]`` and trains the denoiser to predict its process's target.

    ``sample_timesteps``, ``sample_noise`` and ``loss_weights`` are the hooks to override. ``state.output`` has
    ``image`` (as given), ``label`` (the label map, or else the target), ``clean`` (the normalised latent), ``noisy``,
    ``pred``, ``target``, ``timesteps`` and ``loss``. A batch is padded to a size that the networks take.

    Args:
        denoiser: the U-Net with its scheduler and conditioners.
        codec: encodes the images, and normalises their latents. If it has no ``shift`` and ``scale``, it gets them
            from the loader's first 256 batches. Without an autoencoder, the loader gives voxels or ready latents.
        loss_function: ``l1``, ``l2``, or a function of (prediction, target) that keeps their shape.
        dropout: by conditioner's name or kind, the share of samples that get its null value, which guidance needs.
        time_shift: above 1, training spends more of its samples at high noise, where layout is decided.
        roi: weights the loss over small structures of ``batch["label"]``.
        hidden_weight: weights the loss over ``batch["region"]``, which is all that inpainting keeps of a sample.
        image_loss: a term on decoded predictions.
        train_handlers, options: see ``BaseTrainer``.

    Example::

        denoiser, optimizer = Denoiser(unet, RFlowScheduler()), torch.optim.AdamW(unet.parameters(), 1e-3)
        DiffusionTrainer(denoiser=denoiser, optimizer=optimizer, train_data_loader=loader, max_steps=1000).run()
    """

    def __init__(
        self,
        *,
        denoiser: Denoiser,
        codec: Codec | None = None,
        loss_function: str | ElementwiseLoss = "l2",
        dropout: Mapping[str, float] | None = None,
        time_shift: float = 1.0,
        roi: RoiWeights | None = None,
        hidden_weight: float = 1.0,
        image_loss: ImageSpaceLoss | None = None,
        train_handlers: Iterable | None = None,
        **options: Any,
    ) -> None:
        if isinstance(denoiser.process, StudentProcess):
            raise UserError(f"The model {NOT_TRAINABLE}")
        self.denoiser, self.process, self.codec = denoiser, denoiser.process, codec or Codec()
        self.loss_function, self.time_shift = elementwise_loss(loss_function), time_shift
        self.dropout, self.roi, self.image_loss = denoiser.by_name(dropout or {}), roi, image_loss
        self.hidden = None if hidden_weight == 1 else RoiWeights([1], hidden_weight)
        super().__init__(network=denoiser, **options)
        prepare_diffusion(self, denoiser, self.codec, is_given=codec is not None)
        self._attach(None, None, train_handlers)

    def sample_timesteps(self, latent: Tensor) -> Tensor:
        """(B,) timesteps, on the CPU."""
        levels = self.process.training_levels(self.uniform("time", len(latent)), latent.shape[2:])
        return self.process.timesteps(shift_levels(levels, self.time_shift))

    def sample_noise(self, latent: Tensor) -> Tensor:
        return self.random_like("noise", latent)

    def loss_weights(self, batch: Batch, output: dict[str, Any]) -> Tensor | float:
        """A factor on the elementwise loss, in any shape that broadcasts to the latent's."""
        shape = output["pred"].shape[2:]
        weights = self.roi(batch["label"], shape) if self.roi and self.roi.labels and "label" in batch else 1.0
        if self.hidden is None or "region" not in batch:
            return weights
        hidden = self.hidden(batch["region"], shape)
        # With a mean of 1, a sample with a large region does not outweigh one with a lesion's.
        return weights * hidden / hidden.mean(tuple(range(2, hidden.ndim)), keepdim=True)

    def forward(self, batch: Batch) -> dict[str, Any]:
        clean = latent_of(batch, self.codec, self.denoiser.unet, self.random_like)
        noise = self.sample_noise(clean)
        timesteps = uploaded(self.sample_timesteps(clean), lambda drawn: send(drawn, clean.device))
        target, noisy = self.process.target(clean, noise, timesteps), self.process.add_noise(clean, noise, timesteps)
        return {
            "image": batch["image"],
            "label": batch.get("label", target),
            "clean": clean,
            "noisy": noisy,
            "target": target,
            "timesteps": timesteps,
            **self.predict(noisy, timesteps, self.denoiser.inputs(batch, self.dropped(self.dropout, len(clean)))),
        }

    def predict(self, noisy: Tensor, timesteps: Tensor, inputs: dict[str, Any]) -> dict[str, Tensor]:
        """Call the denoiser. Returns ``pred``, and whatever else the losses need."""
        return {"pred": self.model(noisy, timesteps, inputs)}

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        error, weights = self.loss_function(output["pred"], output["target"]), self.loss_weights(batch, output)
        if error.shape == output["pred"].shape:
            terms = {"denoising": masked_mean(error * weights, batch.get("valid"))}
        elif isinstance(weights, Tensor) or "valid" in batch:
            raise UserError("loss_function must keep its input's shape to be weighted or masked. Use reduction='none'.")
        else:
            terms = {"denoising": error * weights}
        if self.image_loss is not None:
            timesteps, clean = output["timesteps"], output["clean"]
            predicted = self.process.split(output["pred"], output["noisy"], timesteps)[0]
            levels = self.process.levels(on_host(timesteps))
            with self.autocast():
                terms["image"] = self.image_loss(predicted, clean, levels, batch.get("valid"))
        return terms

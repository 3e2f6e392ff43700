"""The MONAI model zoo's ControlNet trainer, as a layer over ours."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from monai.engines.utils import default_metric_cmp_fn
from monai.inferers import Inferer, SimpleInferer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from monai_gen.engines.batches import batch_to_device
from monai_gen.engines.controlnet import ControlNetTrainer
from monai_gen.losses import RoiWeights
from monai_gen.networks import Codec, Denoiser
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.conditioners.unet_inputs import conditioners_for


class MAISIControlNetTrainer(ControlNetTrainer):
    """Takes the arguments of the ``maisi_ct_generative`` bundle's trainer, so that only its ``_target_`` changes.

    As there, the batch's spacing and regions are already multiplied by 100, noise and then times come from PyTorch's
    global generator, and the ROI is resized by nearest neighbour.

    Args:
        device, max_epochs, train_data_loader, optimizer, loss_function: as in MONAI's ``SupervisedTrainer``.
        controlnet, diffusion_unet: the network to train, and the frozen one that it steers.
        inferer: it is called as ``inferer(noisy, denoiser, timesteps, inputs)``.
        noise_scheduler: a MONAI scheduler, which sets what the U-Net predicts.
        epoch_length, non_blocking, prepare_batch, iteration_update, postprocessing: as in ``SupervisedTrainer``.
        key_train_metric, additional_metrics, metric_cmp_fn, train_handlers: as in ``SupervisedTrainer``.
        event_names, event_to_attr, decollate, optim_set_to_none, to_kwargs: as in ``SupervisedTrainer``.
        amp, amp_kwargs: ``amp`` means fp16, unless ``amp_kwargs`` has a ``dtype``.
        hyper_kwargs: any of ``weighted_loss``, ``weighted_loss_label`` and ``scale_factor``.

    Example::

        loss, scheduler = torch.nn.L1Loss(reduction="none"), DDPMScheduler()
        MAISIControlNetTrainer("cpu", 10, loader, controlnet, unet, optimizer, loss, SimpleInferer(), scheduler).run()
    """

    def __init__(
        self,
        device: str | torch.device,
        max_epochs: int,
        train_data_loader: Iterable,
        controlnet: nn.Module,
        diffusion_unet: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: Callable,
        inferer: Inferer | None,
        noise_scheduler: Any,
        epoch_length: int | None = None,
        non_blocking: bool = False,
        prepare_batch: Callable = batch_to_device,
        iteration_update: Callable | None = None,
        postprocessing: Callable | None = None,
        key_train_metric: Mapping[str, Any] | None = None,
        additional_metrics: Mapping[str, Any] | None = None,
        metric_cmp_fn: Callable = default_metric_cmp_fn,
        train_handlers: Sequence | None = None,
        amp: bool = False,
        event_names: list | None = None,
        event_to_attr: dict | None = None,
        decollate: bool = True,
        optim_set_to_none: bool = False,
        to_kwargs: dict | None = None,
        amp_kwargs: dict | None = None,
        hyper_kwargs: dict | None = None,
    ) -> None:
        hyper = hyper_kwargs or {}
        # The zoo's multi-GPU config wraps the networks itself. Here the base trainer does.
        controlnet, diffusion_unet = (
            network.module if isinstance(network, DistributedDataParallel) else network
            for network in (controlnet, diffusion_unet)
        )
        self.controlnet, self.diffusion_unet, self.noise_scheduler = controlnet, diffusion_unet, noise_scheduler
        self.inferer, self.hyper_kwargs = inferer or SimpleInferer(), hyper
        conditioners = [*conditioners_for(diffusion_unet), MaskConditioner()]
        reduced = "bf16" if (amp_kwargs or {}).get("dtype") == torch.bfloat16 else "fp16"
        super().__init__(
            denoiser=Denoiser(diffusion_unet, noise_scheduler, conditioners=conditioners, controlnet=controlnet),
            codec=Codec(scale=float(hyper.get("scale_factor", 1.0))),
            roi=RoiWeights(hyper.get("weighted_loss_label") or (), hyper.get("weighted_loss", 1.0), resize="nearest"),
            precision=reduced if amp else "fp32",
            seed=None,
            device=device,
            max_epochs=max_epochs,
            train_data_loader=train_data_loader,
            optimizer=optimizer,
            loss_function=loss_function,
            epoch_length=epoch_length,
            non_blocking=non_blocking,
            prepare_batch=prepare_batch,
            iteration_update=iteration_update,
            postprocessing=postprocessing,
            key_train_metric=key_train_metric,
            additional_metrics=additional_metrics,
            metric_cmp_fn=metric_cmp_fn,
            train_handlers=train_handlers,
            event_names=event_names,
            event_to_attr=event_to_attr,
            decollate=decollate,
            to_kwargs=to_kwargs,
        )
        self.optimizer_step.set_to_none = optim_set_to_none

    def sample_noise(self, latent: Tensor) -> Tensor:
        return torch.randn(latent.shape).to(latent.device)

    def sample_timesteps(self, latent: Tensor) -> Tensor:
        return torch.randint(self.noise_scheduler.num_train_timesteps, (len(latent),))

    def predict(self, noisy: Tensor, timesteps: Tensor, inputs: dict[str, Any]) -> dict[str, Tensor]:
        return {"pred": self.inferer(noisy, self.model, timesteps, inputs)}

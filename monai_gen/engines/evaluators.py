"""Validation that gives the same figure for the same weights, on any number of ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import Evaluator, IterationEvents, Workflow
from torch import Tensor, nn

from monai_gen import distributed
from monai_gen.engines.amp import precision_with_amp
from monai_gen.engines.batches import Batch, batch_to_device, entry, prepared_batch
from monai_gen.engines.diffusion import ElementwiseLoss, elementwise_loss
from monai_gen.engines.images import latent_of, pad_for_autoencoder
from monai_gen.engines.optimizer_step import OptimizerStep
from monai_gen.engines.workflow import HandlerFriendly
from monai_gen.inferers.sampler import sample_latent
from monai_gen.losses.masked import masked_mean
from monai_gen.metrics.fidelity import dice, psnr, ssim
from monai_gen.networks import Codec, Denoiser
from monai_gen.networks.autoencoders import reconstructed
from monai_gen.networks.history import histories_of, keep_to_training
from monai_gen.networks.tuning.fast import to_device
from monai_gen.utils.devices import autocast, resolve_device
from monai_gen.utils.seeding import torch_generator


class BaseEvaluator(HandlerFriendly, Evaluator):
    """A ``monai.engines.Evaluator``. A subclass overrides ``evaluate``, whose scores are averaged over every rank's
    cases into ``state.metrics``.

    Args:
        network: what is validated.
        val_data_loader: gives this rank's batches.
        weights: the trainer's ``OptimizerStep``, to validate its EMA.
        device, precision, amp, amp_kwargs: see ``BaseTrainer``.
        prepare_batch, key_val_metric, additional_metrics, val_handlers, workflow_options: as in MONAI's evaluators.
    """

    def __init__(
        self,
        *,
        network: nn.Module,
        val_data_loader: Iterable,
        weights: OptimizerStep | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
        amp: bool | None = None,
        amp_kwargs: Mapping[str, Any] | None = None,
        prepare_batch: Callable = batch_to_device,
        key_val_metric: Mapping[str, Any] | None = None,
        additional_metrics: Mapping[str, Any] | None = None,
        val_handlers: Iterable | None = None,
        **workflow_options: Any,
    ) -> None:
        super().__init__(resolve_device(device), val_data_loader, prepare_batch=prepare_batch, **workflow_options)
        precision = precision_with_amp(precision, amp, amp_kwargs, self.state.device)
        self.network, self.weights, self.precision = to_device(network, self.state.device), weights, precision
        self._scores: list[dict[str, list[float]]] = []
        self.add_event_handler(Events.EPOCH_COMPLETED, self._average_scores)
        self._attach(key_val_metric, additional_metrics, val_handlers)

    def evaluate(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """``state.output``, and each score by name with one value for each sample."""
        raise NotImplementedError

    def fixed_noise(self, batch: Batch, seed: int) -> Tensor:
        """Noise in the shape of ``batch["image"]``, which is the same for a case at every validation."""
        like = batch["image"]
        cases = batch.get("case") or [(self.state.iteration, index) for index in range(len(like))]
        draws = [torch.randn(like.shape[1:], generator=torch_generator(seed, "validation", case)) for case in cases]
        return torch.stack(draws).to(like.device)

    def _iteration(self, engine: Workflow, batchdata: Any) -> Any:
        with self.mode(self.network):
            engine.state.output, scores = self.evaluate(prepared_batch(engine, batchdata))
        self._scores.append({name: values.tolist() for name, values in scores.items()})
        engine.fire_event(IterationEvents.FORWARD_COMPLETED)
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

    def _average_scores(self) -> None:
        batches = [batch for share in distributed.gather(self._scores) for batch in share]
        for name in batches[0] if batches else ():
            values = [value for batch in batches for value in batch[name]]
            self.state.metrics[name] = sum(values) / len(values)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self._scores = []
        with self.weights.averaged() if self.weights else nullcontext():
            if self.state.epoch_length == 0:
                # A rank without cases must still meet the others where metrics are summed.
                self.state.epoch = self.state.max_epochs = global_epoch
                for event in (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED):
                    self.fire_event(event)
            else:
                super().run(max(global_epoch, 1))


class AutoencoderEvaluator(BaseEvaluator):
    """Scores the posterior mean's reconstruction by ``psnr`` and ``ssim`` for a range of 1, or classes by ``dice``.

    Args:
        input_key, target_key: entries of the batch. The target is by default the input.
        options: ``network``, ``val_data_loader``, ``weights`` and the other arguments of ``BaseEvaluator``.

    Example::

        evaluator = AutoencoderEvaluator(network=autoencoder, val_data_loader=loader)
        evaluator.run()
        print(evaluator.state.metrics["psnr"])
    """

    def __init__(self, *, input_key: str = "image", target_key: str | None = None, **options: Any) -> None:
        self.input_key, self.target_key = input_key, target_key or input_key
        super().__init__(**options)

    def _reconstruct(self, inputs: Tensor) -> Tensor:
        return reconstructed(self.network, inputs)

    def evaluate(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Tensor]]:
        pad_for_autoencoder(batch, self.network, self.input_key)
        image, target, valid = entry(batch, self.input_key).float(), entry(batch, self.target_key), batch.get("valid")
        with autocast(self.precision, image.device):
            prediction = self._reconstruct(image).float()
        if target.is_floating_point() or self.target_key == self.input_key:
            target = target.float()
            scores = {"psnr": psnr(prediction, target, valid), "ssim": ssim(prediction, target, valid)}
        else:
            pairs = zip(prediction.argmax(1, keepdim=True), target, strict=True)
            scores = {"dice": torch.tensor([dice(*pair, range(prediction.shape[1])) for pair in pairs]).nan_to_num(1.0)}
        return {"image": target, "label": target, "pred": prediction}, scores


class DiffusionEvaluator(BaseEvaluator):
    """Scores a denoiser by ``loss`` and ``loss_at_LEVEL``, with noise that is fixed for each case.

    Args:
        denoiser, codec, loss_function: see ``DiffusionTrainer``.
        levels: the noise levels to score, from 0 (clean) to 1 (noise).
        seed: the seed of the noise.
        options: ``val_data_loader``, ``weights`` and the other arguments of ``BaseEvaluator``.

    Example::

        evaluator = DiffusionEvaluator(denoiser=denoiser, val_data_loader=loader)
        evaluator.run()
        print(evaluator.state.metrics["loss"])
    """

    def __init__(
        self,
        *,
        denoiser: Denoiser,
        codec: Codec | None = None,
        loss_function: str | ElementwiseLoss = "l2",
        levels: Sequence[float] = (0.1, 0.3, 0.5, 0.7, 0.9),
        seed: int = 0,
        **options: Any,
    ) -> None:
        self.denoiser, self.codec, self.levels, self.seed = denoiser, codec or Codec(), levels, seed
        self.loss_function = elementwise_loss(loss_function)
        super().__init__(network=denoiser, **options)

    def evaluate(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Tensor]]:
        keep_to_training(self.denoiser, self.codec)
        process, clean = self.denoiser.process, latent_of(batch, self.codec, self.denoiser.unet)
        noise, scores = self.fixed_noise(batch | {"image": clean}, self.seed), {}
        with autocast(self.precision, clean.device):
            conditions = self.denoiser.prepare(batch)
            for level in self.levels:
                timesteps = process.timesteps(torch.full((len(clean),), level)).to(clean.device)
                prediction = self.denoiser(process.add_noise(clean, noise, timesteps), timesteps, conditions)
                target = process.target(clean, noise, timesteps)
                scores[f"loss_at_{level}"] = masked_mean(self.loss_function(prediction, target), batch.get("valid"))
        loss = torch.stack(list(scores.values())).mean(0)
        output = {"image": batch["image"], "label": batch.get("label", target), "pred": prediction, "target": target}
        return output | {"loss": loss.mean()}, {"loss": loss, **scores}


class SampleEvaluator(BaseEvaluator):
    """Samples for each held-out case, from fixed noise, for the metrics of ``monai_gen.metrics`` to score.

    ``state.output`` has the decoded sample as ``pred``, the decoded real latent as ``image``, and any ``label``.

    Args:
        denoiser: the network to sample from.
        codec: normalises and decodes latents. The loader gives latents, unless ``monai_gen.network`` made the
            denoiser's networks and their trainer took images.
        inferer: a ``Sampler``, or a function like it.
        guidance: a scale for each conditioner, by name.
        seed: the seed of the noise.
        options: ``val_data_loader``, ``weights`` and the other arguments of ``BaseEvaluator``.

    Example::

        evaluator = SampleEvaluator(denoiser=denoiser, codec=codec, inferer=Sampler(), val_data_loader=loader)
        evaluator.run()
        sample = evaluator.state.output["pred"]
    """

    def __init__(
        self,
        *,
        denoiser: Denoiser,
        codec: Codec,
        inferer: Callable[..., Tensor],
        guidance: Mapping[str, float] | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        self.denoiser, self.codec, self.inferer, self.guidance, self.seed = denoiser, codec, inferer, guidance, seed
        super().__init__(network=denoiser, **options)

    def evaluate(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if any(own.latents and own.latents.encoder for own in histories_of(self.denoiser)):
            keep_to_training(self.denoiser, self.codec)
            real = latent_of(batch, self.codec, self.denoiser.unet)
        else:
            real = self.codec.normalize(batch["image"])
        noise = self.fixed_noise(batch | {"image": real}, self.seed)
        sample = sample_latent(
            self.inferer, self.denoiser, batch, noise, guidance=self.guidance, precision=self.precision
        )
        labels = {"label": batch["label"]} if "label" in batch else {}
        return {"image": self.codec.decode(real), "pred": self.codec.decode(sample), **labels}, {}

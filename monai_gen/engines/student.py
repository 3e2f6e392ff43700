"""Training of a few-step student on its teacher's trajectories."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from monai_gen.diffusion.student import StudentProcess
from monai_gen.engines.batches import Batch
from monai_gen.engines.diffusion import ElementwiseLoss, elementwise_loss
from monai_gen.engines.evaluators import BaseEvaluator
from monai_gen.engines.trainer import BaseTrainer
from monai_gen.errors import UserError
from monai_gen.losses import RoiWeights
from monai_gen.losses.masked import masked_mean
from monai_gen.networks import Denoiser
from monai_gen.utils.devices import autocast

# Moving a target adds to the error that moves it. The limit keeps a student that is still far off from running away.
_MAX_PUSH = 0.3


class StudentCalls(nn.Module):
    """All of a student's calls in one forward pass, as data parallelism needs, with the mask embedded once."""

    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__()
        if not isinstance(denoiser.process, StudentProcess):
            raise UserError("A student's denoiser needs a StudentProcess as its scheduler.")
        self.denoiser, self.process = denoiser, denoiser.process
        self._times = self.process.call_timesteps
        times = torch.tensor(self._times)
        self._norms, self._taus = sum(self.process.mixture(times)).tolist(), self.process.taus  # type: ignore[union-attr]
        # A call's mean velocity, ``eps - x0``, is linear in its prediction and its input.
        basis = torch.eye(2).expand(len(times), 2, 2)
        clean, noise = self.process.split(basis[:, 0], basis[:, 1], times)
        self._slopes = (noise - clean).tolist()

    def forward(self, position: Tensor, inputs: dict[str, Any]) -> Tensor:
        """Where each call ends, as (B, calls, C, ...), when the first starts at ``position``.

        Each starts where the last one ended, so it learns to mend that one's error. No gradient passes between them.
        """
        inputs, ends = self.denoiser.embedded(inputs), []
        for index, (of_prediction, of_input) in enumerate(self._slopes):
            noisy = position * self._norms[index]
            timesteps = torch.full((len(position),), self._times[index], device=position.device)
            velocity = of_prediction * self.denoiser(noisy, timesteps, inputs) + of_input * noisy
            ends.append(position + (self._taus[index + 1] - self._taus[index]) * velocity)
            position = ends[-1].detach()
        return torch.stack(ends, dim=1)


def _starts(batch: Batch) -> Tensor:
    return batch["positions"].unflatten(1, (-1, batch["image"].shape[1]))


class StudentTrainer(BaseTrainer):
    """Makes each of the denoiser's few Euler steps end where its teacher was, on batches of ``TrajectoryPatches``.

    There is a term ``call_N`` for each call: the error at the step's end over the step's length, which is the error of
    its mean velocity. ``state.output`` has the teacher's latent as ``image`` and the student's as ``pred``, and every
    step's end as ``ends`` and ``target``.

    Args:
        denoiser: one with a ``StudentProcess``. It learns fastest from its teacher's weights.
        loss_function: ``l1``, ``l2``, or a function of (prediction, target) that keeps their shape.
        variety_weight: a regression gives up the share of the teacher's variety that it cannot predict. So each target
            moves away from the student's sample from other noise, by this weight times the ratio of two squared
            distances from the teacher's latent: the student's, and that other sample's. To first order, 1 restores
            the variance, and a student without error keeps its targets. It takes one more pass, without gradients.
        roi: weights the loss over small structures of ``batch["label"]``.
        options: see ``BaseTrainer``.

    Example::

        model = StudentModel("student", base_model="output/model")
        denoiser = Denoiser(model.start_network("unet"), model.student_process(num_calls=2, guidance={}))
        optimizer = torch.optim.AdamW(denoiser.parameters(), 1e-4)
        StudentTrainer(denoiser=denoiser, optimizer=optimizer, train_data_loader=trajectories, max_steps=1000).run()
    """

    def __init__(
        self,
        *,
        denoiser: Denoiser,
        loss_function: str | ElementwiseLoss = "l1",
        variety_weight: float = 0.0,
        roi: RoiWeights | None = None,
        **options: Any,
    ) -> None:
        calls = StudentCalls(denoiser)
        self.denoiser, self.lengths = denoiser, [tau - following for tau, following in pairwise(calls.process.taus)]
        self.loss_function, self.roi = elementwise_loss(loss_function), roi
        self.variety_weight, self.process = variety_weight, calls.process
        super().__init__(network=calls, **options)
        self._other_sample = self.compiled(calls)  # It has no gradients for the ranks to exchange.

    def forward(self, batch: Batch) -> dict[str, Any]:
        starts, latent, inputs = _starts(batch), batch["image"], self.denoiser.inputs(batch)
        ends = self.model(starts[:, 0], inputs)
        target = torch.cat([starts[:, 1:], latent[:, None]], dim=1)
        if self.variety_weight:
            push = self._push(batch, inputs, ends[:, -1])
            target = target + torch.stack([(1 - tau) * push for tau in self.process.taus[1:]], dim=1)
        label = batch.get("label", latent)
        return {"image": latent, "label": label, "pred": ends[:, -1], "ends": ends, "target": target}

    @torch.no_grad()
    def _push(self, batch: Batch, inputs: dict[str, Any], predicted: Tensor) -> Tensor:
        """What ``variety_weight`` adds to the teacher's latent."""
        latent, valid = batch["image"], batch.get("valid")
        norm = float(sum(self.process.mixture(torch.tensor(self.process.call_timesteps[0]))))
        away = latent - self._other_sample(self.random_like("variety", latent) / norm, inputs)[:, -1]
        error, distance = (masked_mean(gap.square(), valid) for gap in (latent - predicted, away))
        share = (self.variety_weight * error / distance.clamp_min(1e-12)).clamp_max(_MAX_PUSH)
        return share.view(-1, *[1] * (latent.ndim - 1)) * away

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        weights = self.roi(batch["label"], output["pred"].shape[2:]) if self.roi and self.roi.labels else 1.0
        terms = {}
        for index, length in enumerate(self.lengths):
            error = self.loss_function(output["ends"][:, index] / length, output["target"][:, index] / length)
            terms[f"call_{index + 1}"] = masked_mean(error * weights, batch.get("valid")) / len(self.lengths)
        return terms

    def sample(self, batch: Batch) -> Tensor:
        """The student's latent from the batch's noise."""
        with self.autocast():
            return self.network(_starts(batch)[:, 0], self.denoiser.inputs(batch))[:, -1]


class StudentEvaluator(BaseEvaluator):
    """``loss``: the RMS error of the student's latent from the teacher's noise, over the deviation of the teacher's."""

    def __init__(self, *, denoiser: Denoiser, **options: Any) -> None:
        self.denoiser = denoiser
        super().__init__(network=StudentCalls(denoiser), **options)

    def evaluate(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Tensor]]:
        latent = batch["image"]
        with autocast(self.precision, latent.device):
            sample = self.network(_starts(batch)[:, 0], self.denoiser.inputs(batch))[:, -1]
        loss = masked_mean((sample - latent).square(), batch.get("valid")).sqrt() / latent.flatten(1).std(1)
        return {"image": latent, "label": batch.get("label", latent), "pred": sample}, {"loss": loss}

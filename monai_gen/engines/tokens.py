"""Training and validation of a token model, and its likelihood maps."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from monai.engines import Workflow
from torch import Tensor
from torch.utils.data import default_collate

from monai_gen import distributed
from monai_gen.data.cases import Case
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io.formats import read_image, write_volume
from monai_gen.data.volume import Volume, crop_to
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.engines.batches import Batch, batch_to_device
from monai_gen.engines.evaluators import BaseEvaluator
from monai_gen.engines.images import latent_of
from monai_gen.engines.trainer import BaseTrainer
from monai_gen.engines.workflow import JobEngine
from monai_gen.errors import UserError
from monai_gen.networks import Codec
from monai_gen.networks.token_model import TokenModel
from monai_gen.utils.background import Prefetcher
from monai_gen.utils.devices import autocast
from monai_gen.utils.output_folder import OutputFolder

logger = logging.getLogger(__name__)


class TokenTrainer(BaseTrainer):
    """Next-token training on the VQ latent ``batch["image"]``, leaving out where ``batch["valid"]`` is 0.

    ``state.output`` has the tokens as ``label``, the logits as ``pred``, and the batch's ``perplexity``.

    Args:
        token_model: the transformer with its codebook and conditioners.
        codec: encodes the images, and normalises their latents. Without an autoencoder, the loader gives latents.
        dropout: by conditioner's name or kind, the share of samples that get its null value.
        options: see ``BaseTrainer``.

    Example::

        token_model = ModelFolder.open("output").token_model().requires_grad_(True)
        optimizer = torch.optim.AdamW(token_model.parameters(), 1e-4)
        TokenTrainer(token_model=token_model, optimizer=optimizer, train_data_loader=loader, max_steps=1000).run()
    """

    def __init__(
        self,
        *,
        token_model: TokenModel,
        codec: Codec | None = None,
        dropout: Mapping[str, float] | None = None,
        **options: Any,
    ) -> None:
        self.token_model, self.codec, self.dropout = token_model, codec or Codec(), token_model.by_name(dropout or {})
        super().__init__(network=token_model, **options)

    def forward(self, batch: Batch) -> dict[str, Any]:
        tokens = self.token_model.tokens(latent_of(batch, self.codec), batch.get("valid"))
        inputs = self.token_model.inputs(batch, self.dropped(self.dropout, len(tokens)))
        return {"image": batch["image"], "label": tokens, "pred": self.model(tokens, inputs)}

    def losses(self, batch: Batch, output: dict[str, Any]) -> dict[str, Tensor]:
        surprise = self.token_model.mean_surprise(output["pred"], output["label"])
        output["perplexity"] = surprise.detach().mean().exp()
        return {"next_token": surprise}


class TokenEvaluator(BaseEvaluator):
    """``loss``, the mean over cases of nats for each token, and ``perplexity``, its exponential."""

    def __init__(self, *, token_model: TokenModel, codec: Codec | None = None, **options: Any) -> None:
        self.token_model, self.codec = token_model, codec or Codec()
        super().__init__(network=token_model, **options)

    def evaluate(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tokens = self.token_model.tokens(latent_of(batch, self.codec), batch.get("valid"))
        with autocast(self.precision, tokens.device):
            logits = self.token_model(tokens, self.token_model.inputs(batch))
        loss = self.token_model.mean_surprise(logits, tokens)
        return {"image": batch["image"], "label": tokens, "pred": logits}, {"loss": loss}

    def _average_scores(self) -> None:
        super()._average_scores()
        if "loss" in self.state.metrics:
            self.state.metrics["perplexity"] = math.exp(self.state.metrics["loss"])


class LikelihoodMapper(JobEngine):
    """Writes ``folder/CASE.nii.gz`` on each scan's grid: the nats of surprise of the token there. High is unusual.

    A case's own columns are its context. ``grid`` is the model's. ``state.output`` has ``case`` and ``map``.
    """

    def __init__(
        self,
        *,
        cases: Sequence[Case],
        token_model: TokenModel,
        codec: Codec,
        intensity: IntensityRule,
        folder: Path,
        grid: WorkingGrid | None = None,
        handlers: Iterable | None = None,
    ) -> None:
        self.token_model, self.codec, self.intensity = token_model, codec, intensity
        self.folder = OutputFolder(folder)
        distributed.on_main_at_length(lambda: self.folder.check(f"{case.name}.nii.gz" for case in cases))
        self.grid, self._reader = grid or WorkingGrid(), Prefetcher(self._read)
        super().__init__(cases, is_done=lambda _: False, handlers=handlers)

    def _read(self, case: Case) -> Volume:
        return self.grid.working(case.normalize(case.read_image(), self.intensity))

    def _stop_preparing(self) -> None:
        self._reader.close()

    @torch.no_grad()
    def _iteration(self, engine: Workflow, batchdata: Any) -> dict[str, Any]:
        case, model = batchdata, self.token_model
        scan = self._reader.take(case, following=self._next_jobs(1))
        latent = self.codec.normalize(self.codec.encode(torch.from_numpy(scan.array)[None])[0])
        fields = model.fields_of(case)
        batch = default_collate([{"fields": fields, **model.read(fields)}])
        inputs = model.inputs(batch_to_device(batch, model.codebook.device))
        try:
            tokens = model.tokens(latent.to(model.codebook.device))
        except UserError as error:
            raise UserError(f"{case.images[0]} is too large. {error}") from None
        surprise = model.on_grid(model.surprise(model(tokens, inputs), tokens), latent.shape[2:])
        fine = F.interpolate(surprise[None].cpu(), scale_factor=self.codec.factor, mode="trilinear")[0]
        volume = self.grid.restored(crop_to(fine, scan.shape).numpy(), read_image(case.images[0], case.channels))
        with self.folder.writing(f"{case.name}.nii.gz") as partial:
            write_volume(partial, volume)
        return {"case": case.name, "map": volume}

    def finish(self) -> None:
        logger.info("The likelihood maps are in %s", self.folder.path)

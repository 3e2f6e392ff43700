"""The encoding stage: every case into the latent cache."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from monai.engines import Workflow

from monai_gen import distributed
from monai_gen.data.cases import Case
from monai_gen.data.training.cache import LatentCache
from monai_gen.data.training.survey import MAISI_LATENT_FACTOR, read_latent
from monai_gen.engines.workflow import JobEngine
from monai_gen.errors import UserError
from monai_gen.networks import Codec


class LatentEncoder(JobEngine):
    """Encodes the cases that the cache lacks. ``state.output`` has ``case``, ``mean`` and ``deviation``.

    Args:
        save_statistics: called on rank 0 with the shift and scale of the training cases' latents.
    """

    def __init__(
        self,
        *,
        cache: LatentCache,
        codec: Codec,
        save_statistics: Callable[[list[float], list[float]], None] | None = None,
        handlers: Iterable | None = None,
    ) -> None:
        self.cache, self.codec, self.save_statistics = cache, codec, save_statistics
        super().__init__(cache.data.cases, is_done=cache.has, handlers=handlers)

    def _iteration(self, engine: Workflow, batchdata: Any) -> dict[str, Any]:
        case: Case = batchdata
        if case.latent is not None:
            scan, shape = read_latent(case.latent)
            mean, deviation = torch.from_numpy(scan.array), torch.zeros(scan.array.shape)
            if (self.codec.factor, self.codec.autoencoder.latent_channels) != (MAISI_LATENT_FACTOR, len(mean)):  # type: ignore[union-attr]
                raise UserError(
                    f"{case.latent} does not fit this autoencoder. Set base_model to the model that made it."
                )
        else:
            scan = self.cache.data.network_input(case)
            shape = scan.shape
            mean, deviation = (value[0].cpu() for value in self.codec.encode(torch.from_numpy(scan.array)[None]))
        label = case.read_label(shape, scan.affine)
        self.cache.write(case, mean, deviation, None if label is None else label.array)
        return {"case": case.name, "mean": mean, "deviation": deviation}

    def finish(self) -> None:
        distributed.barrier()
        if (save := self.save_statistics) is not None:
            distributed.on_main(lambda: save(*self.cache.statistics()))

"""What the reuse of features across steps costs, measured on a run's first sample."""

import copy
import logging
from typing import Any

import torch
from ignite.engine import Events
from torch import Tensor

from monai_gen import distributed
from monai_gen.engines import SampleGenerator
from monai_gen.files import read_json, write_json

logger = logging.getLogger(__name__)


class ReuseError:
    """Before a generator with a reusing ``Sampler`` starts, samples its first request with and without reuse.

    The latent's RMS difference over its deviation is logged, and written to ``records/reuse.json``. A folder that has
    that figure for these settings is not measured again.
    """

    def attach(self, generator: SampleGenerator) -> None:
        if distributed.is_main():
            generator.add_event_handler(Events.STARTED, self)

    def __call__(self, generator: SampleGenerator) -> None:
        sampler: Any = generator.synthesizer.inferer
        if not getattr(sampler, "reuse", None):
            return
        path = generator.folder.path / "records" / "reuse.json"
        settings = {key: getattr(sampler, key) for key in ("reuse", "reuse_interval", "num_steps")}
        if not (path.exists() and settings.items() <= read_json(path).items()):
            write_json(path, settings | {"sample": generator.requests[0].name, "error": _measured(generator)})
        logger.info(
            "Reuse changes the latent of %(sample)s by %(error).3g of its deviation. Lower reuse_interval for less.",
            read_json(path),
        )


def _measured(generator: SampleGenerator) -> float:
    synthesizer = generator.synthesizer
    reusing: Any = synthesizer.inferer
    whole, latents = copy.copy(reusing), list[tuple[Tensor, Tensor]]()
    whole.reuse = None

    def both(*arguments: Any) -> Tensor:
        latents.append((reusing(*arguments).cpu(), whole(*arguments).cpu()))
        return latents[-1][0]

    synthesizer.inferer = both
    try:
        generator.draw_image(generator.load_request(generator.requests[0]))
    finally:
        synthesizer.inferer = reusing
    own, exact = (torch.cat([latent.flatten() for latent in side]) for side in zip(*latents, strict=True))
    return float((own - exact).square().mean().sqrt() / exact.std())

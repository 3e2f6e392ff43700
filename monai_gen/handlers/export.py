"""Hands a finished trainer's weights to the model folder."""

from collections.abc import Callable
from typing import Any

from ignite.engine import Events

from monai_gen import distributed
from monai_gen.engines import BaseTrainer


class ModelExport:
    """Stores a trainer's final weights on rank 0, when it has taken all its steps or a handler has stopped it early.

    Args:
        save: it is called as ``save(network, data, **options)``, while the network has those weights.
        network, data, options: the arguments of ``save``.

    Example::

        ModelExport(lambda network, path: torch.save(network.state_dict(), path), unet, "unet.pt").attach(trainer)
    """

    def __init__(self, save: Callable[..., None], network: Any, data: Any, **options: Any) -> None:
        self.save, self.network, self.data, self.options = save, network, data, options

    def attach(self, trainer: BaseTrainer) -> None:
        trainer.add_event_handler(Events.COMPLETED, self)

    def __call__(self, trainer: BaseTrainer) -> None:
        with trainer.final_weights():
            distributed.on_main(lambda: self.save(self.network, self.data, **self.options))

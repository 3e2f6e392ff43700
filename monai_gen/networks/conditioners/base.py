"""What every conditioner declares."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from monai_gen.data.cases import Case
from monai_gen.data.io.tables import column_key
from monai_gen.errors import UserError
from monai_gen.networks.architecture import Architecture

Batch = Mapping[str, Any]
Inputs = dict[str, Any]
Role = Literal["mask", "scan", "code", "text"]


class Conditioner(nn.Module):
    """Reads a case, and maps a batch to inputs of the networks. The same object serves training and generation.

    ``forward`` returns any of: keyword arguments of the U-Net; ``concat`` (B, ``channels``, x, y, z) on the latent's
    grid, or (B, ``channels``) for values that hold everywhere; ``tokens`` (B, count, ``context_width``) for
    cross-attention; and ``control`` for the ControlNet, on the image's grid.

    A subclass passes its own constructor's arguments on to this one, as plain values, so that a manifest can rebuild
    it. Its parameters are trained with the network that it is added to, and stored beside it.

    Args:
        arguments: those of the subclass's constructor.

    Attributes:
        name: the key of its dropout rate and guidance scale.
        role: what generation must give it, if not just columns: a ``mask``; a ``scan``, for the conditioner's ``task``;
            a scan to take a ``code`` of; or the ``text`` setting, as its first column.
        columns: those of the data list that it reads. In generation, ``covariate_values`` can give them too.

    Example::

        @register_network
        class AgeConditioner(Conditioner):
            name, columns, channels = "age", ("age",), 1

            def read(self, fields):
                return {"age": [float(fields["age"] or 0) / 100]}

            def forward(self, batch):
                return {"concat": batch["age"]}
    """

    name: str
    role: ClassVar[Role | None] = None
    columns: Sequence[str] = ()
    channels = 0
    context_width = 0

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.architecture = Architecture(name=type(self).__name__, arguments=arguments)

    @property
    def kind(self) -> str:
        """A second key for dropout and guidance, which several conditioners may share."""
        return self.name

    def connect(self, **outside: Any) -> None:
        """Take what is needed of ``codec``, a function that loads it, and ``text_encoder``."""

    def read(self, fields: Mapping[str, str]) -> Mapping[str, Any]:
        """A case's entries of the batch, as numbers or tensors, from its text in each of ``columns``.

        A missing value is empty text. Raise ``UserError`` for one that cannot be used: every case is read before
        training or sampling starts.
        """
        return {}

    def forward(self, batch: Batch) -> Inputs:
        raise NotImplementedError

    def null(self, inputs: Inputs) -> Inputs:
        """The inputs that stand for "not given", which dropout gives in training."""
        return {key: torch.zeros_like(value) for key, value in inputs.items()}

    def opposite(self, batch: Batch, inputs: Inputs) -> Inputs:
        """The inputs that guidance steers away from, which by default are the null ones."""
        return self.null(inputs)

    def fields_of(self, case: Case) -> dict[str, str]:
        """What ``read`` is given for a case."""
        return {column: str(case.fields.get(column_key(column), "")) for column in self.columns}

    def _take(self, batch: Batch, key: str) -> Tensor:
        if key not in batch:
            raise UserError(f"The model is conditioned on {self.name}, but the batch has no '{key}'.")
        return batch[key]

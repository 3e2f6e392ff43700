"""What became of an optimiser step. The device decides, and the host reads it later, for several steps at once."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

# The most steps that are left unread. Curves are written as often.
READ_INTERVAL = 10


class Outcome(IntEnum):
    UPDATED = 0
    OVERFLOW = 1  # Routine in fp16: the update is skipped and the loss scale lowered.
    NOT_FINITE = 2


@dataclass
class Attempt:
    """``figures`` holds the outcome, the gradient's norm and the loss on the device, until they are read."""

    figures: Tensor
    outcome: Outcome | None = None
    grad_norm: float = 0.0
    loss: float = 0.0


def read_attempts(attempts: Iterable[Attempt]) -> None:
    """Fill in those that are unread. It waits for the device once."""
    unread = [attempt for attempt in attempts if attempt.outcome is None]
    rows = torch.stack([attempt.figures for attempt in unread]).tolist() if unread else []
    for attempt, (outcome, norm, loss) in zip(unread, rows, strict=True):
        attempt.outcome, attempt.grad_norm, attempt.loss = Outcome(int(outcome)), norm, loss

"""Says which cases and terms made a step fail, and ends a run that keeps failing."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from monai_gen import distributed
from monai_gen.engines.attempts import READ_INTERVAL, Attempt, Outcome, read_attempts
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)

_Batches = list[tuple[list[str], dict[str, Tensor]]]


class _Step(NamedTuple):
    number: int
    batches: _Batches
    attempts: Sequence[Attempt]

    @property
    def failed(self) -> bool:
        return any(attempt.outcome is Outcome.NOT_FINITE for attempt in self.attempts)


class FaultLog:
    """Keeps each step's loss terms on the device, and reads them only if the step turns out to have failed.

    It looks at every tenth step, and at any step that could be the ``limit``-th failure in a row.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.restart(0)

    def restart(self, in_a_row: int) -> None:
        self._in_a_row = in_a_row
        self._batches: _Batches = []
        self._steps: list[_Step] = []

    def observe(self, cases: Sequence[str] | None, terms: Mapping[str, Tensor]) -> None:
        # Copies, since a CUDA graph's next run overwrites its outputs.
        self._batches.append((list(cases or []), {name: term.detach().clone() for name, term in terms.items()}))

    def conclude(self, step: int, attempts: Sequence[Attempt]) -> None:
        self._steps.append(_Step(step, self._batches, attempts))
        self._batches = []
        if step % READ_INTERVAL == 0 or self._in_a_row + len(self._steps) >= self.limit:
            self.review()

    def in_a_row(self) -> int:
        """How many of the latest steps failed. One rank may ask alone."""
        read_attempts(attempt for step in self._steps for attempt in step.attempts)
        count = self._in_a_row
        for step in self._steps:
            count = count + 1 if step.failed else 0
        return count

    def review(self) -> None:
        """Report the steps that failed since the last review. All ranks must call it together."""
        self._in_a_row, failed = self.in_a_row(), [step for step in self._steps if step.failed]
        self._steps = []
        for step in failed:
            cause = _cause(step.batches)
            logger.warning("Step %d is skipped: %s.", step.number, cause)
        if failed and self._in_a_row >= self.limit:
            raise UserError(
                f"Training stopped at step {step.number}, after {self._in_a_row} steps in a row that were not finite: "
                f"{cause}. None of them changed the weights. Check those cases, lower the learning rate, or use "
                "--precision fp32."
            )


def _cause(batches: _Batches) -> str:
    reports = distributed.gather((_faulty_terms(batches), [case for cases, _ in batches for case in cases]))
    cases = brief(case for _, own in reports for case in own) or "the batch"
    return "; ".join(fault for faults, _ in reports for fault in faults) or f"the gradient is not finite for {cases}"


def _faulty_terms(batches: _Batches) -> list[str]:
    faults = []
    for cases, terms in batches:
        for name, term in terms.items():
            finite = term.isfinite().flatten().tolist()
            if not all(finite):
                named = (
                    [case for case, ok in zip(cases, finite, strict=True) if not ok]
                    if len(finite) == len(cases)
                    else cases
                )
                faults.append(f"the {name} loss is not finite for {brief(named) or 'the batch'}")
    return faults

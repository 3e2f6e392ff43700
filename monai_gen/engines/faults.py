"""Says which cases and terms made a step fail, and ends a run that keeps failing."""

import logging
from collections.abc import Mapping, Sequence

from torch import Tensor

from monai_gen import distributed
from monai_gen.engines.optimizer_step import Outcome
from monai_gen.errors import UserError, brief

logger = logging.getLogger(__name__)


class FaultLog:
    """Keeps a step's loss terms on the device, and reads them only if the step fails."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.in_a_row = 0
        self._batches: list[tuple[list[str], dict[str, Tensor]]] = []

    def observe(self, cases: Sequence[str] | None, terms: Mapping[str, Tensor]) -> None:
        self._batches.append((list(cases or []), {name: term.detach() for name, term in terms.items()}))

    def conclude(self, step: int, outcomes: Sequence[Outcome]) -> None:
        batches, self._batches = self._batches, []
        if Outcome.NOT_FINITE not in outcomes:
            self.in_a_row = 0
            return
        self.in_a_row += 1
        reports = distributed.gather((_faulty_terms(batches), [case for cases, _ in batches for case in cases]))
        cause = "; ".join(fault for faults, _ in reports for fault in faults)
        cause = (
            cause or f"the gradient is not finite for {brief(c for _, cases in reports for c in cases) or 'the batch'}"
        )
        logger.warning("Step %d is skipped: %s.", step, cause)
        if self.in_a_row >= self.limit:
            raise UserError(
                f"Training stopped at step {step}, after {self.in_a_row} steps in a row that were not finite: {cause}. "
                "None of them changed the weights. Check those cases, lower the learning rate, or use --precision fp32."
            )


def _faulty_terms(batches: Sequence[tuple[list[str], dict[str, Tensor]]]) -> list[str]:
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

"""``time_budget``: step counts that fill so many minutes on this machine."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from monai.bundle import ConfigParser

from monai_gen import distributed
from monai_gen.errors import UserError, brief
from monai_gen.planning.costs import StageCost
from monai_gen.planning.rehearsal import Rehearsal
from monai_gen.runner import Stage
from monai_gen.runner.messages import quiet
from monai_gen.runner.records import Record

logger = logging.getLogger(__name__)

_FEWEST_STEPS = 10


@dataclass(frozen=True)
class TimeBudget:
    """Scales the step counts that are left to the preset by one factor, so that all the stages take ``minutes``.

    The timings and the counts are recorded. A run that has begun keeps them, on any machine.
    """

    minutes: float
    started: float = field(default_factory=time.monotonic)

    def __call__(self, parser: ConfigParser, stages: Sequence[Stage]) -> dict[str, int]:
        """The settings to replace."""
        if not any(stage.trains for stage in stages):
            return {}
        if parser.get_parsed_content("max_steps"):
            raise UserError("time_budget and max_steps each decide the steps. Unset one.")
        output_dir = Path(parser.get_parsed_content("output_dir"))
        record, has_begun = Record(output_dir, "time_budget"), any(output_dir.glob("checkpoints/*/*.pt"))
        if not has_begun and distributed.world_size() == 1:
            timings = self._timings(parser, stages, output_dir)
        elif not (timings := distributed.on_main(record.read)):
            raise UserError(
                f"{output_dir} began without a time_budget. Unset it, or choose a new output_dir."
                if has_begun
                else "Ranks cannot time the stages. Run plan.yaml with the same settings first, without torchrun."
            )
        steps = self._steps(timings)
        if has_begun:
            steps |= {key: value for key, value in timings["steps"].items() if not key.endswith("_steps")}
        distributed.on_main(lambda: record.write(**timings | {"minutes": self.minutes, "steps": steps}))
        # A count that the user has set since then stays theirs.
        own = {key: value for key, value in steps.items() if key in parser["_meta_"]["from_preset"]}
        logger.info("For %g minutes: %s.", self.minutes, ", ".join(f"{key} {value:,}" for key, value in own.items()))
        if untimed := [stage.name for stage in stages if stage.trains and stage.name not in timings["stages"]]:
            logger.warning("time_budget was divided before %s joined the run, and leaves it out.", brief(untimed))
        return own

    def _timings(self, parser: ConfigParser, stages: Sequence[Stage], output_dir: Path) -> dict[str, Any]:
        logger.info("Timing a few steps of each stage, to divide time_budget.")
        with TemporaryDirectory(prefix=".partial-plan-", dir=output_dir) as scratch, quiet():
            costs = Rehearsal(parser, stages, Path(scratch)).costs()
        if failed := [cost.name for cost in costs if cost.out_of_memory]:
            raise UserError(f"{failed[0]} ran out of memory. plan.yaml says what to change first.")
        from_preset = parser["_meta_"]["from_preset"]
        scaled: list[StageCost] = [cost for cost in costs if f"{cost.name}_steps" in from_preset]
        if not scaled:
            raise UserError("time_budget has nothing to decide, since every stage's steps are set. Unset it, or those.")
        keys = [f"{cost.name}_steps" for cost in scaled]
        keys += ["adversarial_start"] * ("autoencoder_steps" in keys and "adversarial_start" in from_preset)
        stepping = sum((cost.seconds or 0) - cost.setup_seconds for cost in scaled)
        return {
            "stages": [stage.name for stage in stages],
            "timed_steps": {key: parser.get_parsed_content(key) for key in keys},
            "step_seconds": stepping,
            "other_seconds": sum(cost.seconds or 0 for cost in costs) - stepping + time.monotonic() - self.started,
        }

    def _steps(self, timings: Mapping[str, Any]) -> dict[str, int]:
        factor = (60 * self.minutes - timings["other_seconds"]) / timings["step_seconds"]
        least = _FEWEST_STEPS / min(count for key, count in timings["timed_steps"].items() if key.endswith("_steps"))
        if factor < least:
            needed = (timings["other_seconds"] + least * timings["step_seconds"]) / 60
            raise UserError(
                f"time_budget is {self.minutes:g} minutes, and this run needs {needed:.1f} for {_FEWEST_STEPS} steps "
                "of each stage. Raise it, or leave out stages."
            )
        return {key: round(count * factor) for key, count in timings["timed_steps"].items()}

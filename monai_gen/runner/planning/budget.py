"""``time_budget``: step counts that fill so many minutes on this machine."""

import logging
import time
from collections.abc import Mapping, Sequence

from pydantic import BaseModel, PositiveFloat, ValidationError

from monai_gen import distributed
from monai_gen.errors import UserError, brief
from monai_gen.runner.planning.rehearsal import rehearsed_costs
from monai_gen.runner.recipe import RECIPE_VALUES, Recipe
from monai_gen.runner.records import Record, has_begun
from monai_gen.runner.run import Run
from monai_gen.runner.stages import Stage

logger = logging.getLogger(__name__)

_FEWEST_STEPS = 10


class _Timings(BaseModel):
    """``timed_steps`` take ``step_seconds``, and all else that the ``stages`` do takes ``other_seconds``."""

    stages: list[str]
    timed_steps: dict[str, int]
    step_seconds: PositiveFloat
    other_seconds: float
    steps: Mapping[str, int] = {}


def with_budgeted_steps(run: Run, stages: Sequence[Stage], *, only_planning: bool = False) -> Run:
    """The run with the recipe's step counts scaled by one factor, so that all the stages take ``time_budget``.

    The timings and the counts are recorded. A run that has begun keeps them, on any machine.
    """
    if not (minutes := run.value("time_budget")) or not any(stage.trains for stage in stages):
        return run
    if run.value("max_steps"):
        raise UserError("time_budget and max_steps each decide the steps. Unset one.")
    record, recipe = Record(run.output_dir, "time_budget"), run.shared["recipe"]
    begun = distributed.on_main(lambda: has_begun(run.output_dir))
    timings = _timed(run, stages) if not begun and distributed.world_size() == 1 else _recorded(record, begun)
    steps = _steps(timings, minutes)
    if begun:
        steps |= {key: value for key, value in timings.steps.items() if not key.endswith("_steps")}
    if not (begun and only_planning):
        distributed.on_main(lambda: record.write(**timings.model_dump() | {"minutes": minutes, "steps": steps}))
    # A count that the user has set since then stays theirs.
    own = {key: value for key, value in steps.items() if key in RECIPE_VALUES.keys() - recipe.given}
    logger.info("For %g minutes: %s.", minutes, ", ".join(f"{key} {value:,}" for key, value in own.items()))
    if untimed := [stage.name for stage in stages if stage.trains and stage.name not in timings.stages]:
        logger.warning("time_budget was divided before %s joined the run, and leaves it out.", brief(untimed))
    return run.sharing(recipe=recipe.model_copy(update=own))


def _recorded(record: Record, begun: bool) -> _Timings:
    try:
        return _Timings.model_validate(distributed.on_main(record.read))
    except ValidationError:
        raise UserError(
            f"{record.folder} began without a time_budget. Unset it, or choose a new output_dir."
            if begun
            else "Ranks cannot time the stages. Run plan.yaml with the same settings first, without torchrun."
        ) from None


def _timed(run: Run, stages: Sequence[Stage]) -> _Timings:
    logger.info("Timing a few steps of each stage, to divide time_budget.")
    recipe: Recipe = run.shared["recipe"]
    costs, is_open = rehearsed_costs(run, stages), RECIPE_VALUES.keys() - recipe.given
    if failed := [cost.name for cost in costs if cost.out_of_memory]:
        raise UserError(f"{failed[0]} ran out of memory. plan.yaml says what to change first.")
    if not (scaled := [cost for cost in costs if f"{cost.name}_steps" in is_open]):
        raise UserError("time_budget has nothing to decide, since every stage's steps are set. Unset it, or those.")
    keys = [f"{cost.name}_steps" for cost in scaled]
    keys += ["adversarial_start"] * ("autoencoder_steps" in keys and "adversarial_start" in is_open)
    stepping = sum((cost.seconds or 0) - cost.setup_seconds for cost in scaled)
    return _Timings(
        stages=[stage.name for stage in stages],
        timed_steps={key: getattr(recipe, key) for key in keys},
        step_seconds=stepping,
        other_seconds=sum(cost.seconds or 0 for cost in costs) - stepping + time.monotonic() - run.started,
    )


def _steps(timings: _Timings, minutes: float) -> dict[str, int]:
    factor = (60 * minutes - timings.other_seconds) / timings.step_seconds
    least = _FEWEST_STEPS / min(count for key, count in timings.timed_steps.items() if key.endswith("_steps"))
    if factor < least:
        needed = (timings.other_seconds + least * timings.step_seconds) / 60
        raise UserError(
            f"time_budget is {minutes:g} minutes, and this run needs {needed:.1f} for {_FEWEST_STEPS} steps of each "
            "stage. Raise it, or leave out stages."
        )
    return {key: round(count * factor) for key, count in timings.timed_steps.items()}

"""Measures the device at a run's first start, and plans the recipe with what it finds."""

import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, PositiveFloat, ValidationError

from monai_gen import distributed
from monai_gen.errors import UserError, brief
from monai_gen.inferers.streaming.budget import GIB
from monai_gen.runner.denoiser_choice import with_denoiser
from monai_gen.runner.planning.costs import StageCost
from monai_gen.runner.planning.rehearsal import rehearsed_costs
from monai_gen.runner.recipe import RECIPE_VALUES, Recipe
from monai_gen.runner.records import Record, has_begun
from monai_gen.runner.run import Run
from monai_gen.runner.sizing import FEWEST_STEPS, Hardware, StepCost, counts_of, follows_the_gpu
from monai_gen.runner.stages import Stage
from monai_gen.runner.stored_recipe import is_settled, kept_preset, kept_values
from monai_gen.utils.device_memory import default_device_memory_gb, free_device_memory_gb

logger = logging.getLogger(__name__)

Meter = Callable[[Run, Sequence[Stage]], list[StageCost]]

_MOST_TRIES = 6
# One rank is timed alone. This allows for the exchange of gradients, which has not been measured on GPUs.
_RANKS_SLOWDOWN = 1.1
# Loader workers hand their batches over in this folder, of which a container may have only 64 MB.
_SHARED_MEMORY, _LEAST_SHARED_BYTES = Path("/dev/shm"), 2 * GIB


class _Timings(BaseModel):
    """``timed_steps`` take ``step_seconds``, and all else that the ``stages`` do takes ``other_seconds``."""

    stages: list[str]
    timed_steps: dict[str, int]
    step_seconds: PositiveFloat
    other_seconds: float
    steps: Mapping[str, int] = {}


def recipe_of(run: Run, **arguments: Any) -> Recipe:
    """The config's recipe, with the values that its run began with, and with these further arguments."""
    preset = distributed.on_main(partial(kept_preset, run.output_dir, run.value("preset")))
    own: dict[str, Any] = {"kept": distributed.on_main(lambda: with_denoiser(run, kept_values(run.output_dir, preset)))}
    own |= {"preset": preset} if preset != run.value("preset") else {}
    own |= {name: x for name in ("time_budget", "max_steps", "accumulation_steps") if (x := run.value(name))}
    data = run.shared.get("dataset")
    if run.config.get("patch_extras") or (data and any(case.latent for case in data.cases)):
        own["kept"].setdefault("augmented_copies", 0)  # What these patches hold cannot be turned with the scan.
    unplanned = replace(run, shared={name: item for name, item in run.shared.items() if name != "recipe"})
    return unplanned.changed(recipe=run.config["recipe"] | own | arguments).value("recipe")


def with_measured_recipe(run: Run, stages: Sequence[Stage], *, only_planning: bool = False) -> Run:
    """The run with a recipe that suits its device and ``time_budget``. Once begun, it keeps that on any machine."""
    minutes, trainers = run.value("time_budget"), [stage.name for stage in stages if stage.trains]
    if "time_budget" not in run.config or not trainers:
        return run
    if minutes and run.value("max_steps"):
        raise UserError("time_budget and max_steps each decide the steps. Unset one.")
    begun = distributed.on_main(partial(has_begun, run.output_dir))
    hardware, to_fit = _hardware(run), None if begun else minutes
    is_wanted = to_fit or (hardware.memory_gb is not None and follows_the_gpu(run.shared["recipe"]))
    if is_wanted and not distributed.on_main(partial(is_settled, run.output_dir, trainers)):
        logger.info("Trying a few steps of each stage, to choose the recipe.")
        meter = partial(rehearsed_costs, only_steps=True)
        run = run.sharing(recipe=_on_one_rank(partial(tried_recipe, run, stages, hardware, meter, to_fit)))
        if run.value("keep_best_generator"):
            logger.info("Training will see each scan many times, so mind the share of copies in the report.")
    return _with_budgeted_steps(run, stages, minutes, begun=begun, only_planning=only_planning) if minutes else run


def _on_one_rank(action: Callable[[], Any]) -> Any:
    def alone() -> Any:
        with distributed.alone():
            return action()

    return distributed.on_main_at_length(alone)


def _hardware(run: Run) -> Hardware:
    device, memory = run.value("device"), None
    if free_device_memory_gb(device) is not None:
        memory = min(run.value("device_memory_gb") or math.inf, *distributed.gather(default_device_memory_gb(device)))
    cores = len(psutil.Process().cpu_affinity()) if psutil.LINUX else 1
    if psutil.LINUX and not (_SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free >= _LEAST_SHARED_BYTES):
        cores = 1
    cores = max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    return Hardware(memory_gb=memory, ranks=distributed.world_size(), cores=cores)


def tried_recipe(run: Run, stages: Sequence[Stage], hardware: Hardware, meter: Meter, minutes: float | None) -> Recipe:
    """Plans, tries the plan and plans again with its costs, until it comes to one that it has tried."""
    last = max(place for place, stage in enumerate(stages) if stage.trains)
    trainers = [stage.name for stage in stages if stage.trains and f"{stage.name}_batch_size" in RECIPE_VALUES]
    sizes = ["preset", "width_scale", "patch_scale", *(f"{name}_batch_size" for name in trainers)]
    recipe = first = recipe_of(run, hardware=hardware)
    tried: list[dict[str, Any]] = []
    fitting: Recipe | None = None
    while recipe.model_dump(include=set(sizes)) not in tried:
        if len(tried) == _MOST_TRIES:
            return fitting or recipe
        tried.append(recipe.model_dump(include=set(sizes)))
        # Neither changes what a step needs by much, and both take long.
        brief_run = run.changed(compile=False).sharing(recipe=recipe.model_copy(update={"augmented_copies": 0}))
        costs = [_step_cost(cost, recipe) for cost in meter(brief_run, stages[: last + 1]) if cost.name in trainers]
        hardware = replace(hardware, costs=[*hardware.costs, *filter(None, costs)])
        if all(cost and hardware.holds(cost.memory_gb) for cost in costs):
            fitting = recipe
        # Only a full GPU shows its speed, so the second try is the largest batch, whatever the budget.
        recipe = recipe_of(run, hardware=hardware, time_budget=None, preset=first.preset)
        if minutes and (len(tried) > 1 or recipe.model_dump(include=set(sizes)) in tried):
            recipe = recipe_of(run, hardware=hardware)
    return recipe


def _step_cost(cost: StageCost, recipe: Recipe) -> StepCost | None:
    if cost.out_of_memory:
        return StepCost(cost.name, recipe, 0.0, math.inf)
    if cost.device_bytes is None and cost.seconds is None:
        return None
    return StepCost(cost.name, recipe, cost.step_seconds, (cost.device_bytes or 0) / GIB)


def _with_budgeted_steps(run: Run, stages: Sequence[Stage], minutes: float, *, begun: bool, only_planning: bool) -> Run:
    """Scales the step counts by one factor, from a rehearsal of the whole run that is recorded for later budgets."""
    record, recipe = Record(run.output_dir, "time_budget"), run.shared["recipe"]
    timings = _recorded(record) if begun else _on_one_rank(partial(_timed, run, stages, distributed.world_size()))
    steps = _steps(timings, minutes)
    if begun:
        steps |= {key: value for key, value in timings.steps.items() if not key.endswith("_steps")}
    if not only_planning:
        distributed.on_main(lambda: record.write(**timings.model_dump() | {"minutes": minutes, "steps": steps}))
    # A count that the user has set since then stays theirs.
    own = {key: value for key, value in steps.items() if key in RECIPE_VALUES.keys() - recipe.given}
    logger.info("For %g minutes: %s.", minutes, ", ".join(f"{key} {value:,}" for key, value in own.items()))
    if untimed := [stage.name for stage in stages if stage.trains and stage.name not in timings.stages]:
        logger.warning("time_budget was divided before %s joined the run, and leaves it out.", brief(untimed))
    return run.sharing(recipe=recipe.model_copy(update=own))


def _recorded(record: Record) -> _Timings:
    try:
        return _Timings.model_validate(distributed.on_main(record.read))
    except ValidationError:
        raise UserError(f"{record.folder} began without a time_budget. Unset it, or choose a new output_dir.") from None


def _timed(run: Run, stages: Sequence[Stage], ranks: int) -> _Timings:
    logger.info("Timing each stage, to divide time_budget.")
    recipe, costs = run.shared["recipe"], rehearsed_costs(run, stages)
    if failed := [cost.name for cost in costs if cost.out_of_memory]:
        raise UserError(f"{failed[0]} ran out of memory. plan.yaml says what to change first.")
    if not (keys := counts_of(recipe, [cost.name for cost in costs if f"{cost.name}_steps" in RECIPE_VALUES])):
        raise UserError("time_budget has nothing to decide, since every stage's steps are set. Unset it, or those.")
    stepping = sum((cost.seconds or 0) - cost.setup_seconds for cost in costs if f"{cost.name}_steps" in keys)
    return _Timings(
        stages=[stage.name for stage in stages],
        timed_steps={key: getattr(recipe, key) for key in keys},
        step_seconds=stepping * (_RANKS_SLOWDOWN if ranks > 1 else 1),
        other_seconds=sum(cost.seconds or 0 for cost in costs) - stepping + time.monotonic() - run.started,
    )


def _steps(timings: _Timings, minutes: float) -> dict[str, int]:
    factor = (60 * minutes - timings.other_seconds) / timings.step_seconds
    least = FEWEST_STEPS / min(count for key, count in timings.timed_steps.items() if key.endswith("_steps"))
    if factor < least:
        needed = (timings.other_seconds + least * timings.step_seconds) / 60
        raise UserError(
            f"time_budget is {minutes:g} minutes, and this run needs {needed:.1f} for {FEWEST_STEPS} steps of each "
            "stage. Raise it, or leave out stages."
        )
    return {key: round(count * factor) for key, count in timings.timed_steps.items()}

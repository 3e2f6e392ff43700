"""``plan.yaml``: a table of what each stage will take, and what to change first if the run does not fit."""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch

from monai_gen import distributed
from monai_gen.errors import UserError
from monai_gen.inferers.streaming.budget import GIB
from monai_gen.runner.pipeline import Pipeline
from monai_gen.runner.planning.costs import StageCost
from monai_gen.runner.planning.counting import GpuCount
from monai_gen.runner.planning.measuring import tried_recipe, with_measured_recipe
from monai_gen.runner.planning.rehearsal import rehearsed_costs
from monai_gen.runner.references import recipe_reads
from monai_gen.runner.run import Run
from monai_gen.runner.sizing import Hardware, follows_the_gpu
from monai_gen.runner.stages import Stage
from monai_gen.utils.device_memory import DEFAULT_SHARE
from monai_gen.utils.devices import compute_dtype, free_memory_gb, resident_bytes
from monai_gen.utils.output_folder import OutputFolder

logger = logging.getLogger(__name__)

# A count leaves out the CUDA context, cuDNN's workspace and the allocator's slack.
_COUNTED_SHARE = 0.85


def plan_run() -> dict[str, Any]:
    """The ``run`` of a config that plans its stages in place of running them. It also writes ``plan.json``.

    Example::

        run: [$monai_gen.runner.plan_run()]
    """
    pipeline = Pipeline()
    if distributed.world_size() > 1:
        raise UserError("plan.yaml plans one rank. Run it without torchrun.")
    (output_dir := pipeline.output_dir).mkdir(parents=True, exist_ok=True)
    run, stages = pipeline.prepared(), pipeline.stages
    cases, seconds = run.value("dataset").cases, time.monotonic() - run.started
    checking = StageCost("check", f"{len(cases):,} scans", seconds, resident_bytes())
    room = {"host": free_memory_gb() * GIB + resident_bytes(), "disk": shutil.disk_usage(output_dir).free}
    gpu_memory_gb, gpu_precision = run.value("gpu_memory_gb"), run.value("gpu_precision")
    if gpu_memory_gb is None:
        run = with_measured_recipe(run, stages, only_planning=True)
        logger.info("Timing a few steps of each stage.")
        costs = [checking, *rehearsed_costs(run, stages)]
        basis = (
            f"Estimated from a few steps on {run.value('device')} in {run.value('precision')}, for a run from the start"
        )
    else:
        dtype = compute_dtype(gpu_precision, torch.device("cpu"))

        def counted(run: Run, stages: Sequence[Stage]) -> list[StageCost]:
            return GpuCount(run, gpu_memory_gb=gpu_memory_gb, dtype=dtype).costs(stages)

        if follows_the_gpu(run.shared["recipe"]) and (trainers := [stage for stage in stages if stage.trains]):
            hardware = Hardware(memory_gb=run.value("device_memory_gb") or DEFAULT_SHARE * gpu_memory_gb)
            run = run.sharing(recipe=tried_recipe(run, trainers, hardware, counted, minutes=None))
        costs = counted(run, stages)
        room["device"] = _COUNTED_SHARE * gpu_memory_gb * GIB
        basis = f"Counted in {gpu_precision} for {gpu_memory_gb:g} GiB, of which tensors may take {_COUNTED_SHARE:.0%}"
    pipeline.show_recipe(run)
    total, advice = _total(costs), _advice(run, costs, room)
    logger.info("\n%s:\n\n%s\n\n%s", basis, _table([*costs, total]), "\n".join(advice) or "The run fits.")
    plan = {"basis": basis, "stages": list(map(asdict, costs)), "total": asdict(total), "advice": advice}
    OutputFolder(output_dir, keep_aside=True).write_json("plan.json", plan)
    return plan


def _total(costs: Sequence[StageCost]) -> StageCost:
    def over(combine: Any, field: str) -> Any:
        known = [value for cost in costs if (value := getattr(cost, field)) is not None]
        return combine(known) if known else None

    peaks = over(max, "host_bytes"), over(max, "device_bytes")
    return StageCost("in all", "", over(sum, "seconds"), *peaks, over(sum, "disk_bytes"))


def _table(costs: Sequence[StageCost]) -> str:
    rows = [["Stage", "Work", "Time", "Host GiB", "Device GiB", "Disk GiB"]]
    for cost in costs:
        sizes = (
            "" if size is None else f"{size / GIB:.2f}"
            for size in (cost.host_bytes, cost.device_bytes, cost.disk_bytes)
        )
        rows.append(
            [cost.name, cost.work, "" if cost.seconds is None else str(timedelta(seconds=round(cost.seconds))), *sizes]
        )
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True))


def _advice(run: Run, costs: Sequence[StageCost], room: dict[str, float]) -> list[str]:
    advice = [
        f"{cost.name} does not fit. First, {_first_change(run, cost.name)}."
        for cost in costs
        if cost.out_of_memory
        or (cost.host_bytes or 0) > room["host"]
        or (cost.device_bytes or 0) > room.get("device", float("inf"))
    ]
    if (needed := _total(costs).disk_bytes or 0) > room["disk"]:
        advice.append(
            f"The run needs {needed / GIB:.1f} GiB of disk, and {room['disk'] / GIB:.1f} are free. Move output_dir "
            "to a larger disk, or lower keep_checkpoints."
        )
    return advice


def _first_change(run: Run, stage: str) -> str:
    """The changes that leave the result alone come first."""
    setting = run.value
    if not setting(f"{stage}_batch_size"):
        return "lower device_memory_gb or memory_limit_gb" + (", or else output_size" if stage == "generate" else "")
    if (batch := setting("batch_size") or setting(f"{stage}_batch_size")) > 1:
        return f"set --batch_size 1 --accumulation_steps {batch * setting('accumulation_steps')}, which trains the same"
    if not setting("activation_checkpointing"):
        return "set --activation_checkpointing true"
    size = "autoencoder_patch_size" if stage in ("autoencoder", "distillation") else "latent_patch_size"
    if size not in recipe_reads(run.config):
        return "choose a smaller preset"
    return f"lower {size} from {setting(size) or 'whole scans'}, or choose a smaller preset"

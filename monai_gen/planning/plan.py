"""``plan.yaml``: a table of what each stage will take, and what to change first if the run does not fit."""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from monai.bundle import ConfigParser

from monai_gen import distributed
from monai_gen.devices import compute_dtype, free_memory_gb, resident_bytes
from monai_gen.errors import UserError
from monai_gen.files import write_json
from monai_gen.inferers.streaming.budget import GIB
from monai_gen.planning.costs import StageCost
from monai_gen.planning.counting import GpuCount
from monai_gen.planning.rehearsal import Rehearsal
from monai_gen.runner import Pipeline
from monai_gen.runner.messages import quiet
from monai_gen.runner.preflight import check_stages

logger = logging.getLogger(__name__)

# A count leaves out the CUDA context, cuDNN's workspace and the allocator's slack.
_COUNTED_SHARE = 0.85


def plan_run(
    stages: Sequence[str], *, gpu_memory_gb: float | None = None, gpu_precision: str = "bf16"
) -> dict[str, Any]:
    """The ``run`` of a config that plans its stages in place of running them. It also writes ``plan.json``.

    Args:
        gpu_memory_gb: count the memory for a GPU of this size, in place of timing this machine.
        gpu_precision: that GPU's.
    """
    if distributed.world_size() > 1:
        raise UserError("plan.yaml plans one rank. Run it without torchrun.")
    pipeline, started = Pipeline(stages), time.perf_counter()
    parser, output_dir = pipeline.parser, Path(pipeline.parser.get_parsed_content("output_dir"))
    data = parser.get_parsed_content("dataset")
    checking = StageCost("check", f"{len(data.cases):,} scans", time.perf_counter() - started, resident_bytes())
    shared = dict(parser.ref_resolver.resolved_content)
    pipeline.follow("recipe_planner", shared)
    check_stages(parser, pipeline.stages)
    output_dir.mkdir(parents=True, exist_ok=True)
    if gpu_memory_gb is None:
        pipeline.follow("step_planner", shared)
    room = {"host": free_memory_gb() * GIB + resident_bytes(), "disk": shutil.disk_usage(output_dir).free}
    if gpu_memory_gb is None:
        logger.info("Timing a few steps of each stage.")
        with TemporaryDirectory(prefix=".partial-plan-", dir=output_dir) as scratch, quiet():
            costs = [checking, *Rehearsal(parser, pipeline.stages, Path(scratch)).costs()]
        basis = f"Estimated from a few steps on {parser['device']} in {parser['precision']}, for a run from the start"
    else:
        dtype = compute_dtype(gpu_precision, torch.device("cpu"))
        costs = GpuCount(parser, gpu_memory_gb=gpu_memory_gb, dtype=dtype).costs(pipeline.stages)
        room["device"] = _COUNTED_SHARE * gpu_memory_gb * GIB
        basis = f"Counted in {gpu_precision} for {gpu_memory_gb:g} GiB, of which tensors may take {_COUNTED_SHARE:.0%}"
    total, advice = _total(costs), _advice(parser, costs, room)
    logger.info("\n%s:\n\n%s\n\n%s", basis, _table([*costs, total]), "\n".join(advice) or "The run fits.")
    plan = {"basis": basis, "stages": list(map(asdict, costs)), "total": asdict(total), "advice": advice}
    write_json(output_dir / "plan.json", plan)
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


def _advice(parser: ConfigParser, costs: Sequence[StageCost], room: dict[str, float]) -> list[str]:
    advice = [
        f"{cost.name} does not fit. First, {_first_change(parser, cost.name)}."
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


def _first_change(parser: ConfigParser, stage: str) -> str:
    """The changes that leave the result alone come first."""
    setting = parser.get_parsed_content
    if f"{stage}_batch_size" not in parser:
        return "lower device_memory_gb or memory_limit_gb" + (", or else output_size" if stage == "generate" else "")
    if (batch := setting("batch_size") or setting(f"{stage}_batch_size")) > 1:
        return f"set --batch_size 1 --accumulation_steps {batch * setting('accumulation_steps')}, which trains the same"
    if not setting("activation_checkpointing"):
        return "set --activation_checkpointing true"
    size = "autoencoder_patch_size" if stage in ("autoencoder", "distillation") else "latent_patch_size"
    if size not in parser:
        return "choose a smaller preset"
    return f"lower {size} from {setting(size) or 'whole scans'}, or choose a smaller preset"

"""plan.yaml's sizes and counts against real runs. Its times are compared in tests/benchmarks/plan_accuracy.py."""

import time

import pytest
import torch
from torch.utils._pytree import tree_map_only

from monai_gen.engines import BaseTrainer, DiffusionEvaluator, DiffusionTrainer
from monai_gen.evaluation import copying
from monai_gen.runner.planning import rehearsal
from monai_gen.runner.planning.costs import size_of
from tests.devices.process import sim_process
from tests.support import QUICK, read_json, run_config


def planned(folder, *configs, **settings):
    run_config(*configs or ["plan"], output_dir=folder, **settings)
    plan = read_json(folder / "plan.json")
    return {stage["name"]: stage for stage in plan["stages"]} | plan


class Refuse:
    def attach(self, engine):
        raise AssertionError("A plan must not attach the user's handlers.")


def test_a_plan_knows_the_work_and_the_disk_and_leaves_nothing_to_resume(quick_run, tmp_path, log):
    plan = planned(tmp_path, **QUICK, train_handlers=[Refuse()])
    assert [stage["work"] for stage in plan["stages"]] == [
        *("6 scans", "4 steps", "6 scans", "4 steps", "4 steps", "1 samples", "6 measures")
    ]
    assert all(stage["seconds"] > 0 and stage["host_bytes"] > 2**27 for stage in plan["stages"])
    real = size_of(*(quick_run / name for name in ("cache", "checkpoints", "model", "samples")))
    assert plan["total"]["disk_bytes"] == pytest.approx(real, rel=0.2) and "The run fits." in log.text
    assert {path.name for path in tmp_path.iterdir()} == {"phantoms", "cache", "plan.json", ".monai_gen"}


class Greedy(DiffusionTrainer):
    def forward(self, batch):
        torch.empty(2**60, dtype=torch.uint8)


def test_another_pipeline_that_runs_out_of_memory_is_told_what_to_change_first(tmp_path):
    settings = QUICK | {"diffusion_trainer::_target_": Greedy, "batch_size": 2}
    plan = planned(tmp_path, "inpainting:pipeline", "shared/planning", **settings)
    assert plan["diffusion"]["out_of_memory"] and plan["generate"]["work"] == "not reached"
    assert plan["advice"] == [
        "diffusion does not fit. First, set --batch_size 1 --accumulation_steps 2, which trains the same."
    ]


COUNTED = {"num_phantoms": 3, "phantom_size": 32, "max_steps": 2, "adversarial_start": 0, "num_previews": 0}
COUNTED |= {"autoencoder_patch_size": 16, "stages": "autoencoder,diffusion,controlnet", "optimizer": "adamw"}


def peaks_on_sim(folder):
    import gc

    from tests.devices import simdevice
    from tests.devices.process import reset_counts

    def in_float32(op, *args, **kwargs):
        """The device holds bf16, which most CPUs are very slow to convolve."""
        if "convolution" not in op.__name__ or args[0].dtype != torch.bfloat16:
            return op(*args, **kwargs)
        return tree_map_only(
            torch.Tensor, torch.Tensor.bfloat16, op(*tree_map_only(torch.Tensor, torch.Tensor.float, args))
        )

    simdevice.compute, peaks = in_float32, {}
    for stage in ("autoencoder", "diffusion", "controlnet"):
        gc.collect()
        reset_counts()
        before = simdevice.counts["live"]
        run_config(
            "pipeline",
            output_dir=folder,
            device="sim",
            precision="bf16",
            device_memory_gb=0.002,
            **COUNTED | {"stages": stage},
        )
        peaks[stage] = simdevice.counts["peak"] - before
    return peaks


@pytest.mark.slow
def test_the_count_for_an_absent_gpu_is_what_training_takes_on_a_device(tmp_path):
    plan = planned(tmp_path, gpu_memory_gb=16, **COUNTED)
    with sim_process() as on_sim:
        peaks = on_sim(peaks_on_sim, tmp_path)
    print({stage: plan[stage]["device_bytes"] / peak for stage, peak in peaks.items()})
    assert {stage: plan[stage]["device_bytes"] for stage in peaks} == pytest.approx(peaks, rel=0.25)


def test_the_advice_for_a_small_gpu_lowers_the_count(tmp_path):
    settings = COUNTED | {"preset": "medium", "stages": "diffusion", "phantom_size": 64, "gpu_memory_gb": 0.5}
    settings |= {"planned_recipe": False, "backbone": "unet"}
    first = planned(tmp_path, **settings)
    assert first["advice"][-1] == "diffusion does not fit. First, set --activation_checkpointing true."
    second = planned(tmp_path, activation_checkpointing=True, **settings)
    assert second["diffusion"]["device_bytes"] < first["diffusion"]["device_bytes"]
    assert "lower latent_patch_size from [80, 80, 80]" in second["advice"][-1]


@pytest.fixture
def jumps(monkeypatch):
    """The clock jumps by the seconds that are added to this list, so that no real time decides."""
    seconds, clock = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(seconds))
    return seconds


def test_compiling_for_a_later_shape_is_no_cost_of_a_step(jumps):
    class Compiling(BaseTrainer):
        def forward(self, batch):
            jumps.extend([1e4] * (self.state.step in (0, 3)))
            return {"image": batch["image"], "pred": self.model(batch["image"])}

        def losses(self, batch, output):
            return {"l1": output["pred"].abs().mean()}

    network, loader = torch.nn.Linear(1, 1), [torch.ones(1, size, 1) for size in (2, 2, 2, 3, 2, 3, 3, 2)]
    options = {"compile": True, "compile_kwargs": {"disable": True}, "device": "cpu", "max_steps": 6}
    trainer = Compiling(
        network=network, optimizer=torch.optim.SGD(network.parameters()), train_data_loader=loader, **options
    )
    step, warm_up = rehearsal._step_and_warm_up(trainer, seconds=100)
    assert step < 100 and warm_up > 1.9e4


def test_work_that_is_done_once_is_counted_whatever_the_steps(tmp_path, monkeypatch, jumps):
    def plant(owner, name, seconds):
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: jumps.append(seconds) or own(*args, **kwargs))

    plant(DiffusionTrainer, "__init__", 1e4)
    plant(DiffusionTrainer, "_train", 2e4)
    plant(DiffusionEvaluator, "run", 4e4)
    plant(copying, "_searches", 1e4)
    plant(copying.CopyGuard, "__call__", 2e4)
    plan = planned(tmp_path, **QUICK | {"stages": "autoencoder,diffusion,generate", "num_previews": 0})
    assert plan["diffusion"]["setup_seconds"] >= 6.9e4 and plan["generate"]["seconds"] >= 3e4

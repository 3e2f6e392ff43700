"""What a run measures at its first start, and keeps. Speeds are planted, so that no clock decides."""

import pytest
import torch

from monai_gen.errors import UserError
from monai_gen.runner import Hardware, sizing
from monai_gen.runner.planning import measuring
from monai_gen.runner.planning.costs import StageCost
from monai_gen.runner.planning.rehearsal import rehearsed_costs
from monai_gen.weights import ModelFolder
from tests.support import QUICK, command, read_json, results, run_config, run_process

SETTINGS = {key: x for key, x in QUICK.items() if key not in ("max_steps", "adversarial_start")}
SETTINGS |= {"stages": "autoencoder,diffusion", "num_previews": 0, "preset": "tiny"}
MINUTE = 60


def plant(monkeypatch, slowness=1):
    """The preset's 500 and 700 steps take 1,000 and 2,000 minutes, and 40 more go on other work."""

    def rehearsed(run, stages, only_steps=False):
        costs = [
            StageCost("autoencoder", step_seconds=slowness * 2 * MINUTE, setup_seconds=slowness * 10 * MINUTE),
            StageCost("diffusion", step_seconds=slowness * 2000 / 700 * MINUTE),
        ]
        for cost in costs:
            cost.seconds = cost.setup_seconds + cost.step_seconds * run.value(f"{cost.name}_steps")
        return [*costs, StageCost("encode", seconds=slowness * 30 * MINUTE)]

    monkeypatch.setattr(measuring, "rehearsed_costs", rehearsed)


def steps_of(folder):
    return [int(max(folder.glob(f"checkpoints/{name}/*.pt")).stem[5:]) for name in ("autoencoder", "diffusion")]


def test_the_minutes_are_divided_once_and_another_machine_continues_exactly(tmp_path, monkeypatch, log):
    plant(monkeypatch)
    run_config("pipeline", time_budget=40 + 75, output_dir=tmp_path / "a", **SETTINGS)
    recorded = read_json(tmp_path / "a/records/time_budget.json")["steps"]
    assert recorded == {"autoencoder_steps": 12, "diffusion_steps": 18, "adversarial_start": 11}
    assert steps_of(tmp_path / "a") == [12, 18] and "For 115 minutes: autoencoder_steps 12" in log.text
    before = results(tmp_path / "a")
    max((tmp_path / "a").glob("checkpoints/diffusion/*.pt")).unlink()
    plant(monkeypatch, slowness=3)
    run_config("pipeline", time_budget=115, output_dir=tmp_path / "a", **SETTINGS)
    run_config("pipeline", output_dir=tmp_path / "b", **SETTINGS | recorded)
    assert results(tmp_path / "a") == before == results(tmp_path / "b")
    run_config("pipeline", time_budget=40 + 90, output_dir=tmp_path / "a", **SETTINGS)
    assert steps_of(tmp_path / "a") == [15, 21]
    with pytest.raises(UserError, match="began without a time_budget"):
        run_config("pipeline", time_budget=115, output_dir=tmp_path / "b", **SETTINGS)


def test_steps_that_the_user_sets_stay_and_count_as_spent(tmp_path, monkeypatch):
    plant(monkeypatch)
    run_config("pipeline", time_budget=40 + 3 * 2 + 40, autoencoder_steps=3, output_dir=tmp_path, **SETTINGS)
    assert steps_of(tmp_path) == [3, 14]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"time_budget": 50}, r"needs 100\.\d for 10 steps"), ({"time_budget": 500, "max_steps": 2}, "each decide")],
)
def test_a_budget_that_cannot_hold_is_refused(settings, message, tmp_path, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(UserError, match=message):
        run_config("pipeline", output_dir=tmp_path, **SETTINGS | settings)


def on_a_gpu(monkeypatch, memory_gb):
    """The rehearsal is real, and a sample is said to take 1 GiB."""

    def rehearsed(run, stages, **options):
        costs = rehearsed_costs(run, stages, **options)
        for cost in costs:
            cost.device_bytes = 2**30 * (run.value(f"{cost.name}_batch_size") or 0)
        return costs

    monkeypatch.setattr(measuring, "rehearsed_costs", rehearsed)
    monkeypatch.setattr(measuring, "_hardware", lambda run: Hardware(memory_gb=memory_gb))


SMALL = QUICK | {"preset": "small", "max_steps": 2, "num_previews": 0, "diffusion_batch_size": 2}
SMALL |= {"unet_norm_groups": 4}


def test_a_stage_keeps_the_batch_of_the_gpu_on_which_it_began(tmp_path, monkeypatch):
    def recipe_after(memory_gb, **settings):
        on_a_gpu(monkeypatch, memory_gb)
        run_config("pipeline", output_dir=tmp_path, **SMALL | settings)
        return read_json(tmp_path / "records/recipe.json")["settings"]

    first = recipe_after(5, stages="autoencoder")
    assert (first["autoencoder_batch_size"], first["autoencoder_learning_rate"]) == (4, 6e-3)
    assert recipe_after(2, stages="autoencoder", preset="auto", max_steps=3) == first
    assert torch.load(max(tmp_path.glob("checkpoints/autoencoder/*.pt")))["state"]["progress"]["samples_seen"] == 12


@pytest.mark.slow
def test_a_later_stage_is_fitted_when_it_joins_and_few_scans_are_augmented(tmp_path, monkeypatch, log):
    on_a_gpu(monkeypatch, 5)
    run_config("autoencoder", output_dir=tmp_path, **{key: SMALL[key] for key in SMALL if key != "roi_labels"})
    on_a_gpu(monkeypatch, 4)
    monkeypatch.setattr(sizing, "_MANY_PASSES", 0.5)
    monkeypatch.setattr(sizing, "_PASSES_A_COPY", 0.5)
    run_config("pipeline", output_dir=tmp_path, **SMALL | {"stages": "diffusion,controlnet,generate"})
    recipe = read_json(tmp_path / "records/recipe.json")["settings"]
    assert [recipe[f"{stage}_batch_size"] for stage in ("autoencoder", "diffusion", "controlnet")] == [4, 2, 3]
    assert recipe["augmented_copies"] == 2 and ModelFolder.open(tmp_path).manifest.unet_reads_augmentation
    assert log.text.count("which validated best") == 2


@pytest.mark.slow
@pytest.mark.parametrize("config", ["inpainting:pipeline", "autoregressive:pipeline", "mask_model"])
def test_other_families_fill_a_gpu_too(config, tmp_path, monkeypatch):
    on_a_gpu(monkeypatch, 4)
    monkeypatch.setattr(sizing, "_MANY_PASSES", 0.5)
    monkeypatch.setattr(sizing, "_PASSES_A_COPY", 0.2)
    settings = {"preset": "small", "max_steps": 2, "num_phantoms": 5, "phantom_size": 16, "num_previews": 0}
    trainer = {"autoregressive:pipeline": "transformer", "inpainting:pipeline": "diffusion"}.get(config, config)
    run_config(config, output_dir=tmp_path, stages="autoencoder," * (trainer != config) + trainer, **settings)
    recipe = read_json(tmp_path / "records/recipe.json")["settings"]
    assert recipe[f"{trainer}_batch_size"] == 3 and not recipe.get("augmented_copies")


@pytest.mark.slow
def test_ranks_divide_a_budget_without_a_plan(tmp_path):
    settings = SETTINGS | {"stages": "autoencoder", "time_budget": 600, "autoencoder_trainer::max_steps": 2}
    run_process(command("pipeline", ranks=2, output_dir=tmp_path, **settings))
    timed, recipe = (read_json(tmp_path / f"records/{name}.json") for name in ("time_budget", "recipe"))
    assert timed["ranks"] == 2 and timed["steps"]["autoencoder_steps"] == recipe["settings"]["autoencoder_steps"] > 500

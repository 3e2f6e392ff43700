"""``time_budget``. The stages' speed is planted, so that no test depends on the clock."""

import pytest

from monai_gen.errors import UserError
from monai_gen.runner.planning import budget
from monai_gen.runner.planning.costs import StageCost
from tests.support import QUICK, read_json, results, run_config

SETTINGS = {key: x for key, x in QUICK.items() if key not in ("max_steps", "adversarial_start")}
SETTINGS |= {"stages": "autoencoder,diffusion", "num_previews": 0}
MINUTE = 60


def plant(monkeypatch, slowness=1):
    """The preset's 500 and 700 steps take 1,000 and 2,000 minutes, and 40 more go on other work."""
    costs = [
        StageCost("autoencoder", seconds=slowness * 1010 * MINUTE, setup_seconds=slowness * 10 * MINUTE),
        StageCost("encode", seconds=slowness * 30 * MINUTE),
        StageCost("diffusion", seconds=slowness * 2000 * MINUTE),
    ]
    monkeypatch.setattr(budget, "rehearsed_costs", lambda *_: costs)


def steps_of(folder):
    return [int(max(folder.glob(f"checkpoints/{name}/*.pt")).stem[5:]) for name in ("autoencoder", "diffusion")]


def test_the_minutes_are_divided_once_and_another_machine_continues_exactly(tmp_path, monkeypatch, log):
    plant(monkeypatch)
    run_config("pipeline", time_budget=40 + 75, output_dir=tmp_path / "a", **SETTINGS)
    recorded = read_json(tmp_path / "a/records/time_budget.json")["steps"]
    assert recorded == {"autoencoder_steps": 12, "diffusion_steps": 17, "adversarial_start": 11}
    assert steps_of(tmp_path / "a") == [12, 17] and "For 115 minutes: autoencoder_steps 12" in log.text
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
    run_config("pipeline", time_budget=1040 + 40, autoencoder_steps=3, output_dir=tmp_path, **SETTINGS)
    assert steps_of(tmp_path) == [3, 14]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"time_budget": 50}, r"needs 100\.\d for 10 steps"), ({"time_budget": 500, "max_steps": 2}, "each decide")],
)
def test_a_budget_that_cannot_hold_is_refused(settings, message, tmp_path, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(UserError, match=message):
        run_config("pipeline", output_dir=tmp_path, **SETTINGS | settings)


@pytest.mark.slow
def test_the_plan_records_the_steps_for_ranks_to_use(tmp_path, monkeypatch):
    plant(monkeypatch)
    with monkeypatch.context() as ranks:
        ranks.setattr(budget, "distributed", type("Two", (), {"world_size": lambda: 2, "on_main": lambda do: do()}))
        with pytest.raises(UserError, match="Run plan.yaml"):
            run_config("pipeline", time_budget=115, output_dir=tmp_path, **SETTINGS)
        ranks.undo()
        run_config("plan", time_budget=115, output_dir=tmp_path, **SETTINGS)
        plant(monkeypatch, slowness=3)
        ranks.setattr(budget, "distributed", type("Two", (), {"world_size": lambda: 2, "on_main": lambda do: do()}))
        run_config("pipeline", time_budget=115, output_dir=tmp_path, **SETTINGS)
    assert steps_of(tmp_path) == [12, 17]

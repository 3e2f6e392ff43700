"""What a user gives is used or refused, however it is given, and what is refused leaves the records alone."""

import sys
from pathlib import Path

import pytest
import yaml

from monai_gen import UserError
from monai_gen.__main__ import main
from monai_gen.runner import resolve
from tests.runner.cohort import Cohort
from tests.support import config_path, read_json, run_config


def test_a_value_of_the_recipe_may_follow_a_given_one_but_no_chosen_one(tmp_path, log):
    (cohort := Cohort(tmp_path)).train(stages="autoencoder", warmup_steps="$@autoencoder_steps - 1")
    assert read_json(cohort.run / "records/autoencoder.json")["settings"]["warmup_steps"] == 1
    assert "warmup_steps=1" in log.text
    for value in ("$2 * @recipe.diffusion_steps", "@controlnet_steps"):
        with pytest.raises(UserError, match="diffusion_steps is worked out from the recipe"):
            resolve(config_path("pipeline"), {"diffusion_steps": value})


def test_a_flag_wins_over_an_overlay_under_either_name():
    for overlay, flag in (("kl_weight", "recipe::kl_weight"), ("recipe::kl_weight", "kl_weight")):
        config = resolve([config_path("pipeline"), {overlay: 1}], flags={flag: "2"})
        assert resolve(config)["recipe"]["kl_weight"] == 2


@pytest.mark.parametrize(("name", "text"), [("conditions", "region"), ("unet_channels", "8"), ("save_labels", "1")])
def test_adding_to_a_list_that_is_unset_does_not_replace_it(name, text):
    with pytest.raises(UserError, match="no list to add to"):
        resolve(config_path("pipeline"), flags={f"+{name}": text})


def test_an_expression_is_evaluated_once_and_checked(tmp_path):
    cohort, folder = Cohort(tmp_path), f"$__import__('tempfile').mkdtemp(prefix='made', dir={str(tmp_path)!r})"
    cohort.train(stages="autoencoder,diffusion", output_dir=folder, roi_labels="$3-1")
    (made,) = tmp_path.glob("made*")
    assert "unet" in read_json(made / "model/manifest.json")["networks"]
    assert read_json(made / "records/diffusion.json")["settings"]["roi_labels"] == [2]
    with pytest.raises(UserError, match="batch_size is 0"):
        cohort.train(batch_size="$1-1")


def test_an_overlays_idle_setting_is_named(tmp_path, log):
    (mine := tmp_path / "mine.yaml").write_text("augmented_copies: 2")
    Cohort(tmp_path).train("pipeline", mine, stages="autoencoder")
    (line,) = (line for line in log.text.splitlines() if "are left out" in line)
    assert "augmented_copies" in line and "measures" not in line


def test_an_unknown_key_points_to_the_arguments_of_that_name():
    with pytest.raises(UserError, match="diffusion_trainer::roi::weight, controlnet_roi::weight"):
        resolve(config_path("pipeline"), {"roi_weight": 5})


def test_a_refused_change_and_a_check_leave_the_recipe_of_a_begun_run(tmp_path):
    (cohort := Cohort(tmp_path)).train(stages="autoencoder")
    before = read_json(record := cohort.run / "records/recipe.json")
    for change in ({"preset": "small"}, {"kl_weight": 1}):
        with pytest.raises(UserError, match="other data or settings"):
            cohort.train(stages="autoencoder", **change)
        cohort.train("check", stages="autoencoder", **change)
        assert read_json(record) == before
    cohort.train(stages="autoencoder", autoencoder_steps=3)
    assert read_json(record)["settings"]["autoencoder_steps"] == 3


def test_a_users_file_with_a_records_name_is_kept(tmp_path):
    (records := tmp_path / "run/records").mkdir(parents=True)
    (records / "autoencoder.json").write_text('{"mine": 1}')
    Cohort(tmp_path).train(stages="autoencoder")
    assert '{"mine": 1}' in [path.read_text() for path in (tmp_path / "run").rglob("*autoencoder*.json*")]


def test_another_bundles_flags_do_not_reach_a_workflow_inside_it(tmp_path, monkeypatch):
    inner = f"$monai_gen.runner.Workflow({config_path('generate')!r}, seed=1).parser['seed']"
    (mine := tmp_path / "mine.yaml").write_text(yaml.dump({"imports": ["$import monai_gen"], "run": [inner]}))
    monkeypatch.setattr(sys, "argv", [str(Path("monai/bundle/__main__.py")), "run", "--epochs", "5", "--seed", "2"])
    assert run_config(mine) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seed", "1", "--preset", "small", "ddpm"], "'ddpm' belongs to no flag"),
        (["--to", "missing/flat.yaml"], "missing"),
        (["--imports", "['$import a b']"], "in imports fails"),
    ],
)
def test_the_command_refuses_bad_input_briefly(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["resolve", "pipeline", *words])

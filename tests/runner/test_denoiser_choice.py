"""Which backbone a run gets, and how that reads masks."""

import shutil
from pathlib import Path

import pytest

from monai_gen.errors import UserError
from monai_gen.runner import plan_recipe
from monai_gen.weights import ModelFolder
from tests.support import QUICK, config_path, read_json, results, run_config

SMALL = {key: value for key, value in QUICK.items() if key != "mask_embedding_channels"} | {"preset": "small"}
TRAINING = {"stages": ["autoencoder", "diffusion"], "num_previews": 0}


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small") / "run"
    run_config("pipeline", output_dir=folder, **SMALL | TRAINING)
    return folder


def recipe_for(folder, *configs, **settings):
    """The recipe that a run would have. Nothing trains."""
    folder.mkdir(exist_ok=True)
    run = ["$monai_gen.runner.Pipeline().prepared()"]
    return run_config(*configs or ["pipeline"], output_dir=folder, run=run, **SMALL | settings).shared["recipe"]


def choice(recipe):
    return recipe.backbone, recipe.mask_input


@pytest.mark.parametrize(
    ("preset", "given", "expected"),
    [
        ("tiny", {}, ("lean", "controlnet")),
        ("small", {}, ("lean", "concat")),
        ("medium", {"backbone": "auto", "mask_input": "auto"}, ("lean", "concat")),
        ("maisi", {}, ("unet", "controlnet")),
        ("small", {"backbone": "unet"}, ("unet", "controlnet")),
        ("small", {"backbone": "unet", "mask_input": "concat"}, ("unet", "concat")),
        ("small", {"family": "few_labels", "backbone": "lean"}, ("lean", "auto")),
    ],
)
def test_the_table_chooses_what_the_user_leaves_open(preset, given, expected):
    assert choice(plan_recipe(None, preset, **given)) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("lean", "concat")),
        ({"controlnet_steps": 7}, ("lean", "controlnet")),
        ({"contrastive_weight": 0.01}, ("lean", "controlnet")),
        ({"controlnet_trainer::time_shift": 2}, ("lean", "controlnet")),
        ({"stages": "autoencoder,diffusion,controlnet"}, ("lean", "controlnet")),
        ({"unet_network::use_flash_attention": False}, ("unet", "controlnet")),
        ({"unet_network::norm_num_groups": 2}, ("unet", "controlnet")),
        ({"controlnet_network::_target_": "monai.networks.nets.ControlNet"}, ("unet", "controlnet")),
        ({"unet_norm_groups": 2}, ("unet", "controlnet")),
    ],
)
def test_a_setting_brings_the_network_that_reads_it(tmp_path_factory, settings, expected):
    assert choice(recipe_for(tmp_path_factory.getbasetemp() / "unbegun", **settings)) == expected


@pytest.mark.parametrize(("preset", "backbone"), [("tiny", "unet"), ("small", "lean")])
@pytest.mark.parametrize("steering", [{"covariates": ["lesion_radius"]}, {"text_column": "report"}])
def test_a_steered_run_gets_a_backbone_that_learns_its_fields(tmp_path, steering, preset, backbone):
    assert recipe_for(tmp_path, "autoencoder", preset=preset, **steering).backbone == backbone


def test_another_noise_process_asks_for_no_controlnet(tmp_path):
    overlay = config_path("overlays/ddpm")
    assert choice(recipe_for(tmp_path, "pipeline", Path(overlay))) == ("lean", "concat")


def test_settings_that_a_named_denoiser_cannot_read_are_named(tmp_path, log):
    others = {"unet_norm_groups": 2, "unet_network::num_head_channels": 4, "controlnet_steps": 7}
    recipe_for(tmp_path, backbone="lean", mask_input="concat", **others)
    assert "these are left out: unet_network::num_head_channels, unet_norm_groups" in log.text
    assert "the ControlNet's settings are left out: controlnet_steps" in log.text


def test_a_base_model_decides_the_backbone_its_rate_and_the_mask_input(tmp_path, quick_run, small_run, log):
    run_config("pipeline", output_dir=tmp_path / "base", backbone="unet", unet_norm_groups=2, **SMALL | TRAINING)
    tuned = recipe_for(tmp_path / "run", base_model=tmp_path / "base", backbone="lean")
    assert choice(tuned) == ("unet", "controlnet") and "these settings are left out: backbone" in log.text
    assert tuned.diffusion_learning_rate == plan_recipe(None, "small", backbone="unet").diffusion_learning_rate
    assert recipe_for(tmp_path / "run", "controlnet", base_model=tmp_path / "base").backbone == "unet"
    assert choice(recipe_for(tmp_path / "run", base_model=quick_run)) == ("lean", "controlnet")
    assert choice(recipe_for(tmp_path / "run", base_model=small_run, preset="tiny")) == ("lean", "concat")
    # It was named only when that run began.
    assert choice(recipe_for(tmp_path / "base")) == ("unet", "controlnet")


def test_another_backbone_for_a_begun_run_brings_its_own_rows(tmp_path, small_run):
    shutil.copytree(small_run, tmp_path / "run")
    assert choice(recipe_for(tmp_path / "run", controlnet_steps=7)) == ("lean", "concat")
    rate = recipe_for(tmp_path / "run", backbone="unet").diffusion_learning_rate
    assert rate == plan_recipe(None, "small", backbone="unet").diffusion_learning_rate


def test_the_controlnet_config_after_a_denoiser_that_reads_masks(tmp_path, small_run, log):
    folder = shutil.copytree(small_run, tmp_path / "run")
    assert read_json(folder / "records/recipe.json")["settings"]["mask_input"] == "concat"
    run_config("controlnet", output_dir=folder, **SMALL)
    assert "no ControlNet to train" in log.text and results(folder) == results(small_run)
    assert ModelFolder.open(folder).manifest.follows_masks
    with pytest.raises(UserError, match=r"no ControlNet reads controlnet_steps.*--mask_input controlnet"):
        run_config("controlnet", output_dir=folder, controlnet_steps=7, **SMALL)
    with pytest.raises(UserError, match="--stages diffusion,generate"):
        run_config("pipeline", output_dir=tmp_path / "new", base_model=folder, stages="controlnet,generate", **SMALL)

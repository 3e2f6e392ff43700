"""The recipe as a pure function, and how a run keeps it."""

import numpy as np
import pytest
from monai.networks.schedulers import DDPMScheduler, RFlowScheduler

from monai_gen import UserError
from monai_gen.runner import Survey, plan_recipe
from monai_gen.runner.fitting import halved, shrunk
from monai_gen.runner.recipe import FAMILIES, PRESETS
from monai_gen.runner.stored_recipe import kept_values, store_recipe
from tests.support import read_json


def survey(shape, spacing=(3, 3, 3), **facts):
    large = np.prod(shape) > (64**3 if len(shape) == 3 else 96**2)
    return Survey(shapes=np.array([shape]), spacings=np.array([spacing[: len(shape)]]), large=large, **facts)


SMALL, FINE = survey((36, 50, 36)), survey((68, 64, 64), has_ct=True, wants_body=True)


def values(recipe, names):
    return {name: getattr(recipe, name) for name in names}


@pytest.mark.parametrize(
    ("spacing", "factors"),
    [((1, 1, 1), [4, 4, 4]), ((3.9, 3.9, 2.5), [4, 4, 4]), ((1, 1, 3.3), [4, 4, 2]), ((5, 0.7, 0.7), [1, 4, 4])],
)
def test_thick_axes_are_halved_last(spacing, factors):
    assert halved(spacing, 2) == factors and shrunk([128, 128, 20], 40**3) == [56, 57, 20]


@pytest.mark.parametrize(
    ("scans", "expected"),
    [
        (SMALL, {"autoencoder_channels": [16, 16], "latent_patch_size": [40, 40, 40], "default_num_steps": 8}),
        (
            survey((92, 64, 98)),
            {
                "autoencoder_channels": [16, 16],
                "autoencoder_patch_size": [24, 24, 24],
                "latent_patch_size": [44, 32, 45],
                "diffusion_batch_size": 1,
                "conditions": ["spacing", "modality", "position"],
            },
        ),
        (survey((128, 128, 80)), {"autoencoder_channels": [16, 16, 32], "latent_channels": 4}),
        (survey((128, 128, 80), channels=3), {"latent_channels": 8, "autoencoder_steps": 4000}),
        (survey((256, 256, 60), (1, 1, 3.3)), {"compression": [4, 4, 2], "autoencoder_patch_size": [32, 32, 16]}),
        (
            FINE,
            {
                "small_patch_size": [24] * 3,
                "diffusion_steps": 16_000,
                "flow_sample_method": "uniform",
                "controlnet_time_shift": 3,
                "add_body": True,
                "early_share": 0.15,
                "default_early_guidance": 2,
                "default_mask_guidance": 1,
                "default_num_steps": None,
            },
        ),
    ],
)
def test_small_is_fitted_to_the_scans(scans, expected):
    assert values(plan_recipe(scans, "small"), expected) == expected


def test_monais_unet_gets_a_thin_first_level_for_a_fine_latent():
    recipes = (plan_recipe(survey(shape), "small", backbone="unet") for shape in ((92, 64, 98), (128, 128, 80)))
    assert [recipe.unet_channels for recipe in recipes] == [[16, 32, 64, 64], [32, 64, 64]]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"batch_size": 2}, {"small_patch_size": None, "diffusion_steps": 6400, "controlnet_steps": 1500}),
        ({"latent_patch_size": 16, "add_body": False}, {"small_patch_size": None, "add_body": False}),
        ({"early_share": 0, "diffusion_steps": 9}, {"default_mask_guidance": 1.5, "diffusion_steps": 9}),
        ({"lora_rank": 2}, {"early_share": 0}),
        ({"conditions": ["spacing"]}, {"conditions": ["spacing"]}),
        ({"planned_recipe": False}, {"autoencoder_channels": [16, 16, 32], "early_share": 0, "add_body": False}),
    ],
)
def test_a_users_value_wins_with_what_depends_on_it(given, expected):
    assert values(plan_recipe(FINE, "small", **given), expected) == expected


def test_fewer_steps_hold_only_for_a_flow_unless_they_are_given():
    fitted, given = plan_recipe(SMALL, "small"), plan_recipe(SMALL, "small", default_num_steps=20)
    assert [fitted.num_steps_for(RFlowScheduler()), fitted.num_steps_for(DDPMScheduler())] == [8, None]
    assert given.num_steps_for(DDPMScheduler()) == 20


def test_every_preset_and_family_has_a_whole_recipe_in_2d_and_3d():
    scans = (SMALL, FINE, survey((64, 64)), survey((256, 256)))
    for preset, family, own in ((p, f, s) for p in PRESETS for f in FAMILIES for s in scans):
        assert plan_recipe(own, preset, family=family, planned_recipe=True).autoencoder_steps >= 500
    assert plan_recipe(scans[3], "small", planned_recipe=False).autoencoder_channels == [16, 32, 32]


def test_a_begun_run_keeps_what_was_chosen_for_it_but_not_what_was_given(tmp_path):
    first = plan_recipe(FINE, "small", controlnet_steps=7)
    values = first.model_dump(include={"unet_channels", "diffusion_steps", "controlnet_steps"})
    store_recipe(tmp_path, "small", values, first.given, accepted=True)
    assert kept_values(tmp_path, "small") == {}
    (tmp_path / "checkpoints/diffusion").mkdir(parents=True)
    (tmp_path / "checkpoints/diffusion/step_1.pt").touch()
    later = plan_recipe(SMALL, "small", kept=kept_values(tmp_path, "small"))
    assert (later.unet_channels, later.diffusion_steps, later.controlnet_steps) == (first.unet_channels, 16_000, 1500)
    assert kept_values(tmp_path, "medium") == {}

    record = tmp_path / "records/recipe.json"
    record.write_text(record.read_text().replace("16000", "\"$__import__('os').abort()\""))
    assert "abort" in read_json(record)["settings"]["diffusion_steps"]
    with pytest.raises(UserError, match="diffusion_steps is"):
        kept_values(tmp_path, "small")

"""Guidance against the U-Net as it was early in training."""

import pytest
import torch
from ignite.engine import Events

import monai_gen
from monai_gen.errors import UserError
from monai_gen.networks import Denoiser, Guided
from monai_gen.networks.stacking import stacked_conditions
from monai_gen.weights import ModelFolder
from monai_gen.weights.maisi.exporting import export_maisi
from tests.support import QUICK, latent_items, results, run_config, small_denoiser

SETTINGS = QUICK | {"stages": "autoencoder,diffusion,controlnet,generate", "early_share": 0.5, "num_previews": 0}


class Witness:
    """Notes the averaged weights of step 2, and may stop the run after step 3."""

    def __init__(self, stop=False):
        self.stop = stop

    def attach(self, trainer):
        @trainer.on(Events.ITERATION_STARTED)
        def note():
            if trainer.state.step == 2:
                self.weights = trainer.averaged_weights()
            if trainer.state.step == 3 and self.stop:
                raise KeyboardInterrupt


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, witness = tmp_path_factory.mktemp("early"), Witness()
    run_config("pipeline", output_dir=folder, diffusion_handlers=[witness], **SETTINGS)
    return folder, witness.weights


def test_the_prediction_moves_away_from_the_early_unets_also_in_a_batch():
    plain, early = small_denoiser(control=True), small_denoiser().unet
    for parameter in early.parameters():
        parameter.data *= 0.5
    parts = {"conditioners": list(plain.conditioners.values()), "controlnet": plain.controlnet}
    guided = Guided(Denoiser(plain.unet, plain.process, early_unet=early, **parts))
    batch, times = torch.utils.data.default_collate(latent_items(1)), torch.tensor([600.0])
    noisy, inputs = batch["image"], plain.inputs(batch)
    final = plain(noisy, times, inputs)
    weak = early(noisy, times, **{key: value for key, value in inputs.items() if key != "control"})
    conditions = guided.prepare(batch, {"early": 3})
    assert not torch.allclose(final, weak, atol=1e-3)
    torch.testing.assert_close(guided(noisy, times, conditions), weak + 3 * (final - weak))
    both = guided(noisy.repeat(2, 1, 1, 1, 1), times.repeat(2), stacked_conditions([conditions] * 2))
    torch.testing.assert_close(both[1:], weak + 3 * (final - weak), atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="not trained with early_share"):
        Guided(plain).prepare(batch, {"early": 3})


def test_the_model_has_the_weights_of_that_step_and_samples_with_them(trained):
    folder, weights = trained
    stored = ModelFolder.open(folder).tensors("early_unet")
    assert all(torch.equal(value, weights[f"unet.{key}"]) for key, value in stored.items())
    model, mask = monai_gen.load(folder, precision="fp32"), next(folder.glob("samples/labelsTr/*"))
    default, two, off = (model.generate(mask, num_steps=2, early_guidance=scale).image for scale in (None, 2, 1))
    assert torch.equal(default, two) and not torch.equal(default, off)


def test_a_run_that_resumes_after_that_step_ends_the_same(trained, tmp_path):
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        run_config(
            "pipeline", output_dir=tmp_path, checkpoint_interval=1, diffusion_handlers=[Witness(True)], **SETTINGS
        )
    run_config("pipeline", output_dir=tmp_path, **SETTINGS)
    assert results(tmp_path) == results(trained[0])
    with pytest.raises(UserError, match="early_share"):
        run_config("pipeline", output_dir=tmp_path, **SETTINGS | {"early_share": 0.25})


def test_a_fine_tuned_unet_and_an_export_to_maisi_say_that_they_leave_it_out(trained, tmp_path, log):
    tuning = {"base_model": trained[0], "stages": "diffusion", "output_dir": tmp_path / "tuned"}
    with pytest.raises(UserError, match="adapter cannot hold an early U-Net"):
        run_config("pipeline", lora_rank=2, **SETTINGS | tuning)
    run_config("pipeline", **QUICK | tuning)
    tuned = ModelFolder.open(tmp_path / "tuned")
    assert not tuned.has("early_unet") and "early" not in tuned.manifest.sampling.guidance
    monais = {"backbone": "unet", "stages": "autoencoder,diffusion", "max_steps": 2}
    run_config("pipeline", output_dir=tmp_path / "unet", **SETTINGS | monais)
    export_maisi(tmp_path / "unet", tmp_path / "maisi")
    assert not list(tmp_path.glob("maisi/models/early*"))
    assert "was the replaced U-Net's, and is left out" in log.text and "no place for the early U-Net" in log.text


def test_a_student_has_it_baked_in(trained, tmp_path):
    masks = next(trained[0].glob("phantoms/*/labelsTr"))
    few = {"stages": "student", "max_steps": 1, "num_teacher_samples": 2, "num_steps": 2, "num_previews": 0}
    run_config("few_steps", base_model=trained[0], masks=masks, output_dir=tmp_path, precision="fp32", **few)
    model, mask = monai_gen.load(tmp_path, precision="fp32"), next(masks.iterdir())
    assert not model.folder.has("early_unet") and model.generate(mask).record["guidance"]["early"] == 2
    with pytest.raises(UserError, match="baked"):
        model.generate(mask, early_guidance=3)

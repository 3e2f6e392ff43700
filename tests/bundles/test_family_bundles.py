"""Distillation, the diffusion autoencoder and the token model as bundles, and resuming and ranks for every family."""

import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_gen.errors import UserError
from monai_gen.handlers import every_steps
from monai_gen.inferers import StreamingDecoder, StreamingEncoder
from monai_gen.runner import resolve
from monai_gen.weights import ModelFolder
from tests.support import (
    QUICK,
    command,
    config_path,
    read_json,
    relative_error,
    results,
    run_config,
    run_process,
    save_nifti,
)

DATA = {
    key: QUICK[key]
    for key in ("max_steps", "num_phantoms", "phantom_size", "warmup_steps", "num_previews", "precision", "device")
}
TOKENS = DATA | {
    "autoencoder_channels": [1, 4, 4],
    "autoencoder_network::num_embeddings": 8,
    "transformer_width": 12,
    "transformer_depth": 1,
    "num_samples": 1,
}


class Interrupt:
    """Stops the trainer of the named class once, after its third step."""

    def __init__(self, trainer):
        self.trainer = trainer

    def attach(self, engine):
        if type(engine).__name__ == self.trainer:
            engine.add_event_handler(every_steps(3), lambda: 1 / 0)


def family(name, base):
    quick = QUICK | {"num_phantoms": 4, "measures": "intensity"}
    return {
        "inpainting": (["inpainting:pipeline"], quick | {"roi_labels": "spine"}, "DiffusionTrainer"),
        "translation": (["translation:pipeline", "translation:overlays/thick_slices"], quick, "DiffusionTrainer"),
        "lora": (
            ["pipeline", "overlays/concatenate", "overlays/lora"],
            quick | {"base_model": base},
            "DiffusionTrainer",
        ),
        "code": (["diffusion_autoencoder"], quick, "DiffusionTrainer"),
        "vq": (["autoregressive:pipeline"], TOKENS | {"encoder_freeze_step": 3}, "AutoencoderTrainer"),
        "tokens": (["autoregressive:pipeline"], TOKENS | {"covariates": "lesion_radius"}, "TokenTrainer"),
        "student": (
            ["distillation"],
            DATA | {"base_model": base, "student_encoder_channels": [2, 2]},
            "DistillationTrainer",
        ),
    }[name]


FAMILIES = ["inpainting", "translation", "lora", "code", "vq", "tokens", "student"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ("translation", "code"))) for name in FAMILIES]
)
def test_every_family_has_previews_and_resumes_exactly(name, quick_run, tmp_path, log):
    configs, settings, trainer = family(name, quick_run)
    run_config(*configs, output_dir=tmp_path / "whole", **settings)
    settings = settings | {"output_dir": tmp_path / "broken", "checkpoint_interval": 1}
    with pytest.raises(RuntimeError):
        run_config(*configs, train_handlers=[Interrupt(trainer)], **settings)
    run_config(*configs, **settings)
    assert "Resuming at step 2" in log.text and results(tmp_path / "broken") == results(tmp_path / "whole")
    assert len(list(tmp_path.glob("whole/previews/*/*.png"))) == len(list(tmp_path.glob("whole/checkpoints/*")))


def plain_descent(configs, path):
    """An overlay with SGD. Adam and Muon would turn the rounding in a zero gradient into a full step."""
    overlay = {
        f"{key}::optimizer": re.sub(r"monai_gen.engines.make_optimizer\(.*?,", "torch.optim.SGD(", value["optimizer"])
        for key, value in resolve([config_path(name) for name in configs]).items()
        if "make_optimizer" in str(value)
    }
    path.write_text(json.dumps(overlay))
    return path


def numbers_made(run):
    """Each network's weights, and each sample's voxels."""
    model = ModelFolder.open(run)
    weights = {
        part: torch.cat([tensor.flatten().float() for tensor in model.tensors(part).values()])
        for part in model.manifest.networks
    }
    return weights | {path.name: nib.load(path).get_fdata() for path in run.glob("samples/imagesTr/*")}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_trains_on_two_ranks_as_on_one(name, quick_run, tmp_path):
    configs, settings, _ = family(name, quick_run)
    configs, settings = [*configs, plain_descent(configs, tmp_path / "sgd.json")], settings | {"learning_rate": 0.05}
    run_process(command(configs, ranks=2, output_dir=tmp_path / "two", batch_size=1, **settings))
    for folder, batch_size in (("one", 2), ("half", 1)):
        run_config(*configs, output_dir=tmp_path / folder, batch_size=batch_size, **settings)
    two, one, half = (numbers_made(tmp_path / folder) for folder in ("two", "one", "half"))
    assert set(two) == set(one)
    # A rank that learnt alone would be as far off as a run with half the batch.
    errors = {key: [relative_error(run[key], one[key]) for run in (two, half)] for key in one}
    assert all(error <= 0.02 * alone + 1e-6 for error, alone in errors.values()), errors
    assert any(alone > 1e-5 for _, alone in errors.values())


@pytest.mark.parametrize("encoder_channels", [None, [2, 2]])
def test_a_student_drops_into_its_teachers_folder(encoder_channels, quick_run, tmp_path, log):
    run_config(
        "distillation", base_model=quick_run, output_dir=tmp_path, student_encoder_channels=encoder_channels, **DATA
    )
    teacher, model = ModelFolder.open(quick_run), ModelFolder.open(tmp_path)
    assert [model.stored(part) for part in ("unet", "controlnet")] == [
        teacher.stored(p) for p in ("unet", "controlnet")
    ]
    student, image = model.network("autoencoder"), torch.rand(1, 1, 12, 8, 10)
    mean = student.encode(image)[0]
    assert torch.equal(mean, teacher.network("autoencoder").encode(image)[0]) == (encoder_channels is None)
    options = {"precision": "fp32", "memory_limit_gb": 1e-4}
    assert relative_error(StreamingDecoder(**options)(mean, student), student.decode(mean)) < 1e-4
    assert relative_error(StreamingEncoder(**options)(image, student)[0], mean) < 1e-4
    run_config("generate", model_dir=tmp_path, masks=quick_run / "samples", num_steps=1, output_dir=tmp_path / "out")
    assert "has changed" not in log.text and "cannot be streamed" not in log.text
    with pytest.raises(UserError, match="Set --base_model"):
        run_config("distillation", output_dir=tmp_path / "none", **DATA)


def test_a_frozen_encoder_keeps_the_latents_and_the_unet_while_the_decoder_trains(quick_run, tmp_path, log):
    run = shutil.copytree(quick_run, tmp_path / "run")
    lengths = {"max_steps": None, "autoencoder_steps": 8, "diffusion_steps": 4, "controlnet_steps": 4}
    run_config(
        "pipeline", output_dir=run, encoder_freeze_step=4, stages="autoencoder,diffusion,controlnet", **QUICK | lengths
    )
    before, after = (ModelFolder.open(folder).tensors("autoencoder") for folder in (quick_run, run))
    moved = {key.partition(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert moved == {"decoder", "post_quant_conv"} and "6 of 6 are already done" in log.text
    assert log.text.count("starts again") == log.text.count("generate starts again") == 1
    assert ModelFolder.open(run).stored("unet") == ModelFolder.open(quick_run).stored("unet")


def test_interpolation_runs_from_one_scans_code_to_the_next_ones(tmp_path):
    run_config("diffusion_autoencoder", output_dir=tmp_path, **QUICK)
    model = ModelFolder.open(tmp_path)
    untrained = model.stored("code_conditioner").architecture.build(0, "code").state_dict()
    assert all(
        not torch.equal(value, untrained[key])
        for key, value in model.tensors("code_conditioner").items()
        if value.ndim == 5
    )
    first, second = sorted(tmp_path.glob("phantoms/*/imagesTr/*"))[:2]
    affine = nib.load(first).affine

    def generate(name, files, **settings):
        for index, file in enumerate(files):
            save_nifti(tmp_path / name / f"scan{index}.nii", nib.load(file).get_fdata(), affine)
        run_config(
            "generate",
            model_dir=tmp_path,
            scans=tmp_path / name,
            output_dir=tmp_path / f"{name}_out",
            num_steps=2,
            precision="fp32",
            **settings,
        )
        return [nib.load(path).get_fdata() for path in sorted(tmp_path.glob(f"{name}_out/imagesTr/scan0_*"))]

    start, middle, end = generate("path", [first, second], interpolation_steps=3)
    assert np.array_equal(start, generate("first", [first])[0]) and not np.array_equal(start, end)
    assert np.allclose(end, generate("second", [second])[0], atol=0.01) and not np.array_equal(middle, end)


def test_a_token_model_fine_tunes_maps_likelihood_and_samples_smaller_volumes(tmp_path):
    run = tmp_path / "run"
    run_config("autoregressive:pipeline", output_dir=run, **TOKENS)
    model = ModelFolder.open(run)
    assert nib.load(next(run.glob("likelihood/*.nii.gz"))).shape == (16, 16, 16)
    run_config("autoregressive:generate", model_dir=run, output_size=(16, 7, 12), top_k=2, output_dir=tmp_path / "out")
    assert nib.load(tmp_path / "out/imagesTr/sample_000.nii.gz").shape == (16, 7, 12)
    assert read_json(tmp_path / "out/dataset.json")["training"][0]["solver"] == "tokens at temperature 1, top 2"
    given = {
        key: value + 1 if key == "to_logits.bias" else value for key, value in model.tensors("transformer").items()
    }
    torch.save(given, tmp_path / "given.pt")
    for name, settings, start in (
        ("folder", {"base_model": run, "stages": "transformer"}, model.tensors("transformer")),
        ("file", {"transformer_weights": tmp_path / "given.pt", "stages": "autoencoder,transformer"}, given),
    ):
        run_config("autoregressive:pipeline", output_dir=tmp_path / name, learning_rate=1e-6, **TOKENS | settings)
        tuned = ModelFolder.open(tmp_path / name).tensors("transformer")["to_logits.bias"]
        assert 0 < (tuned - start["to_logits.bias"]).abs().max() < 1e-4
    with pytest.raises(UserError, match="does not fit the"):
        run_config("autoregressive:generate", model_dir=run, output_size=32, output_dir=tmp_path / "large")
    with pytest.raises(UserError, match="autoregressive bundle"):
        run_config("generate", model_dir=run, output_dir=tmp_path / "wrong")

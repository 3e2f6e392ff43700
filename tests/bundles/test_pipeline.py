import shutil

import nibabel as nib
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monai_gen.data.phantoms import make_phantom
from monai_gen.errors import UserError
from monai_gen.weights import ModelFolder
from tests.support import QUICK, ROOT, read_json, results, run_config, save_nifti, scan_pair, write_dataset


@pytest.fixture
def finished(quick_run, tmp_path):
    return shutil.copytree(quick_run, tmp_path / "run")


@pytest.mark.slow
def test_the_image_follows_a_moved_lesion(tmp_path):
    lengths = {"autoencoder_steps": 150, "diffusion_steps": 150, "controlnet_steps": 250}
    run_config(
        "pipeline",
        output_dir=tmp_path,
        phantom_size=(32, 32, 16),
        roi_labels="lesion",
        num_previews=0,
        max_masks=1,
        stages="autoencoder,diffusion,controlnet",
        **lengths,
    )
    phantom = make_phantom(np.random.default_rng(99), (32, 32, 16))[1]
    healthy = np.where(phantom.array[0] == 6, np.uint8(2), phantom.array[0])
    x, y, z = np.argwhere(healthy == 2).mean(0).round().astype(int)
    sites = [np.s_[x - 2 : x + 2, y + shift - 2 : y + shift + 2, z - 2 : z + 2] for shift in (-3, 3)]
    images = []
    for index, site in enumerate(sites):
        mask = healthy.copy()
        mask[site] = 6
        path = save_nifti(tmp_path / f"mask{index}/same_noise.nii", mask, phantom.affine)
        run_config("generate", model_dir=tmp_path / "model", masks=path, output_dir=path.parent / "out")
        images.append(nib.load(path.parent / "out/imagesTr/same_noise_000.nii.gz").get_fdata())
    # Lesions are 280 HU darker than liver.
    darkening = [images[1 - index][site].mean() - images[index][site].mean() for index, site in enumerate(sites)]
    print(darkening)
    assert min(darkening) > 100


def test_a_run_leaves_curves_previews_and_records(quick_run):
    curves = EventAccumulator(str(quick_run / "logs/diffusion")).Reload().Tags()["scalars"]
    assert {"train/loss", "validation/loss", "validation/loss_at_0.5"} <= set(curves)
    assert any(name.startswith("loss_by_noise_level/") for name in curves)
    curves = EventAccumulator(str(quick_run / "logs/autoencoder")).Reload().Tags()["scalars"]
    assert {"validation/psnr", "validation/ssim", "train/discriminator_loss"} <= set(curves)
    assert len(list(quick_run.glob("previews/*/*.png"))) == 3 and (quick_run / "samples/contact_sheet.png").exists()
    record, model = read_json(quick_run / "records/controlnet.json"), ModelFolder.open(quick_run)
    frozen, trainable = (
        sum(tensor.numel() for tensor in model.tensors(part).values()) for part in ("unet", "controlnet")
    )
    assert record["parameters"] == {"total": frozen + trainable, "trainable": trainable, "frozen": frozen}
    assert record["seed"] == 0 and "torch" in record["versions"]
    assert read_json(quick_run / "records/recipe.json")["settings"]["optimizer"] == "muon"


def test_stages_run_alone_give_the_pipelines_model(quick_run, tmp_path):
    own = {
        "autoencoder": ["autoencoder_channels", "adversarial_start"],
        "encode": [],
        "diffusion": ["unet_channels"],
        "controlnet": ["mask_embedding_channels"],
    }
    shared = {key: value for key, value in QUICK.items() if not any(key in keys for keys in own.values())}
    with pytest.raises(UserError, match="Run autoencoder.yaml first"):
        run_config("diffusion", output_dir=tmp_path, **shared)
    for stage, keys in own.items():
        run_config(stage, output_dir=tmp_path, **shared, **{key: QUICK[key] for key in keys})
    assert results(tmp_path).items() <= results(quick_run).items() and len(results(tmp_path)) == 3


OVERLAYS = {
    "scheduler": "scheduler: {_target_: monai.networks.schedulers.DDIMScheduler, prediction_type: sample}",
    "argument": "scheduler::loc: 2.0",
    "inferer": "inferer: {_target_: monai_gen.inferers.Sampler, solver: euler, num_steps: 3}",
    "handler": "diffusion_preview: {_target_: monai.handlers.CheckpointSaver, save_dir: $@output_dir / 'mine', "
    "save_dict: {unet: '@unet'}, save_final: true}",
}


@pytest.mark.parametrize("swapped", OVERLAYS)
def test_an_overlay_changes_the_run(swapped, quick_run, tmp_path):
    (tmp_path / "overlay.yaml").write_text(OVERLAYS[swapped])
    run = tmp_path / "run"
    run_config("pipeline", tmp_path / "overlay.yaml", output_dir=run, measures="intensity", **QUICK)
    changed = {
        name.split("/")[1].split("-")[0]
        for name, content in results(run).items()
        if results(quick_run).get(name) != content
    }
    trained = {"unet", "controlnet", "imagesTr"}
    assert (
        changed - {"dataset.json"}
        == {"scheduler": trained, "argument": trained, "inferer": {"imagesTr"}, "handler": set()}[swapped]
    )
    assert (run / "mine").exists() == (not (run / "previews/diffusion").exists()) == (swapped == "handler")


def overlays_that_show(run):
    """The shipped overlays whose effect is in a run's model, curves and samples."""
    model, (sample,) = ModelFolder.open(run), read_json(run / "samples/dataset.json")["training"]
    process, autoencoder = model.process(), model.stored("autoencoder").architecture
    curves = {tag for logs in run.glob("logs/*") for tag in EventAccumulator(str(logs)).Reload().Tags()["scalars"]}
    widened = model.stored("unet").architecture.arguments["in_channels"] > autoencoder.arguments.get(
        "latent_channels", 99
    )
    effects = {
        "concatenate": widened and not model.has("controlnet") and sample["guidance"].get("mask") == 1.5,
        "covariates": "lesion_radius" in sample.get("fields", ()),
        "ddpm": process.kind == "discrete" and process.prediction == "v_prediction",
        "image_loss": "train/image_loss" in curves,
        "lora": (run / "adapter.safetensors").exists() and not (run / "checkpoints/autoencoder").exists(),
        "maisi_flow": process.kind != "discrete" and process.base_voxels == 32**3,
        "sample_metrics": {f"validation/{name}" for name in ("fine_detail", "intensity_gap")} <= curves,
        "text": "report" in sample.get("fields", ()) and sample["guidance"].get("text") == 2,
        "vq": autoencoder.name == "VQVAE" and autoencoder.arguments["num_embeddings"] == 128,
    }
    return {name for name, shows in effects.items() if shows}


@pytest.mark.parametrize(
    "overlay", sorted((ROOT / "bundles/latent_diffusion/configs/overlays").iterdir()), ids=lambda path: path.stem
)
def test_shipped_overlays_and_training_options(overlay, quick_run, tmp_path):
    options = {
        "contrastive_weight": 0.01,
        "activation_checkpointing": True,
        "accumulation_steps": 2,
        "optimizer": "adamw",
        "base_model": quick_run if overlay.stem == "lora" else None,
    }
    # Many CPUs only emulate bf16, so two overlays stand for all.
    options |= {"measures": "intensity,autoencoder", "precision": "bf16" if overlay.stem in ("vq", "ddpm") else "fp32"}
    run_config("pipeline", overlay, output_dir=tmp_path, **QUICK | options)
    assert overlays_that_show(tmp_path) == {overlay.stem}


def test_unlabelled_scans_of_unequal_sizes(tmp_path):
    data = write_dataset(tmp_path / "data", 3, shapes=[(17, 19, 16), (21, 16, 18), (18, 23, 17)]) / "imagesTr"
    settings = QUICK | {"roi_labels": [], "latent_patch_size": "null", "batch_size": 2, "val_fraction": 0}
    run_config("pipeline", data=data, modality="T1", output_dir=tmp_path / "run", **settings)
    assert not ModelFolder.open(tmp_path / "run").has("controlnet")
    assert nib.load(tmp_path / "run/samples/imagesTr/sample_000.nii.gz").shape == (18, 19, 17)


def test_running_again_changes_nothing(finished, quick_run):
    run_config("pipeline", output_dir=finished, **QUICK)
    assert results(finished) == results(quick_run) and not (finished / "superseded").exists()


def test_more_steps_continue_and_set_later_results_aside(finished, quick_run, log):
    settings = QUICK | {"max_steps": None, "autoencoder_steps": 4, "diffusion_steps": 6, "controlnet_steps": 4}
    settings |= {"measures": "intensity"}
    run_config("pipeline", output_dir=finished, **settings)
    assert "Resuming at step 4 of 6" in log.text and "so controlnet starts again" in log.text
    kept = {path.read_bytes() for path in (finished / "superseded").rglob("*") if path.is_file()}
    old = results(quick_run)
    assert all(content in kept or results(finished).get(name) == content for name, content in old.items())
    assert ModelFolder.open(finished).stored("unet").sha256 != ModelFolder.open(quick_run).stored("unet").sha256


def test_changed_settings_and_data_are_named_and_nothing_is_touched(finished, quick_run):
    with pytest.raises(UserError, match=r"unet_channels was \[4, 8\], and is now \[8, 8\]"):
        run_config("pipeline", output_dir=finished, **QUICK | {"unet_channels": [8, 8]})
    with pytest.raises(UserError, match="past the 2 steps"):
        run_config("pipeline", output_dir=finished, **QUICK | {"max_steps": 2})
    save_nifti(
        next(finished.glob("phantoms/*/imagesTr/phantom_003.nii.gz")),
        scan_pair(shape=(16, 16, 16))[0] * 10 - 1000,
        nib.load(next(finished.glob("phantoms/*/labelsTr/phantom_003.nii.gz"))).affine,
    )
    with pytest.raises(UserError, match="changed.*phantom_003"):
        run_config("pipeline", output_dir=finished, **QUICK)
    assert results(finished) == results(quick_run)

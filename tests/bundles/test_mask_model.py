"""The mask_model stage in a pipeline: its grids, its covariates, 2D, resuming, and what its masks are like."""

import json
import shutil

import numpy as np
import pytest

import monai_gen
from monai_gen import UserError
from monai_gen.data import check_data, read_data_list, read_label
from monai_gen.data.labels.anatomy import mask_facts
from monai_gen.data.training.label_data import MaskSurvey
from monai_gen.generation import plan_samples
from monai_gen.inferers.mask_sampler import MaskSampler
from monai_gen.weights import ModelFolder
from tests.support import read_json, run_config, save_nifti

SHORT = {"max_steps": 2, "precision": "fp32", "device": "cpu", "mask_model_channels": [8, 16], "val_fraction": 0.1}
PIPELINE = SHORT | {"latent_space": "voxels", "unet_channels": [4, 4], "mask_input": "concat", "num_previews": 1}
PIPELINE |= {"stages": "diffusion,mask_model,generate", "generate_masks": True, "withhold_copies": False}
PIPELINE |= {"num_steps": 1, "num_samples": 3, "spatial_dims": 2, "covariates": "finding,age"}


def write_stacks(folder, count, slices=(3, 4, 5)):
    """A cavity in a wall, on grids that all differ. It is larger with the finding `wide`."""
    rows = []
    for number in range(count):
        x, y, _ = np.mgrid[: 20 + number, :24, : slices[number % len(slices)]]
        distance = np.hypot(x - 10, y - 12) - (6 if number % 2 else 3) - number / count
        label = np.select([distance < 0, distance < 2], [2, 1]).astype(np.uint8)
        rows.append({"image": f"{number}.nii", "label": f"{number}_label.nii", "age": 30 + 2 * number})
        rows[-1]["finding"] = "wide" if number % 2 else "narrow"
        noise = np.random.default_rng(number).random(label.shape, np.float32)
        for key, array in (("image", label + noise), ("label", label)):
            save_nifti(folder / rows[-1][key], array, np.diag([1.0, 1, 8, 1]))
    content = {"modality": "mri", "labels": {"1": "wall", "2": "cavity"}, "training": rows}
    (folder / "dataset.json").write_text(json.dumps(content))
    return folder / "dataset.json"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_stacks(tmp_path_factory.mktemp("stacks"), 18)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    run_config("pipeline", data=data, output_dir=(folder := tmp_path_factory.mktemp("run")), **PIPELINE)
    return folder


def test_a_2d_pipeline_draws_whole_stacks_with_their_own_grids_and_covariates(run):
    rows = read_json(run / "samples/dataset.json")["training"]
    records = [read_json(path) for path in run.glob("samples/records/samples/*")]
    shapes = {read_label(run / "samples" / row["label"]).shape for row in rows}
    assert len(shapes) == 3 and all(shape[1] == 24 and 2 <= shape[2] <= 6 for shape in shapes)
    assert {record["from_patient"] for record in records} == {"nothing"}
    assert all(own["fields"]["finding"] in ("wide", "narrow") and float(own["fields"]["age"]) % 1 for own in records)
    assert list(run.glob("previews/mask_model/*.png"))


def test_the_mask_follows_each_row_of_covariates_and_a_given_grid(run):
    model, both = ModelFolder.open(run), {"finding": ["narrow", "wide"]}
    requests = plan_samples(model, generate_masks=True, num_samples=8, covariate_values=both)
    narrow, wide = np.reshape([request.notes["anatomy_sizes"][1] for request in requests], (8, 2)).mean(0)
    assert [request.fields["finding"] for request in requests] == both["finding"] * 8 and wide > narrow + 0.2
    sample = monai_gen.load(run, num_steps=1, withhold_copies=False).generate(
        generate_masks=True, covariate_values=both, index=3
    )
    assert np.array_equal(sample.label.numpy(), requests[3].load().array)
    (request,) = plan_samples(model, generate_masks=True, output_size=[40, 30, 6], spacing=[0.5, 1, 8])
    assert (request.load().shape, request.load().spacing) == ((40, 30, 6), (0.5, 1, 8))
    with pytest.raises(UserError, match="over 1024"):
        plan_samples(model, generate_masks=True, spacing=[0.001] * 3)


def test_an_odd_mask_is_drawn_again_and_a_stray_piece_is_removed(run, data, monkeypatch):
    sound = read_label(data.parent / "3_label.nii").array[0]
    broken, strayed = sound.copy(), sound.copy()
    broken[:10], strayed[-1, -1, 0] = 0, 2
    draws = iter([np.minimum(sound, 1), broken, strayed, broken])
    monkeypatch.setattr(MaskSampler, "_placed", lambda *_: next(draws))
    (request,) = plan_samples(ModelFolder.open(run), generate_masks=True, output_size=sound.shape)
    assert np.array_equal(request.load().array[0], sound)


def test_a_label_that_is_too_small_for_the_code_is_named(tmp_path, log):
    label = np.zeros((24, 24, 24), np.uint8)
    label[2:22, 2:22, 2:22], label[8:10, 8:10, 8:10] = 1, 2
    save_nifti(tmp_path / "imagesTr/a.nii", label + np.float32(1))
    save_nifti(tmp_path / "labelsTr/a.nii", label)
    data = check_data(read_data_list(tmp_path, modality="mri"), label_names={1: "organ", 2: "speck"}, val_fraction=0)
    MaskSurvey(data, tmp_path / "cache", side=20, levels=2)
    assert "too small" not in log.text
    MaskSurvey(data, tmp_path / "cache", side=6, levels=2)
    assert "too little of them: 2 (speck). Raise mask_model_size" in log.text


def test_a_pipeline_without_the_stage_says_so(data, tmp_path):
    with pytest.raises(UserError, match="Add mask_model to stages"):
        run_config("pipeline", data=data, output_dir=tmp_path, **PIPELINE | {"stages": "diffusion,generate"})


@pytest.mark.slow
def test_a_stopped_stage_resumes_to_the_same_weights(run, data, tmp_path):
    settings = SHORT | {"data": data, "base_model": run, "max_steps": 4, "checkpoint_interval": 2}
    run_config("mask_model", output_dir=tmp_path / "whole", **settings)
    shutil.copytree(tmp_path / "whole", tmp_path / "stopped", ignore=shutil.ignore_patterns("model", "step_*4.pt"))
    run_config("mask_model", output_dir=tmp_path / "stopped", **settings)
    whole, stopped, base = (ModelFolder.open(path).manifest for path in (tmp_path / "whole", tmp_path / "stopped", run))
    assert whole == stopped and whole.networks["unet"] == base.networks["unet"]
    assert whole.networks["mask_unet"] != base.networks["mask_unet"]


@pytest.mark.slow
def test_a_model_of_pictures_learns_closed_walls_of_the_size_asked_for(run, tmp_path):
    data = write_stacks(tmp_path, 24, slices=[1])
    run_config("mask_model", data=data, base_model=run, output_dir=tmp_path / "run", **SHORT | {"max_steps": 200})
    model = ModelFolder.open(tmp_path / "run")
    assert model.stored("mask_unet").architecture.arguments["spatial_dims"] == 2
    small, large = (
        [
            mask_facts(request.load().array[0], (1, 1, 8))
            for request in plan_samples(model, anatomy_sizes={"cavity": size}, num_samples=5)
        ]
        for size in (0.1, 0.9)
    )
    assert 2 * max(own["size", 2, 0] for own in small) < min(own["size", 2, 0] for own in large)
    assert [(own["contact", 2, 1], own["pieces", 1, 0]) for own in small + large] == [(1, 1)] * 10

"""Augmented copies, the body label, positions and small patches, through the pipeline."""

import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
from ignite.engine import Events

import monai_gen
from monai_gen.data import read_image, read_label
from monai_gen.data.io import pictures
from monai_gen.errors import UserError
from monai_gen.weights import ModelFolder
from tests.bundles.cts import FEW, write_cts
from tests.support import read_json, results, run_config, save_nifti, small_denoiser

ALL = FEW | {"augmented_copies": 3, "add_body": True, "conditions": "spacing,modality,position", "max_steps": 6}


class Batches:
    def __init__(self, stop=None):
        self.seen, self.stop = [], stop

    def attach(self, trainer):
        @trainer.on(Events.ITERATION_STARTED)
        def note():
            self.seen.append(trainer.state.batch)
            if (type(trainer).__name__, trainer.state.step) == self.stop:
                raise KeyboardInterrupt


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, batches = tmp_path_factory.mktemp("realism"), Batches()
    settings = ALL | {"data": write_cts(folder), "batch_size": 4}
    with patch.object(pictures, "contact_sheet", wraps=pictures.contact_sheet) as sheet:
        run_config("pipeline", output_dir=folder / "run", controlnet_handlers=[batches], **settings)
    seen = {key: torch.cat([own[key] for own in batches.seen]) for key in ("augmentation", "label")}
    return folder, settings, seen | {"legends": [call.kwargs.get("legend") or {} for call in sheet.call_args_list]}


def test_previews_name_the_added_body_label(trained):
    *_, seen = trained
    assert {legend[255] for legend in seen["legends"] if 255 in legend} == {"body"}


def test_training_sees_copies_with_their_codes_and_masks_with_and_without_the_body(trained):
    *_, seen = trained
    codes, labels = seen["augmentation"], seen["label"]
    assert {tuple(code[:2].tolist()) for code in codes} == {(0, 0), (1, 0), (0, 1), (1, 1)}
    assert 0.5 <= (labels == 255).flatten(1).any(1).float().mean() < 1
    for code, label in zip(codes, labels, strict=True):
        if not code[1]:
            # The larger gland is the left one, unless the scan is mirrored.
            assert ((label == 1).sum() > (label == 2).sum()) != bool(code[0])


def test_a_run_resumes_exactly_even_without_its_cache(trained, tmp_path):
    folder, settings, _ = trained
    for stop in (("DiffusionTrainer", 3), ("ControlNetTrainer", 2)):
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            run_config(
                "pipeline", output_dir=tmp_path, checkpoint_interval=1, train_handlers=[Batches(stop)], **settings
            )
        shutil.rmtree(tmp_path / "cache")
    run_config("pipeline", output_dir=tmp_path, **settings)
    assert results(tmp_path) == results(folder / "run")


def test_the_skin_follows_the_listed_ct_and_the_saved_mask_is_the_users(trained, tmp_path, log):
    folder, *_ = trained
    manifest, model = ModelFolder.open(folder / "run").manifest, monai_gen.load(folder / "run", precision="fp32")
    assert (manifest.labels.body, manifest.unet_reads_augmentation) == (255, True)
    settings = {"model_dir": folder / "run", "masks": folder / "list.json", "outline_from_scans": True}
    run_config("generate", num_steps=2, output_dir=tmp_path, **settings)
    index = read_json(tmp_path / "dataset.json")
    assert list(index["labels"]) == ["0", "1", "2"] and "expects the body label" not in log.text
    for number, row in enumerate(index["training"]):
        air = read_image(folder / f"ct{number}.nii").array == -1000
        assert (read_image(tmp_path / row["image"]).array[air] == -1000).all()
        assert np.array_equal(read_label(tmp_path / row["label"]).array, read_label(folder / f"mask{number}.nii").array)
    alone = model.generate(folder / "mask3.nii", num_steps=2).image.numpy()
    assert (alone[air] > -1000).any()


@pytest.mark.parametrize("clears_air", [True, False])
def test_only_a_model_that_says_so_clears_the_air_around_its_own_body(trained, tmp_path, clears_air):
    folder, *_ = trained
    model = ModelFolder.open(shutil.copytree(folder / "run/model", tmp_path / "model"))
    assert model.manifest.labels.clears_air
    model.save(labels=model.manifest.labels.model_copy(update={"clears_air": clears_air}))
    with patch("monai_gen.generation.synthesis.open_air", lambda ct, label: label == 0):
        sample = monai_gen.load(model.path).generate(folder / "mask3.nii", num_steps=1)
    assert (sample.image.numpy()[sample.label.numpy() == 0] == -1000).all() == clears_air


def test_an_outline_of_the_users_is_kept_and_a_missing_scan_is_named(trained, tmp_path):
    folder, *_ = trained
    model, mask = monai_gen.load(folder / "run", precision="fp32"), read_label(folder / "mask0.nii")
    mask.array[0, 3:20, 3:17][mask.array[0, 3:20, 3:17] == 0] = 255
    sample = model.generate(save_nifti(tmp_path / "own.nii", mask.array[0], mask.affine), num_steps=1)
    assert np.array_equal(sample.label, mask.array) and (sample.image.numpy()[mask.array == 0] == -1000).all()
    (tmp_path / "list.csv").write_text(f"image,label\ngone.nii,{folder / 'mask0.nii'}")
    with pytest.raises(UserError, match="(?s)outline_from_scans false.*gone.nii does not exist"):
        settings = {"model_dir": folder / "run", "masks": tmp_path / "list.csv", "outline_from_scans": True}
        run_config("generate", output_dir=tmp_path / "out", **settings)


@pytest.mark.parametrize("reads", [True, False])
def test_a_code_of_zero_is_the_stock_network_and_a_frozen_unet_gets_only_what_it_knows(reads):
    denoiser, embeddings = small_denoiser(control=True, unet_reads_augmentation=reads), []
    batch = {"spacing": torch.ones(1, 3), "modality": torch.ones(1), "label": torch.ones(1, 1, 16, 16, 16).byte()}
    denoiser.unet.middle_block.resnet_1.register_forward_pre_hook(lambda _, inputs: embeddings.append(inputs[1]))
    noisy, time = torch.randn(1, 2, 4, 4, 4), torch.tensor([300.0])
    codes = [{"augmentation": torch.eye(12)[:1]}, {"augmentation": torch.zeros(1, 12)}, {}]
    mirrored, untouched, sampled = (denoiser(noisy, time, denoiser.inputs(batch | code)) for code in codes)
    assert torch.equal(untouched, sampled) and not torch.allclose(mirrored, sampled)
    assert torch.equal(embeddings[0], embeddings[2]) != reads
    with pytest.raises(UserError, match="would leak"):
        small_denoiser().inputs(batch | codes[0])


def test_a_patch_has_the_positions_that_sampling_gives_that_part_of_the_scan(trained, tmp_path):
    folder, settings, _ = trained
    run, batches = shutil.copytree(folder / "run", tmp_path / "run"), Batches()
    own = {"latent_patch_size": 4, "max_steps": 8, "accept_changes": True, "stages": "diffusion"}
    parser = run_config("pipeline", output_dir=run, diffusion_handlers=[batches], **settings | own).parser
    conditioner, given = parser.get_parsed_content("sampling_denoiser").conditioners["position"], []
    conditioner.register_forward_hook(lambda *call: given.append(call[2]["concat"][0]))
    parser.get_parsed_content("synthesizer")(read_label(folder / "mask0.nii"), modality="ct", noise=[0])
    (whole,), corners = given, set()
    assert whole[0, :, 0, 0].tolist() == pytest.approx(np.arange(-11, 12, 2) / 12)
    for cut in torch.cat([batch["position"] for batch in batches.seen]):
        ((x, y, z),) = (whole == cut[:, :1, :1, :1]).all(0).nonzero().tolist()
        assert torch.equal(cut, whole[:, x : x + 4, y : y + 4, z : z + 4])
        corners.add((x, y, z))
    assert len(corners) > 3


def test_a_share_of_the_patches_is_small_whatever_the_order_of_reading(trained, tmp_path):
    folder, settings, _ = trained
    own = {"latent_patch_size": 8, "small_patch_size": 4, "controlnet_patches::small_share": 0.75, "stages": []}
    parser = run_config(
        "pipeline", output_dir=shutil.copytree(folder / "run", tmp_path / "run"), **settings | own
    ).parser
    patches, keys = parser.get_parsed_content("controlnet_patches"), [(epoch, 0) for epoch in range(100)]
    items = [patches[key] for key in keys]
    sides = [item["image"].shape[1] for item in items]
    assert set(sides) == {4, 8} and 62 <= sides.count(4) <= 88
    assert all(item["label"].shape[1] == 2 * item["position"].shape[1] == 2 * item["image"].shape[1] for item in items)
    assert [patches[key]["image"].shape[1] for key in keys[19::-1]] == sides[19::-1]


def test_all_of_it_in_2d(tmp_path):
    settings = ALL | {"data": write_cts(tmp_path), "spatial_dims": 2, "planned_recipe": True, "max_steps": 2}
    run_config("pipeline", output_dir=tmp_path / "run", outline_from_scans=True, **settings)
    sample, scan = read_image(next(tmp_path.glob("run/samples/imagesTr/*"))), read_image(tmp_path / "ct3.nii")
    assert (sample.array[scan.array == -1000] == -1000).all()
    assert ModelFolder.open(tmp_path / "run").network("unet").in_channels == 4 + 2 + 2

"""2D models: slices in training, stacks and pictures in generation, and what is refused."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.apps.generation.maisi.networks.controlnet_maisi import ControlNetMaisi
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.losses import JukeboxLoss
from monai.networks.nets import AutoencoderKL
from PIL import Image
from safetensors.torch import load_file
from scipy import ndimage

import monai_gen
from monai_gen.data import LatentPatches, check_data, read_data_list
from monai_gen.data.training.cache import LatentCache
from monai_gen.data.volume import Volume
from monai_gen.errors import UserError
from monai_gen.generation.stacks import stack_noise
from monai_gen.generation.starting_scan import GivenScan
from monai_gen.losses.reconstruction import SpectralLoss
from monai_gen.networks import Codec
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.tuning.fast import accelerate
from monai_gen.weights import ModelFolder
from tests.support import (
    QUICK,
    randomized,
    read_json,
    relative_error,
    results,
    run_config,
    save_nifti,
    scan_pair,
    small_autoencoder,
    synthesizer_of,
    write_dataset,
)

FLAT = QUICK | {"spatial_dims": 2, "roi_labels": [], "val_fraction": 0.25, "batch_size": 2}
TO_SAMPLES = ["autoencoder", "diffusion", "controlnet", "generate"]
SHAPES = [(21, 18, 7), (24, 17, 8), (19, 20, 9), (22, 22, 7)]


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("stacks"), shapes=SHAPES)


@pytest.fixture(scope="module")
def flat_run(stacks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flat") / "run"
    run_config("pipeline", data=stacks, output_dir=folder, stages=TO_SAMPLES, **FLAT)
    return folder


@pytest.fixture(scope="module")
def lively_model(stacks, tmp_path_factory):
    """MONAI's networks, with random weights that are large enough for every input to matter."""
    folder = tmp_path_factory.mktemp("lively")
    run_config("pipeline", data=stacks, output_dir=folder, stages=TO_SAMPLES[:-1], backbone="unet", **FLAT)
    model = ModelFolder.open(folder)
    torch.manual_seed(0)
    model.save({part: randomized(model.stored(part).architecture.build()) for part in ("unet", "controlnet")})
    return model


def stock_network(model, part, kind):
    stored = read_json(model.path / "manifest.json")["networks"][part]
    assert stored["architecture"]["arguments"]["spatial_dims"] == 2
    network = kind(**stored["architecture"]["arguments"])
    network.load_state_dict(load_file(model.path / stored["file"]))
    return network.eval()


@torch.no_grad()
def test_a_stack_equals_stock_monai_run_on_each_slice(lively_model, monkeypatch):
    monkeypatch.setattr("monai_gen.data.slices._PIXELS_TOGETHER", 3 * 16 * 12)
    kinds = {"autoencoder": AutoencoderKL, "unet": DiffusionModelUNetMaisi, "controlnet": ControlNetMaisi}
    autoencoder, unet, controlnet = (stock_network(lively_model, *item) for item in kinds.items())
    label, noise = scan_pair(shape=(16, 12, 7))[1], torch.randn(4, 8, 6, 7)
    synthesizer = synthesizer_of(lively_model, num_steps=1, mask_guidance=1, precision="fp32", device="cpu")
    sample = synthesizer(Volume(label[None], np.diag([1.0, 1, 5, 1])), modality="mri", noise=noise).array[0]

    latent, time, code = lively_model.manifest.latent, torch.tensor([1000.0]), torch.tensor([8])
    shift, scale = (torch.tensor(values).view(1, -1, 1, 1) for values in (latent.shift, latent.scale))
    for z in range(7):
        angle = np.pi * (z + 0.5) / 7
        place = torch.tensor([np.cos(angle), np.sin(angle)]).float().view(1, 2, 1, 1).expand(1, 2, 8, 6)
        x = torch.cat([noise[None, ..., z], place], dim=1)
        bits = torch.from_numpy(np.unpackbits(label[None, :, :, z], axis=0, bitorder="little"))[None].float()
        down, middle = controlnet(x, time, bits, class_labels=code)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        velocity = unet(x, time, class_labels=code, spacing_tensor=torch.tensor([[1.0, 1, 5]]), **residuals)
        expected = 1000 * autoencoder.decode((x[:, :4] + velocity) / scale + shift)[0, 0].clamp(min=0)
        assert relative_error(sample[..., z], expected) < 1e-3


def test_an_edit_keeps_the_place_of_the_slices_that_it_redraws(lively_model):
    synthesizer, places = synthesizer_of(lively_model, num_steps=1), []
    synthesizer.denoiser.conditioners["place"].register_forward_pre_hook(
        lambda _, given: places.extend(given[0]["slice_place"].tolist())
    )
    scan, region = np.zeros((1, 8, 8, 10), np.float32), np.zeros((1, 8, 8, 10), bool)
    region[..., 7] = True
    mask = Volume(region.astype(np.uint8), np.eye(4))
    given = GivenScan(mask, scan, region, (0, 1), scan, stack_axis=2)
    synthesizer(mask, modality="mri", noise=[0], given=given)
    assert places == [0.75]


def test_slices_of_a_stack_share_their_noise_and_stay_standard_normal(lively_model):
    noise = stack_noise((4, 64, 64, 3), torch.Generator().manual_seed(0), 0.7).flatten(0, 2)
    assert torch.allclose(noise.T.cov(), 0.7 + 0.3 * torch.eye(3), atol=0.04)
    synthesizer, mask = synthesizer_of(lively_model), Volume(np.zeros((1, 32, 32, 8), np.uint8), np.eye(4))
    one, other = (synthesizer(mask, modality="mri", noise=[key]).array[0] for key in (0, 1))
    assert np.abs(one[..., 3] - one[..., 4]).mean() < 0.6 * np.abs(one[..., 3] - other[..., 4]).mean()


def test_a_training_item_is_one_slice_with_its_own_label_and_place(stacks, tmp_path):
    data = check_data(read_data_list(stacks), spatial_dims=2, val_fraction=0)
    cache, case = LatentCache(tmp_path, data, autoencoder="", factor=2), data.train[0]
    x, y, z = np.indices(data.facts[case.name].shape)
    coordinates = torch.from_numpy(np.stack([x, y, z])[:, ::2, ::2]).float()
    cache.write(case, coordinates, torch.zeros_like(coordinates), ((x + 2 * y + 5 * z) % 7).astype(np.uint8)[None])
    patches, seen = LatentPatches(cache, [case], patch_size=[4, 6], stride=2, labelled=True), set()
    for item in (patches[epoch, 0] for epoch in range(60)):
        own_x, own_y, own_z = item["image"]
        assert item["image"].shape == (3, 4, 6)
        assert torch.equal(item["label"][0, ::2, ::2].float(), (own_x + 2 * own_y + 5 * own_z) % 7)
        assert float(item["slice_place"]) == pytest.approx((own_z[0, 0] + 0.5) / z.shape[2])
        seen.add(int(own_z[0, 0]))
    assert seen == set(range(z.shape[2]))


@torch.no_grad()
def test_the_codec_takes_stacks_and_slices_alike():
    network, stack = small_autoencoder(spatial_dims=2), torch.rand(2, 1, 12, 8, 3)
    codec = Codec(network, shift=[1.0, 2.0], scale=[3.0, 4.0])
    mean = codec.encode(stack)[0]
    for z in range(3):
        assert relative_error(mean[..., z], network.encode(stack[..., z])[0]) < 1e-4
        expected = network.decode(mean[..., z])
        assert relative_error(codec.decode(codec.normalize(mean))[..., z], expected) < 1e-4
        assert relative_error(codec.decode(codec.normalize(mean[..., z])), expected) < 1e-4


def test_2d_terms_and_layers():
    one, other = torch.rand(2, 1, 1, 12, 10)
    assert torch.allclose(SpectralLoss()(one, other), JukeboxLoss(spatial_dims=2)(one, other), rtol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        assert accelerate(small_autoencoder(spatial_dims=2)).decode(torch.rand(1, 2, 4, 4)).dtype == torch.float32
    label = torch.ones(2, 1, 6, 5, dtype=torch.uint8)
    label[1, 0, 2:4, 2] = 2
    assert torch.equal(MaskConditioner([2]).null({"control": label})["control"], torch.ones_like(label))


def test_python_gives_the_pipelines_sample_on_the_masks_grid(stacks, flat_run):
    (written,) = (flat_run / "samples/imagesTr").iterdir()
    mask = stacks / "labelsTr" / written.name.replace("_000", "")
    sample = monai_gen.load(flat_run).generate(mask, num_steps=2, precision="fp32", device="cpu")
    assert sample.image.shape[1:] == nib.load(mask).shape
    assert np.array_equal(sample.image[0].numpy(), nib.load(written).get_fdata())
    assert "PlaceConditioner" in [item["name"] for item in read_json(flat_run / "model/manifest.json")["conditioners"]]
    assert len(list(flat_run.glob("previews/*/*.png"))) == 3


@pytest.mark.slow
def test_a_resumed_run_is_exact(stacks, flat_run, tmp_path):
    options = FLAT | {"data": stacks, "output_dir": tmp_path, "stages": TO_SAMPLES}
    run_config("pipeline", **options, checkpoint_interval=3)
    for stage in TO_SAMPLES[:3]:
        (tmp_path / "checkpoints" / stage / "step_000000004.pt").unlink()
    shutil.rmtree(tmp_path / "samples")
    (tmp_path / "model/manifest.json").unlink()
    run_config("pipeline", **options)
    assert results(tmp_path) == results(flat_run)


@pytest.mark.parametrize("mode", ["L", pytest.param("RGB", marks=pytest.mark.slow)])
def test_a_folder_of_pictures_trains_and_generates(tmp_path, mode):
    for index in range(4):
        image, label = scan_pair(index, (20 + index, 14, 3))
        pixels = image[..., 1] if mode == "L" else image
        for folder, array in (("images", pixels), ("labels", label[..., 1])):
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(tmp_path / "data" / folder / f"picture{index}.png")
    settings = FLAT | {"autoencoder_patch_size": [8, 12], "latent_patch_size": "null", "stages": TO_SAMPLES}
    settings |= {"data": tmp_path / "data", "output_dir": tmp_path / "run", "modality": "unknown"}
    if mode == "RGB":
        with pytest.raises(UserError, match="3 colour channels"):
            monai_gen.train(**settings)
        settings["channels"] = "0,1,2"
    model = monai_gen.train(**settings)
    assert model.folder.manifest.conditioner("PlaceConditioner") is None
    sample = model.generate(tmp_path / "data/labels/picture3.png", num_steps=2)
    assert sample.image.shape == (len(mode), 14, 23, 1)
    assert np.array_equal(sample.label[0, ..., 0].numpy().T, label[..., 1])
    assert sample.picture().height > 256 * len(mode)


def test_inpainting_changes_only_its_region(stacks, flat_run, tmp_path):
    options = {"base_model": flat_run, "stages": ["diffusion", "generate"]}
    run_config("inpainting:pipeline", data=stacks, output_dir=tmp_path, **FLAT | {"roi_labels": "lesion"}, **options)
    (written,) = (tmp_path / "samples/imagesTr").iterdir()
    scan = nib.load(stacks / "imagesTr" / written.name.replace("_000", "")).get_fdata()
    region = nib.load(next(tmp_path.glob("samples/region*/*.nii.gz"))).get_fdata() > 0
    changed = nib.load(written).get_fdata() != scan
    assert changed[region].mean() > 0.9
    assert not changed[~ndimage.maximum_filter(region, (5, 5, 1))].any()

    image, label = scan_pair(shape=(21, 18, 7))
    turned = np.diag([6.0, 1, 1, 1])  # Sagittal slices.
    scan = save_nifti(tmp_path / "sagittal.nii.gz", np.moveaxis(image, 2, 0), turned)
    mask = save_nifti(tmp_path / "mask.nii.gz", np.moveaxis(label, 2, 0), turned)
    model = monai_gen.load(tmp_path)
    healthy = model.generate(scan, label=mask, edit="remove", num_steps=1).image[0].numpy()
    assert (healthy != nib.load(scan).get_fdata()).any((1, 2)).tolist() == (label == 2).any((0, 1)).tolist()
    assert model.generate(scan, edit="extend", num_steps=1).image.shape == (1, 7, 21, 26)
    with pytest.raises(UserError, match="cannot continue a stack"):
        model.generate(scan, edit="extend", extend_voxels=[2, 0, 0, 0, 0, 0])


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ("translation:pipeline", "Restoration"),
        ("autoregressive:pipeline", "Token models"),
        ("distillation", "Distillation"),
        ("diffusion_autoencoder", "Diffusion autoencoders"),
    ],
)
def test_other_families_refuse_2d_before_anything_runs(flat_run, tmp_path, config, name):
    for cause in ({"spatial_dims": 2}, {"base_model": flat_run}):
        with pytest.raises(UserError, match=f"{name}.* 2D.*spatial_dims"):
            run_config(config, output_dir=tmp_path / "run", **cause, **{"added_noise": 0.1} if "Rest" in name else {})
    assert not (tmp_path / "run").exists()


def test_what_needs_3d_says_so(stacks, flat_run, quick_run, tmp_path):
    with pytest.raises(UserError, match="base_model is 3D"):
        run_config("pipeline", base_model=quick_run, output_dir=tmp_path, **FLAT)
    with pytest.raises(UserError, match="MAISI.* 2D"):
        run_config("maisi:export", model_dir=flat_run, weights_dir=tmp_path / "weights")
    with pytest.raises(UserError, match="one value or three"):
        run_config("autoencoder", data=stacks, output_dir=tmp_path, autoencoder_patch_size=[8, 8], max_steps=1)
    with pytest.raises(UserError, match="counts 3D networks only"):
        run_config("plan", data=stacks, output_dir=tmp_path, gpu_memory_gb=16, **FLAT)


@pytest.mark.slow
@pytest.mark.parametrize("overlay", ["vq", "concatenate", "ddpm", "lora"])
def test_overlays_run_in_2d(stacks, flat_run, tmp_path, overlay):
    options = {"base_model": flat_run} if overlay == "lora" else {"stages": TO_SAMPLES}
    run_config("pipeline", f"overlays/{overlay}", data=stacks, output_dir=tmp_path, **FLAT, **options)
    (written,) = (tmp_path / "samples/imagesTr").iterdir()
    assert nib.load(written).shape in SHAPES
    assert ModelFolder.open(tmp_path).manifest.spatial_dims == 2


@pytest.mark.slow
def test_a_2d_model_is_planned_exchanged_and_packaged(stacks, flat_run, tmp_path):
    run_config("plan", data=stacks, output_dir=tmp_path, stages=TO_SAMPLES, **FLAT)
    assert read_json(tmp_path / "plan.json")["total"]["seconds"] > 0
    for kind, limit in (("onnx", 1e-3), ("c", 0.2)):
        run_config("exchange", model_dir=flat_run, weights_dir=tmp_path / kind, weight_format=kind, int8=kind == "c")
        assert 0 < max(read_json(tmp_path / kind / "output_errors.json").values()) < limit
    run_config("package", model_dir=flat_run, bundle_dir=tmp_path / "bundle")
    assert "2D" in read_json(tmp_path / "bundle/configs/metadata.json")["task"]

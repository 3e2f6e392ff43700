"""``latent_space``: runs on voxels, and on autoencoders that are taken as they are."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import monai_gen
from monai_gen.data.io.formats import read_image
from monai_gen.errors import UserError
from monai_gen.inferers import Sampler
from monai_gen.networks import Architecture, Codec, register_network
from monai_gen.runner import Survey, plan_recipe
from monai_gen.sharing.bundle import package_model
from monai_gen.weights import ModelFolder
from monai_gen.weights.maisi.exporting import export_maisi
from tests.support import QUICK, read_json, results, run_config

SETTINGS = {key: value for key, value in QUICK.items() if key not in ("autoencoder_channels", "adversarial_start")}
SETTINGS |= {"max_steps": 2, "num_phantoms": 4}


@register_network
class Shuffle(nn.Module):
    """A lossless 2D autoencoder with the protocol's four names, and nothing of MONAI's."""

    def __init__(self, side=2):
        super().__init__()
        self.factor, self.latent_channels, self.gain = (side, side), side**2, nn.Parameter(torch.ones(()))
        self.register_buffer("offset", torch.zeros(()), persistent=False)

    def encode(self, image):
        return (mean := F.pixel_unshuffle(image, self.factor[0]) * self.gain), torch.zeros_like(mean)

    def decode(self, latent):
        return F.pixel_shuffle(latent, self.factor[0]) / self.gain + self.offset


def shuffle(gain=3.0, **arguments):
    network = Architecture(name="Shuffle", arguments=arguments).build()
    network.gain.data.fill_(gain)
    return network


@pytest.fixture(scope="module")
def voxel_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voxels") / "run"
    run_config("pipeline", output_dir=folder, latent_space="voxels", measures="autoencoder", **SETTINGS)
    return folder


def test_a_run_on_voxels_has_no_autoencoder_stage_and_gives_scans_in_their_window(voxel_run):
    model = ModelFolder.open(voxel_run)
    assert {path.name for path in (voxel_run / "checkpoints").iterdir()} == {"diffusion", "controlnet"}
    image, codec = torch.rand(1, 1, 5, 4, 3), model.codec()
    assert torch.allclose(codec.decode(codec.normalize(codec.encode(image)[0])), image, atol=1e-6)
    assert model.manifest.latent_space == "voxels" and model.network("unet").in_channels > 0 == len(
        model.tensors("autoencoder")
    )
    sample = nib.load(next(voxel_run.glob("samples/imagesTr/*"))).get_fdata()
    assert sample.shape == (16, 16, 16) and -1000 <= sample.min() < sample.max() <= 1000
    assert "works on voxels" in read_json(voxel_run / "report.json")["left_out"]["autoencoder"]


def test_a_model_on_voxels_that_draws_a_training_scan_is_stopped(voxel_run, tmp_path, monkeypatch):
    """The sampler returns a training scan's latent, mirrored and with noise, so all that follows it is real."""
    model, name = ModelFolder.open(voxel_run), read_json(voxel_run / "records/split.json")["training"][0]
    scan = read_image(next(voxel_run.glob(f"phantoms/*/imagesTr/{name}.*"))).to_ras().array
    image = torch.from_numpy(model.manifest.intensity.normalize(scan, "ct"))[None].flip(2)
    settings = {"model_dir": voxel_run, "num_steps": 1, "max_attempts": 1, "output_size": scan.shape[1:]}
    run_config("generate", output_dir=tmp_path / "own", **settings)
    assert not read_json(tmp_path / "own/dataset.json")["rejected"]
    latent = model.codec().normalize(image + 0.002 * torch.randn(image.shape, generator=torch.manual_seed(0)))
    monkeypatch.setattr(Sampler, "__call__", lambda *_: latent)
    with pytest.raises(UserError, match="withheld as copies"):
        run_config("generate", output_dir=tmp_path / "planted", **settings)
    assert not list(tmp_path.glob("planted/**/*.nii.gz"))


@pytest.mark.slow
def test_a_run_keeps_its_latent_space(voxel_run, quick_run, tmp_path):
    folder = shutil.copytree(voxel_run, tmp_path / "run")
    run_config("pipeline", output_dir=folder, stages="autoencoder,diffusion", **SETTINGS)
    new = {"output_dir": tmp_path / "new", "latent_space": "voxels"}
    for config, settings, message in (
        ("pipeline", {"output_dir": folder, "latent_space": "learned"}, "another latent_space, voxels.*new output_dir"),
        ("pipeline", {"output_dir": folder, "ct_window": [0, 80], "accept_changes": True}, "cannot change them"),
        ("autoencoder", new, "no autoencoder to train"),
        ("diffusion", new | {"base_model": quick_run}, "base_model has"),
    ):
        with pytest.raises(UserError, match=message):
            run_config(config, num_phantoms=4, phantom_size=16, **settings)
    with pytest.raises(UserError, match="no place for a Voxels"):
        export_maisi(folder, tmp_path / "maisi")
    assert results(folder) == results(voxel_run)


@pytest.mark.parametrize("preset", ["tiny", "small", "medium", "maisi"])
def test_every_preset_trains_large_volumes_of_voxels_on_patches_that_know_their_place(preset):
    scans = {"shapes": np.array([[256, 256, 200]]), "spacings": np.ones((1, 3)), "large": True}
    recipe = plan_recipe(Survey(**scans, factor=(1, 1, 1), is_frozen=True), preset)
    assert np.prod(recipe.latent_patch_size) <= 128**3 and "position" in recipe.conditions


def test_a_codec_takes_any_object_that_declares_the_protocol():
    class Pooling:
        factor, latent_channels = (2, 1), 1

        def encode(self, image):
            return (mean := F.avg_pool2d(image, self.factor)), torch.zeros_like(mean)

        def decode(self, latent):
            return latent.repeat_interleave(2, dim=2)

    codec, stack = Codec(Pooling()), torch.rand(2, 1, 3, 4, 5).repeat_interleave(2, dim=2)
    mean = codec.encode(stack)[0]
    assert mean.shape == (2, 1, 3, 4, 5) and torch.allclose(codec.decode(mean), stack)


def test_a_2d_autoencoder_of_ones_own_takes_volumes_up_to_a_packaged_model(tmp_path):
    settings = SETTINGS | {"output_dir": tmp_path / "run", "stages": "autoencoder,diffusion,controlnet"}
    run_config("pipeline", latent_space=shuffle(), **settings)
    package_model(tmp_path / "run", tmp_path / "bundle")
    codec, image = ModelFolder.open(tmp_path / "bundle").codec(), torch.rand(1, 1, 4, 6, 3)
    assert torch.equal(codec.encode(image)[0][..., 1], 3 * F.pixel_unshuffle(image[..., 1], 2))
    mask = next(tmp_path.glob("run/phantoms/*/labelsTr/*"))
    assert monai_gen.load(tmp_path / "bundle").generate(mask, num_steps=1).image.shape[-3:] == (16, 16, 16)
    for other in (shuffle(gain=2.0), shuffle(side=4)):
        with pytest.raises(UserError, match="another latent_space, Shuffle"):
            run_config("pipeline", latent_space=other, **settings)


def test_an_autoencoder_that_cannot_be_stored_or_breaks_the_protocol_is_refused(tmp_path, monkeypatch):
    settings = {"output_dir": tmp_path, "num_phantoms": 4, "phantom_size": 16}
    with pytest.raises(UserError, match=r"monai_gen\.network\(Shuffle"):
        run_config("pipeline", latent_space=Shuffle(), **settings)
    with pytest.raises(UserError, match=r"only halves its mask.*mask_input"):
        run_config("check", latent_space=shuffle(side=3), **settings)
    monkeypatch.setattr(Shuffle, "decode", lambda self, latent: latent)
    with pytest.raises(UserError, match=r"does not fit these scans.*\[1, 1, 8, 8\]"):
        run_config("pipeline", latent_space=shuffle(), **settings)
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("pipeline", {"spatial_dims": 2}),
        ("diffusion_autoencoder", {}),
        ("inpainting:pipeline", {"roi_labels": "liver", "host_labels": "liver", "edit": "remove"}),
        ("translation:pipeline", {}),
        ("few_labels:pipeline", {"spatial_dims": 2, "rounds": 2, "num_phantoms": 6, "max_labelled": 3}),
    ],
)
@pytest.mark.parametrize("space", ["voxels", "own"])
def test_every_diffusion_bundle_takes_a_latent_space(config, settings, space, tmp_path):
    settings = {key: x for key, x in SETTINGS.items() if key != "mask_embedding_channels"} | settings
    run_config(config, output_dir=tmp_path, latent_space=shuffle() if space == "own" else space, **settings)
    assert not list(tmp_path.glob("**/checkpoints/autoencoder")) and list(tmp_path.glob("samples/imagesTr/*"))

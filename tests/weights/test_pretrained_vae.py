"""A diffusers ``AutoencoderKL`` as the latent space, against diffusers' own ``encode`` and ``decode``."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import monai_gen
from monai_gen.errors import UserError
from monai_gen.inferers import StreamingDecoder, StreamingEncoder
from monai_gen.networks import Codec, diffusers_vae
from monai_gen.sharing.bundle import package_model
from monai_gen.weights import ModelFolder, pretrained_autoencoder
from tests.bundles.test_latent_spaces import SETTINGS
from tests.support import read_json, relative_error, run_config, save_nifti, scan_pair

diffusers = pytest.importorskip("diffusers")
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def vae(tmp_path):
    """It compresses by 4, and is saved as a pipeline's in ``tmp_path/private_name``."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    network = diffusers.AutoencoderKL(block_out_channels=[4, 4, 4], norm_num_groups=2, latent_channels=3, **blocks)
    network.save_pretrained(tmp_path / "private_name/vae")
    (tmp_path / "private_name/model_index.json").write_text("{}")
    (tmp_path / "private_name/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n# A pipeline\n")
    (tmp_path / "private_name/LICENSE.md").write_text("The wording of its terms.")
    return network.eval()


@torch.no_grad()
def by_diffusers(vae, picture):
    """The mean, deviation and reconstruction of one grey (X, Y) picture in 0-1."""
    posterior = vae.encode(torch.stack([picture * 2 - 1] * 3)[None]).latent_dist
    return posterior.mean[0], posterior.std[0], vae.decode(posterior.mean).sample[0].mean(0) / 2 + 0.5


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_each_slice_of_each_contrast_is_what_diffusers_gives(vae, axis, tmp_path, log):
    network = pretrained_autoencoder(tmp_path / "private_name", in_channels=2, slice_axis=axis)
    codec = Codec(network, encoder=StreamingEncoder(precision="bf16"), decoder=StreamingDecoder(precision="bf16"))
    stack = torch.rand(2, 2, 11, 6, 3)
    mean, deviation = codec.encode(stack.movedim(-1, 2 + axis))
    found = [x.movedim(2 + axis, -1)[1, ..., 2] for x in (mean, deviation, codec.decode(mean))]
    padded = F.pad(stack[1, ..., 2], (0, 2, 0, 1), mode="replicate")
    expected = zip(*(by_diffusers(vae, contrast) for contrast in padded), strict=True)
    for own, join, parts in zip(found, (torch.cat, torch.cat, torch.stack), expected, strict=True):
        assert relative_error(own, join(parts)) < 1e-3
    assert not log.text


def test_a_large_volume_goes_through_a_few_pictures_at_a_time(vae, tmp_path, monkeypatch):
    network, sizes = pretrained_autoencoder(tmp_path / "private_name/vae", in_channels=2, slice_axis=2), []
    monkeypatch.setattr(diffusers_vae, "_PIXELS_TOGETHER", 3 * 8 * 8)
    for part in (network.autoencoder.vae.encoder, network.autoencoder.vae.decoder):
        part.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    network.decode(network.encode(torch.rand(1, 2, 8, 8, 4))[0])
    assert sizes == [3, 3, 2] * 2 and "cc-by-nc-4.0" in network.manifest_sections["licence"]


def sagittal_stacks(folder):
    rows = []
    for index in range(4):
        image, label = scan_pair(index, (8, 18, 14))
        arrays = {"t1": image, "t2": image.max() - image, "label": label}
        t1, t2, label = (
            str(save_nifti(folder / f"case{index}_{name}.nii.gz", array, np.diag([5.0, 1, 1, 1])))
            for name, array in arrays.items()
        )
        rows.append({"image": [t1, t2], "label": label})
    (folder / "dataset.json").write_text(json.dumps({"modality": {"0": "T1", "1": "T2"}, "training": rows}))
    return folder


def test_a_model_takes_its_autoencoder_and_licence_along_and_leaves_the_folder_behind(vae, tmp_path):
    settings = SETTINGS | {"data": sagittal_stacks(tmp_path / "data"), "output_dir": tmp_path / "run", "roi_labels": []}
    settings |= {"stages": "autoencoder,diffusion,controlnet"}
    run_config("pipeline", latent_space=tmp_path / "private_name", **settings)
    shutil.rmtree(tmp_path / "private_name")
    with pytest.raises(UserError, match="must be non-commercial"):
        package_model(tmp_path / "run", tmp_path / "bundle", licence="mit")
    package_model(tmp_path / "run", tmp_path / "bundle")
    terms = (tmp_path / "bundle/LICENSE").read_text()
    assert "cc-by-nc-4.0" in terms and "The wording of its terms." in terms
    assert not any(b"private_name" in path.read_bytes() for path in tmp_path.glob("bundle/**/*.*"))
    codec, image = ModelFolder.open(tmp_path / "bundle").codec(), torch.rand(1, 2, 2, 8, 8)
    assert codec.factor == (1, 4, 4)
    assert relative_error(codec.encode(image)[0][0, 3:, 1], by_diffusers(vae, image[0, 1, 1])[0]) < 1e-3
    sample = monai_gen.load(tmp_path / "bundle").generate(tmp_path / "data/case0_label.nii.gz", num_steps=1)
    assert sample.image.shape == (2, 8, 18, 14)
    with pytest.raises(UserError, match=r"2 contrast.*these have 1"):
        run_config("pipeline", **settings | {"channels": 0})


def test_what_is_no_autoencoder_is_refused_with_the_fix(vae, tmp_path, monkeypatch):
    def refused(source, message):
        with pytest.raises(UserError, match=message):
            pretrained_autoencoder(source)

    def missing(name, **options):
        raise OSError("Repository not found")

    folder = tmp_path / "private_name/vae"
    monkeypatch.setattr("huggingface_hub.snapshot_download", missing)
    refused("voxel", "Did you mean 'voxels'")
    refused("someone/misspelt", "cannot be had from Hugging Face.*not found.*sd-vae-ft-mse")
    refused(tmp_path, "holds no diffusers AutoencoderKL")
    state = load_file(folder / WEIGHTS)
    save_file({key: value.clone() for key, value in state.items() if key != "quant_conv.bias"}, folder / WEIGHTS)
    refused(folder, r"do not fit its config\.json: quant_conv\.bias")
    (folder / WEIGHTS).write_bytes(b"cut short")
    refused(folder, "cannot be loaded")
    (folder / WEIGHTS).rename(folder / "diffusion_pytorch_model.bin")
    refused(folder, "has no diffusion_pytorch_model.safetensors")
    (folder / "config.json").write_text(json.dumps({"_class_name": "UNet2DModel"}))
    refused(folder, "but a UNet2DModel")
    monkeypatch.setattr(diffusers_vae, "optional_import", lambda *_, **__: (None, False))
    refused(folder, "pip install diffusers")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("pipeline", {"measures": "autoencoder,copies"}),
        ("pipeline", {"measures": "autoencoder,copies", "spatial_dims": 2}),
        ("inpainting:pipeline", {"host_labels": "liver", "edit": "remove"}),
        ("translation:pipeline", {}),
    ],
)
def test_the_bundles_generate_through_it(vae, config, settings, tmp_path):
    settings = {key: x for key, x in SETTINGS.items() if key != "mask_embedding_channels"} | settings
    run_config(config, output_dir=tmp_path / "run", latent_space=tmp_path / "private_name", **settings)
    assert list(tmp_path.glob("run/samples/imagesTr/*"))
    if config == "pipeline":
        assert "psnr" in read_json(tmp_path / "run/report.json")["measures"]["autoencoder"]["figures"]


@pytest.mark.slow
def test_a_run_that_began_by_name_continues_without_the_hub(vae, tmp_path, monkeypatch):
    settings = SETTINGS | {"output_dir": tmp_path / "run", "latent_space": "someone/pipeline"}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / "private_name")
    run_config("diffusion", **settings)
    shutil.rmtree(tmp_path / "private_name")
    run_config("controlnet", **settings)
    model = ModelFolder.open(tmp_path / "run")
    assert model.has("controlnet") and model.manifest.latent_space == "someone/pipeline"


@pytest.mark.slow
def test_stable_diffusions_own_by_name():
    try:
        network = pretrained_autoencoder(name := "stabilityai/sd-vae-ft-mse")
    except UserError as error:
        if "cannot be had" not in str(error):
            raise
        pytest.skip(f"{name} is out of reach")
    x, y = torch.meshgrid(*[torch.linspace(-1, 1, 64)] * 2, indexing="ij")
    picture = 0.3 * (x**2 + y**2 < 0.6) + 0.5 * (x**2 + (y - 0.3) ** 2 < 0.1)
    mean = network.encode(picture[None, None])[0]
    expected, _, image = by_diffusers(diffusers.AutoencoderKL.from_pretrained(name), picture)
    assert relative_error(mean[0], expected) < 1e-3 and relative_error(network.decode(mean)[0, 0], image) < 1e-3
    assert relative_error(image, picture) < 0.2 and "licence mit" in network.manifest_sections["licence"]

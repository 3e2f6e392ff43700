import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest
import torch
from monai.networks.nets import VQVAE, DecoderOnlyTransformer
from torch import nn

from monai_gen.errors import UserError
from monai_gen.exchange import load_arrays, save_arrays, save_c_source
from monai_gen.networks.tuning.mask_embedding import bit_planes
from monai_gen.weights import ModelFolder
from tests.support import read_json, relative_error, run_config, small_autoencoder, small_controlnet, small_unet

NETWORKS = {
    "autoencoder": lambda: small_autoencoder(maisi=True, use_convtranspose=True),
    "unet": lambda: small_unet(with_conditioning=True, cross_attention_dim=3),
    "controlnet": small_controlnet,
    "vq": lambda: VQVAE(3, 1, 1, (4,), 1, (4,), (2, 4, 1, 1), (2, 4, 1, 1, 0)),
    "transformer": lambda: DecoderOnlyTransformer(8, 12, 16, 1, 2),
}
READER = """
#include <stdio.h>
#include "net.h"
int main(void) {
    for (size_t t = 0; t < NET_NUM_TENSORS; t++) {
        net_tensor a = net_tensors[t];
        size_t after = 1, out = a.axes[0] == 'o' ? 0 : 1;
        for (size_t axis = out + 1; axis < a.rank; axis++) after *= a.shape[axis];
        for (size_t i = 0; i < a.size; i++) {
            float x = a.scales ? ((const int8_t *)a.values)[i] * a.scales[i / after % a.num_scales]
                               : ((const float *)a.values)[i];
            fwrite(&x, sizeof x, 1, stdout);
        }
    }
    return sizeof net_post_quant_conv_conv_bias / sizeof(float) != NET_POST_QUANT_CONV_CONV_BIAS_SIZE;
}
"""


@pytest.mark.parametrize("name", NETWORKS)
def test_arrays_load_back_exactly_and_int8_within_half_a_step(name, tmp_path):
    network = NETWORKS[name]()
    save_arrays(network, tmp_path / "full")
    save_arrays(network, tmp_path / "int8", int8=True)
    full, rounded = (load_arrays(tmp_path / kind, NETWORKS[name]()).state_dict() for kind in ("full", "int8"))
    for key, entry in read_json(tmp_path / "int8/manifest.json")["tensors"].items():
        value, layer = network.state_dict()[key], network.get_submodule(key.rpartition(".")[0])
        assert torch.equal(full[key], value) and len(entry["axes"]) == value.ndim
        if key.endswith("weight") and isinstance(layer, nn.Linear | nn.Conv3d | nn.ConvTranspose3d):
            own, error = (
                x.movedim(int(isinstance(layer, nn.ConvTranspose3d)), 0).flatten(1)
                for x in (value, rounded[key] - value)
            )
            assert entry["dtype"] == "int8" and (error.abs().amax(1) <= own.abs().amax(1) / 253.9).all()
        else:
            assert torch.equal(rounded[key], value)


def test_faults_name_the_layer_or_the_tensor(tmp_path):
    with pytest.raises(UserError, match="'1.weight_ih' belongs to an unsupported layer, GRUCell"):
        save_arrays(nn.Sequential(nn.Linear(2, 2), nn.GRUCell(2, 2)), tmp_path / "gru")
    assert not list(tmp_path.iterdir())
    save_arrays(nn.Linear(2, 3), folder := tmp_path / "linear")
    with pytest.raises(UserError, match=r"wrong shape: weight \(3, 2\) for \(3, 4\)"):
        load_arrays(folder, nn.Linear(4, 3))
    with pytest.raises(UserError, match="not empty"):
        save_arrays(nn.Linear(2, 3), folder)
    for array, message in (
        (np.zeros(3, np.float32), "'bias', does not match its checksum"),
        (np.zeros(4), r"'bias' has the shape \[4\]"),
    ):
        np.save(folder / "bias.npy", array)
        with pytest.raises(UserError, match=message):
            load_arrays(folder, nn.Linear(2, 3))


@pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")
@pytest.mark.parametrize("int8", [False, True])
def test_gcc_reads_the_same_numbers_back(int8, tmp_path):
    network = NETWORKS["autoencoder"]()
    save_c_source(network, tmp_path / "net", int8=int8)
    save_arrays(network, tmp_path / "arrays", int8=int8)
    (tmp_path / "main.c").write_text(READER)
    subprocess.run(["gcc", "-std=c99", "-Wall", "-Werror", "-pedantic", "main.c", "net.c"], cwd=tmp_path, check=True)
    read = np.frombuffer(subprocess.check_output([tmp_path / "a.out"]), np.float32)
    expected = load_arrays(tmp_path / "arrays", NETWORKS["autoencoder"]()) if int8 else network
    assert np.array_equal(read, torch.cat([value.flatten() for value in expected.state_dict().values()]))


def test_a_model_folder_comes_back_and_int8_reports_its_error(quick_run, tmp_path):
    for name, int8 in (("full", False), ("int8", True)):
        run_config("exchange", model_dir=quick_run, weights_dir=tmp_path / name, int8=int8)
        run_config("restore", weights_dir=tmp_path / name, model_dir=tmp_path / f"{name}_model")
    assert ModelFolder.open(tmp_path / "full_model").manifest == ModelFolder.open(quick_run).manifest
    errors = read_json(tmp_path / "int8/output_errors.json")
    assert set(errors) == {"autoencoder", "unet", "controlnet"} and all(0 < error < 0.1 for error in errors.values())
    with pytest.raises(UserError, match="nothing is overwritten"):
        run_config("exchange", model_dir=quick_run, weights_dir=tmp_path / "full")


def test_onnx_runtime_matches_the_denoiser_and_the_decoder(quick_run, tmp_path):
    run_config("exchange", model_dir=quick_run, weights_dir=tmp_path, weight_format="onnx", output_size=(16, 8, 12))
    model, latent, times = ModelFolder.open(quick_run), torch.randn(1, 4, 8, 4, 6), torch.tensor([123.0])
    batch = {"spacing": torch.rand(1, 3), "modality": torch.tensor([8]), "label": torch.randint(7, (1, 1, 16, 8, 12))}
    denoiser = model.denoiser()
    inputs = denoiser.inputs(batch)
    feeds = inputs | {"x": latent, "timesteps": times, "control": bit_planes(batch["label"], 8).contiguous()}
    for name, feed, expected in (
        ("denoiser", feeds, denoiser(latent, times, inputs)),
        ("decoder", {"latent": latent}, model.codec().decode(latent)),
    ):
        session = onnxruntime.InferenceSession(tmp_path / f"{name}.onnx", providers=["CPUExecutionProvider"])
        assert relative_error(session.run(None, {key: x.numpy() for key, x in feed.items()})[0], expected) < 1e-4

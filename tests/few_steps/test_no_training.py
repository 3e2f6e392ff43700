"""Folded upsampling and the reuse of features across steps."""

import pytest
import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi
from monai.networks.nets import AutoencoderKL
from torch.utils.flop_counter import FlopCounterMode

from monai_gen.diffusion import FlowProcess, StudentProcess
from monai_gen.errors import UserError
from monai_gen.inferers import Sampler, StreamingDecoder, TokenSampler, with_reuse
from monai_gen.inferers.streaming import upsampling
from tests.support import latent_items, randomized, read_json, relative_error, run_config, small_denoiser


def wide_autoencoder(maisi):
    common = {"spatial_dims": 3, "in_channels": 1, "out_channels": 1, "latent_channels": 2, "num_res_blocks": (1, 1)}
    common |= {"attention_levels": (False, False), "with_encoder_nonlocal_attn": False, "norm_num_groups": 2}
    if maisi:
        return randomized(AutoencoderKlMaisi(num_channels=(4, 64), num_splits=1, **common))
    return randomized(AutoencoderKL(channels=(4, 64), with_decoder_nonlocal_attn=False, **common))


@pytest.mark.parametrize("maisi", [True, False], ids=["trilinear", "nearest"])
@torch.no_grad()
def test_folding_equals_stock_monai_with_a_quarter_of_that_layers_arithmetic(maisi, tmp_path, monkeypatch):
    network = wide_autoencoder(maisi)
    monkeypatch.setattr(upsampling, "_TAP_VALUES", 3 * 4 * 3 * 9 * 64)  # Three planes at a time.
    for shape, limit in (((5, 4, 3), 1), ((5, 4, 3), 1e-6), ((2, 1, 2), 1)):
        latent, decoder = torch.randn(1, 2, *shape), StreamingDecoder(precision="fp32", memory_limit_gb=limit)
        decoder.scratch_dir = tmp_path
        assert relative_error(decoder(latent, network), network.decode(latent)) < 1e-5

    def flops():
        with FlopCounterMode(display=False) as counter:
            StreamingDecoder(precision="fp32")(torch.randn(1, 2, 5, 4, 3), network)
        return counter.get_total_flops()

    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # The counter does not know oneDNN's.
    folded = flops()
    monkeypatch.setattr(upsampling, "_MIN_CHANNELS", 65)
    assert flops() - folded == 0.75 * 2 * 27 * 64 * 64 * (10 * 8 * 6)


def guided(denoiser):
    batch = {key: value[None] for key, value in latent_items(1)[0].items() if key != "case"}
    return batch["image"], denoiser, denoiser.prepare(batch, {"mask": 3})


@pytest.mark.parametrize(("reuse", "deep_calls"), [("controlnet", 14), ("deep", 8)])
def test_reuse_spares_those_calls_and_leaves_the_denoiser_as_it_was(reuse, deep_calls):
    arguments, calls = guided(denoiser := small_denoiser(control=True).eval()), []
    exact = Sampler(num_steps=7)(*arguments)
    assert torch.equal(Sampler(num_steps=7, reuse=reuse, reuse_interval=1)(*arguments), exact)
    layers = {"control": denoiser.controlnet.conv_in, "deep": denoiser.unet.middle_block.resnet_1}
    for name, layer in (layers | {"top": denoiser.unet.down_blocks[0].resnets[0]}).items():
        layer.register_forward_hook(lambda *_, name=name: calls.append(name))
    Sampler(num_steps=7, reuse=reuse, reuse_interval=3)(*arguments)
    assert [calls.count(name) for name in ("control", "deep", "top")] == [8, deep_calls, 14]  # Steps 0, 1, 3 and 6.
    assert torch.equal(Sampler(num_steps=7)(*arguments), exact)


def test_reuse_is_exact_for_residuals_that_are_linear_in_time_also_with_guidance():
    arguments = guided(denoiser := small_denoiser(control=True).eval())
    stock, start = denoiser.controlnet.forward, arguments[0]

    def linear(_x, timesteps, *inputs, **options):
        down, middle = stock(start, torch.zeros(1), *inputs, **options)
        return [own * timesteps / 1000 for own in down], middle * timesteps / 1000

    denoiser.controlnet.forward = linear
    reused, exact = (Sampler(num_steps=6, reuse=own, reuse_interval=3)(*arguments) for own in ("controlnet", None))
    assert relative_error(reused, exact) < 1e-4


def test_reuse_is_refused_where_it_cannot_work():
    with pytest.raises(UserError, match="use no ControlNet"):
        Sampler(reuse="controlnet")(torch.zeros(1, 2, 4, 4, 4), small_denoiser())
    with pytest.raises(UserError, match="nothing in common"):
        student = StudentProcess(teacher=FlowProcess(), call_timesteps=[1000, 500])
        Sampler(num_steps=2, solver="euler", reuse="deep").check(student)
    with pytest.raises(UserError, match="needs a Sampler"):
        with_reuse(TokenSampler(), "deep")


def test_generation_reports_the_error_of_reuse(quick_run, tmp_path, log):
    mask = next(quick_run.glob("phantoms/*/labelsTr/*000.nii.gz"))
    common = {"model_dir": quick_run, "masks": mask, "num_steps": 4, "precision": "fp32"}
    latents = []

    def keep(latent, autoencoder):
        latents.append(latent)
        return autoencoder.decode(latent)

    for name, settings in (("whole", {}), ("unchecked", {"reuse": "deep", "check_reuse": False})):
        parser = run_config("generate", output_dir=tmp_path / name, decoder=keep, **common | settings).parser
    whole, reused = map(parser.get_parsed_content("codec").normalize, latents)
    run_config("generate", output_dir=tmp_path / "checked", reuse="deep", **common)
    error = read_json(tmp_path / "checked/records/reuse.json")["error"]
    assert error > 0 and error == pytest.approx(relative_error(reused, whole), rel=0.05) and f"{error:.3g}" in log.text
    rows = [read_json(tmp_path / name / "dataset.json")["training"][0] for name in ("whole", "unchecked", "checked")]
    assert [row.get("reuse") for row in rows] == [None, "deep", "deep"]
    assert not (tmp_path / "unchecked/records/reuse.json").exists()

"""Precision, seeding and compilation. What needs a GPU is imitated here, and tested for real where there is one."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from monai.engines import IterationEvents
from torch.utils.data import default_collate

from monai_gen.engines import DiffusionTrainer
from monai_gen.inferers import StreamingDecoder
from monai_gen.inferers.streaming import inferers
from monai_gen.networks.tuning import convolutions
from monai_gen.networks.tuning.fast import accelerate
from monai_gen.utils import devices, tf32
from monai_gen.utils.devices import autocast, resolve_precision, send
from monai_gen.utils.seeding import derive_seed, seeded
from tests.devices.checks import CHECKS, controlnet_trainer, step_error
from tests.support import latent_items, small_autoencoder, small_denoiser, small_unet

CUDA, MPS = torch.device("cuda", 0), torch.device("mps")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
GPUS = [pytest.param(CUDA, marks=pytest.mark.gpu), pytest.param(MPS, marks=needs_mps)]


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp16")])
def test_auto_precision(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native or including_emulation)
    assert (resolve_precision("auto", CUDA), resolve_precision("auto", MPS)) == (expected, "fp32")


def tf32_allowed():
    return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("products", ["highest", "high", "medium"])
def test_tf32_is_off_within_autocast_and_restored_after_an_error(products):
    torch.set_float32_matmul_precision(products)
    try:
        with pytest.raises(KeyError), autocast("fp32", CUDA):
            with autocast("fp32", CUDA):
                pass
            raise KeyError(inside := tf32_allowed())
        assert inside == (False, False) and tf32_allowed() == (True, products != "highest")
        assert torch.get_float32_matmul_precision() == products
    finally:
        torch.set_float32_matmul_precision("highest")


def test_tf32_is_off_for_a_user_of_the_newer_switches():
    cudnn, products = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.rnn.fp32_precision, products.fp32_precision
    cudnn.rnn.fp32_precision, products.fp32_precision = "ieee", "tf32"
    try:
        with tf32.without_tf32(CUDA):
            assert cudnn.conv.fp32_precision == products.fp32_precision == "ieee"
        assert [x.fp32_precision for x in (cudnn.conv, cudnn.rnn, products)] == ["tf32", "ieee", "tf32"]
    finally:
        cudnn.rnn.fp32_precision, products.fp32_precision = before


def test_tf32_is_off_in_backward_passes_output_layers_and_streaming(monkeypatch):
    def as_on_cuda(module):
        monkeypatch.setattr(module, "without_tf32", lambda _: tf32.without_tf32(CUDA))

    seen, trainer, network = {}, controlnet_trainer(steps=1), accelerate(small_autoencoder())
    monkeypatch.setattr("monai_gen.engines.trainer.without_tf32", lambda _: tf32.without_tf32(CUDA))
    next(trainer.denoiser.controlnet.parameters()).register_hook(lambda _: seen.update(backward=tf32_allowed()[0]))
    trainer.add_event_handler(IterationEvents.MODEL_COMPLETED, lambda: seen.update(after=tf32_allowed()[0]))
    trainer.run()

    def noting(name, function):
        return lambda *args, **kwargs: seen.update({name: tf32_allowed()[0]}) or function(*args, **kwargs)

    as_on_cuda(inferers)
    monkeypatch.setattr(inferers, "run_on_cpu", noting("streaming", inferers.run_on_cpu))
    StreamingDecoder(precision="fp32")(torch.randn(1, 2, 2, 2, 2), network)
    as_on_cuda(devices)
    monkeypatch.setattr(convolutions, "convolve", noting("last layer", convolutions.convolve))
    network.decode(torch.randn(1, 2, 2, 2, 2))
    assert seen == {"backward": False, "after": True, "streaming": False, "last layer": False}


def test_the_generator_of_an_apple_gpu_is_seeded_and_restored(monkeypatch):
    generator = torch.Generator().manual_seed(5)
    for name, method in (
        ("get_rng_state", "get_state"),
        ("set_rng_state", "set_state"),
        ("manual_seed", "manual_seed"),
    ):
        monkeypatch.setattr(torch.mps, name, getattr(generator, method))
    with seeded("key", device=MPS):
        assert generator.initial_seed() == derive_seed("key")
    assert generator.initial_seed() == 5


def test_a_compiled_step_equals_the_plain_one():
    graphs = []
    assert step_error(compile=True, compile_kwargs={"backend": lambda g, _: graphs.append(g) or g.forward}) < 2e-3
    assert len(graphs) == 1


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * ("compiled" in x)) for x in CHECKS])
def test_the_checks_of_the_gpu_command_hold_on_a_cpu(name):
    measure, limit = CHECKS[name]
    assert measure(torch.device("cpu")) < limit


@needs_mps
def test_a_float32_step_on_an_apple_gpu_equals_the_cpus():
    assert step_error(device=MPS) < 4e-4


@pytest.fixture
def cudnn_attention_allowed(monkeypatch):
    """For each call of PyTorch's attention, whether cuDNN's kernel could have been chosen."""
    calls, attend = [], F.scaled_dot_product_attention

    def noted(*args, **kwargs):
        calls.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noted)
    return calls


def test_cudnns_attention_is_kept_out_of_recomputation_and_left_for_sampling(cudnn_attention_allowed):
    unet = accelerate(small_unet(include_spacing_input=False, num_class_embeds=None), checkpointing=True)
    inputs = torch.randn(1, 2, 4, 4, 4), torch.ones(1)
    output, layers = unet(*inputs), len(cudnn_attention_allowed)
    output.sum().backward()
    with torch.no_grad():
        unet(*inputs)
    assert layers and cudnn_attention_allowed == [False] * 2 * layers + [True] * layers


def test_a_trainer_keeps_cudnns_attention_from_an_untuned_network(cudnn_attention_allowed):
    denoiser = small_denoiser(tune=False)
    for layer in denoiser.modules():
        layer.use_flash_attention = True
    optimizer, loader = torch.optim.SGD(denoiser.parameters(), 0.1), [default_collate(latent_items(1))]
    DiffusionTrainer(denoiser=denoiser, optimizer=optimizer, train_data_loader=loader, max_steps=1, device="cpu").run()
    assert set(cudnn_attention_allowed) == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("device", GPUS)
def test_seeded_draws_on_a_gpu_repeat_and_leave_its_generator_alone(device):
    def draw(*key):
        with seeded(*key, device=device):
            return torch.rand(8, device=device)

    torch.manual_seed(1)
    expected = torch.rand(8, device=device)
    torch.manual_seed(1)
    assert torch.equal(draw("a"), draw("a")) and not torch.equal(draw("a"), draw("b"))
    assert torch.equal(torch.rand(8, device=device), expected)


@pytest.mark.gpu
def test_fp16_on_cuda_scales_its_loss_and_updates():
    trainer = controlnet_trainer(steps=20, device=CUDA, precision="fp16")
    trainer.run()
    assert trainer.optimizer_step.scaler.get_scale() > 1 and trainer.optimizer_step.updates > 0


@pytest.mark.gpu
def test_sending_to_cuda_does_not_wait():
    values = torch.randn(1, 64).expand(4096, 64)
    torch.cuda.set_sync_debug_mode("error")
    try:
        there = send(values, CUDA)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(there.cpu(), values)

import math
import shutil
from types import SimpleNamespace

import pytest
import torch

from monai_gen.errors import UserError
from monai_gen.inferers import StreamingDecoder, StreamingEncoder
from monai_gen.inferers.streaming import cpu_run as streaming
from monai_gen.inferers.streaming import streaming_cost
from monai_gen.inferers.streaming.activations import Activation
from monai_gen.inferers.streaming.slabs import SlabPass
from monai_gen.weights.maisi.variants import VARIANTS
from tests.support import relative_error, small_autoencoder

NETWORKS = [
    {"maisi": maisi, "use_convtranspose": transposed} for maisi in (False, True) for transposed in (False, True)
]


@pytest.fixture
def spills(monkeypatch):
    made = []

    class Recorded(streaming.SpilledActivation):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

    monkeypatch.setattr(streaming, "SpilledActivation", Recorded)
    return made


@pytest.mark.parametrize("options", NETWORKS)
@pytest.mark.parametrize("limit", [1e-6, 3e-4, 1])
@torch.no_grad()
def test_streaming_equals_the_whole_volume(options, limit, tmp_path, spills):
    network, settings = (
        small_autoencoder(**options),
        {"precision": "fp32", "memory_limit_gb": limit, "scratch_dir": tmp_path},
    )
    # A ramp gives every slab other statistics than the volume's.
    latent = torch.randn(2, 2, 7, 3, 5) + torch.linspace(-3, 3, 7).view(7, 1, 1)
    image = torch.randn(2, 1, 27, 12, 10) + torch.linspace(0, 4, 27).view(27, 1, 1)
    before = latent.clone()
    assert relative_error(StreamingDecoder(**settings)(latent, network), network.decode(latent)) < 1e-5
    for ours, stock in zip(StreamingEncoder(**settings)(image, network), network.encode(image), strict=True):
        assert relative_error(ours, stock) < 1e-4
    assert torch.equal(latent, before)
    assert bool(spills) == (limit < 1)
    assert all(spill._file.closed for spill in spills) and not list(tmp_path.iterdir())


@torch.no_grad()
def test_maisis_own_splitting_and_half_norm_play_no_part():
    network, latent = small_autoencoder(maisi=True), torch.randn(1, 2, 9, 4, 4)
    awkward = small_autoencoder(maisi=True, num_splits=16, norm_float16=True)
    awkward.load_state_dict(network.state_dict())
    assert relative_error(StreamingDecoder(precision="fp32")(latent, awkward), network.decode(latent)) < 1e-5


@torch.no_grad()
def test_bf16_is_close_and_its_output_is_not_banded(tmp_path):
    network, latent = small_autoencoder(maisi=True), torch.randn(1, 2, 6, 6, 6)
    image = StreamingDecoder(precision="bf16", memory_limit_gb=1e-5, scratch_dir=tmp_path)(latent, network)
    assert relative_error(image, network.decode(latent)) < 0.05
    assert (image != image.bfloat16()).float().mean() > 0.9


@torch.no_grad()
def test_argmax_slab_by_slab(tmp_path):
    network, latent = (
        small_autoencoder(maisi=True, out_channels=125, use_convtranspose=True),
        torch.randn(1, 2, 5, 3, 3),
    )
    labels = StreamingDecoder(precision="fp32", memory_limit_gb=1e-4, scratch_dir=tmp_path)(
        latent, network, argmax=True
    )
    assert (labels == network.decode(latent).argmax(1, keepdim=True)).float().mean() > 0.999


@torch.no_grad()
def test_attention_falls_back_with_a_notice(log):
    network, latent = small_autoencoder(with_decoder_nonlocal_attn=True), torch.randn(1, 2, 3, 3, 3)
    assert relative_error(StreamingDecoder(precision="fp32")(latent, network), network.decode(latent)) < 1e-5
    assert "SpatialAttentionBlock cannot be streamed" in log.text


def test_a_full_disk_is_refused_before_any_work(tmp_path, monkeypatch, spills):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="scratch_dir"):
        StreamingDecoder(memory_limit_gb=1e-6, scratch_dir=tmp_path)(torch.randn(1, 2, 4, 4, 4), small_autoencoder())
    assert not spills


def test_scratch_files_are_closed_after_a_failure(tmp_path, monkeypatch, spills):
    slabs = SlabPass.slabs
    monkeypatch.setattr(SlabPass, "slabs", lambda *arguments: 1 / 0 if len(spills) > 2 else slabs(*arguments))
    with pytest.raises(ZeroDivisionError):
        StreamingDecoder(memory_limit_gb=1e-6, scratch_dir=tmp_path)(torch.randn(1, 2, 4, 4, 4), small_autoencoder())
    assert all(spill._file.closed for spill in spills)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_small_float32_volumes_avoid_the_slow_convolution():
    network, latent = small_autoencoder(), torch.randn(1, 2, 6, 6, 6)
    with torch.profiler.profile() as profile:
        StreamingDecoder(precision="fp32")(latent, network)
    called = {event.key for event in profile.key_averages()}
    assert "aten::mkldnn_convolution" in called and "aten::slow_conv3d_forward" not in called


def test_activations_may_use_most_of_the_host_limit():
    network = VARIANTS["rflow-ct"].networks["autoencoder"].architecture.skeleton()
    roomy, tight = (
        streaming_cost(network, (128,) * 3, dtype=torch.bfloat16, device_memory_gb=None, memory_limit_gb=limit)
        for limit in (70, 40)
    )
    assert not roomy.scratch_bytes and 64 * 2**30 < roomy.host_bytes <= 70 * 2**30
    assert tight.scratch_bytes and tight.host_bytes <= 40 * 2**30 and not tight.device_bytes


@torch.no_grad()
def test_a_host_that_runs_out_steps_down_to_disk(tmp_path, monkeypatch, spills, log):
    write = Activation.write

    def write_if_small(activation, start, slab):
        if math.prod(activation.shape) > 20_000:
            raise MemoryError
        write(activation, start, slab)

    monkeypatch.setattr(Activation, "write", write_if_small)
    network, latent = small_autoencoder(), torch.randn(1, 2, 7, 3, 5)
    image = StreamingDecoder(precision="fp32", scratch_dir=tmp_path)(latent, network)
    assert relative_error(image, network.decode(latent)) < 1e-5
    assert spills and "The host ran out of memory" in log.text


@pytest.mark.parametrize("name", ["memory_limit_gb", "device_memory_gb"])
def test_a_budget_must_be_positive(name):
    with pytest.raises(UserError, match=name):
        StreamingEncoder(**{name: 0})

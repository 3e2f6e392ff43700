"""The pinned buffers' rotation, on lanes that copy as late as CUDA may; and the real thing where there is a GPU."""

from unittest import mock

import pytest
import torch

from monai_gen.inferers.streaming import streaming_cost, sweeps
from monai_gen.inferers.streaming.budget import GIB
from monai_gen.inferers.streaming.inferers import StreamingDecoder
from monai_gen.inferers.streaming.transfers import BUFFERS_EACH_WAY
from monai_gen.utils.device_memory import default_device_memory_gb, free_device_memory_gb, is_out_of_memory
from tests.devices.late_lanes import late_link
from tests.devices.test_streaming import WAYS, example, settings_for, streamed
from tests.support import relative_error, small_autoencoder


def test_buffers_are_reused_only_once_their_contents_have_arrived():
    link, up, down = late_link("cpu", 64)
    sent = [torch.randn(count, 3).bfloat16() for count in (1, 32, 500, 7, 90)]
    received, delivered = [torch.zeros_like(values) for values in sent], []
    for claim, into in zip([link.upload(values) for values in sent], received, strict=True):
        link.download(claim(), into, lambda into=into: delivered.append(into.clone()))
    link.finish()
    assert all(torch.equal(*pair) for pair in zip(sent, delivered, strict=True))
    assert up.buffers == down.buffers == BUFFERS_EACH_WAY


def test_the_host_does_not_wait_while_buffers_are_free():
    link, up, down = late_link("cpu", 64)
    for _ in range(BUFFERS_EACH_WAY):
        link.download(link.upload(torch.ones(16))(), torch.empty(16))
    assert up.host_waits == down.host_waits == 0
    # Kernels wait for every download but the last, whose source alone is still kept from the allocator.
    assert down.done == BUFFERS_EACH_WAY - 1


def test_an_abandoned_link_ends_its_copies_and_delivers_nothing():
    (link, up, down), into = late_link("cpu", 64), torch.zeros(40)
    link.upload(torch.ones(40))
    link.download(torch.ones(40), into)
    link.abandon()
    assert not up.queue and not down.queue and not into.any()


def test_every_kind_of_running_out_is_recognised():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(2**60, dtype=torch.uint8)
    mps = RuntimeError("MPS backend out of memory (MPS allocated: 17.5 GB)")
    assert all(map(is_out_of_memory, [refused.value, mps, torch.OutOfMemoryError(), MemoryError()]))
    assert not any(map(is_out_of_memory, [RuntimeError("shapes differ"), ValueError("out of memory")]))


def test_free_memory_counts_what_pytorch_has_cached(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (7 * GIB, 16 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 5 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 2 * GIB)
    assert (free_device_memory_gb("cuda"), default_device_memory_gb("cuda")) == (10, 8)
    assert free_device_memory_gb("cpu") is None and default_device_memory_gb("meta") == 4


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("encode", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_every_tier_equals_stock_on_cuda(way, encode, layout, tmp_path):
    network, volume, stock = example(encode, maisi=True)
    network.to("cuda", memory_format=layout)
    with mock.patch.multiple(sweeps, **WAYS[way][2]), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert relative_error(streamed(encode, volume, network, **settings_for(way, network, tmp_path)), stock) < 1e-4


@pytest.mark.gpu
def test_long_copies_on_cuda_race_with_nothing_and_keep_to_the_plan(monkeypatch):
    monkeypatch.setattr(sweeps, "FLOPS_PER_SECOND", {2: 1, 4: 1})
    network, latent = small_autoencoder(maisi=True).cuda(), torch.randn(1, 2, 64, 48, 48)
    budgets = {"device_memory_gb": 0.2, "memory_limit_gb": 4}
    cost = streaming_cost(network, latent.shape[2:], dtype=torch.float32, **budgets)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        resident = StreamingDecoder(precision="fp32")(latent, network)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        moved = StreamingDecoder(precision="fp32", **budgets)(latent, network)
    assert cost.to_host_bytes > 4 * cost.output_bytes and relative_error(moved, resident) < 1e-4
    assert torch.cuda.max_memory_allocated() - before < 1.25 * 0.2 * GIB  # cuDNN chooses its own workspace.


@pytest.mark.gpu
def test_a_full_gpu_steps_down(log):
    network, latent = small_autoencoder(maisi=True).cuda(), torch.randn(1, 2, 64, 48, 48)
    roomy = StreamingDecoder(precision="fp32")(latent, network)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 0.3 * GIB) / torch.cuda.mem_get_info()[1]
    )
    try:
        tight = StreamingDecoder(precision="fp32", device_memory_gb=4)(latent, network)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in log.text and relative_error(tight, roomy) < 1e-2  # TF32 is on.

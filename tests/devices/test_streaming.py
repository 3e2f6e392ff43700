"""Streaming on the `sim` device, with real arithmetic on small networks and by count at full size."""

import logging
import math
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch

from monai_gen.inferers.streaming import device_run, streaming_cost, sweeps
from monai_gen.inferers.streaming.budget import GIB, weight_bytes
from monai_gen.inferers.streaming.inferers import StreamingDecoder, StreamingEncoder
from monai_gen.weights.maisi.variants import VARIANTS
from tests.benchmarks import traffic
from tests.devices.late_lanes import late_link
from tests.support import relative_error, small_autoencoder

FREE_ARITHMETIC = {"FLOPS_PER_SECOND": {2: 1e30, 4: 1e30}, "DEVICE_BYTES_PER_SECOND": 1e30, "SECONDS_PER_SLAB": 0}
DEAR_ARITHMETIC = {"FLOPS_PER_SECOND": {2: 1, 4: 1}}
# KiB on the device beside the weights, KiB on the host, and rates that make the plan take this way.
WAYS = {
    "device": (2**14, 2**14, DEAR_ARITHMETIC),
    "host": (240, 2**14, DEAR_ARITHMETIC),
    "disk": (240, 120, DEAR_ARITHMETIC),
    "recomputed": (300, 2**14, FREE_ARITHMETIC),
}
slow = partial(pytest.param, marks=pytest.mark.slow)


def example(encode, **options):
    """A network, an input whose every slab has other statistics than the volume, and stock MONAI's result."""
    network = small_autoencoder(**options)
    volume = torch.randn(1, 1, 83, 14, 16) if encode else torch.randn(1, 2, 13, 3, 4)
    volume += torch.linspace(-3, 3, volume.shape[2]).view(-1, 1, 1)
    with torch.no_grad():
        return network, volume, torch.cat(network.encode(volume)) if encode else network.decode(volume)


def streamed(encode, volume, network, **settings):
    if encode:
        return torch.cat(StreamingEncoder(**settings)(volume, network))
    return StreamingDecoder(**settings)(volume, network)


def stream_one_way(way, encode, options, folder, layout=torch.contiguous_format, dtype=torch.float32):
    from tests.devices import simdevice
    from tests.devices.counting import counting

    network, volume, stock = example(encode, **options)
    device_kib, host_kib, rates = WAYS[way]
    device_bytes = weight_bytes(network) + device_kib * 2**8 * dtype.itemsize
    budgets = {"device_memory_gb": device_bytes / GIB, "memory_limit_gb": host_kib / 2**20}
    network.to(memory_format=layout).to("sim")
    contiguous = set()

    def note_layout(op, tensors):
        if op is torch.ops.aten.convolution.default and tensors[0].shape[1] > 1 and tensors[1].shape[2] > 1:
            contiguous.add(tensors[0].is_contiguous())

    simdevice.checks.append(note_layout)
    with mock.patch.multiple(sweeps, **rates), counting() as counts:
        cost = streaming_cost(network, volume.shape[2:], dtype=dtype, encode=encode, **budgets)
        precision = "fp32" if dtype == torch.float32 else "bf16"
        ours = streamed(encode, volume, network, precision=precision, scratch_dir=folder, **budgets)
    assert counts["peak"] <= cost.device_bytes <= device_bytes and counts["live"] == weight_bytes(network)
    assert counts["host"] <= min(cost.host_bytes, host_kib * 2**10) and counts["disk"] == cost.scratch_bytes
    assert (counts["to_device"], counts["to_host"]) == (cost.to_device_bytes, cost.to_host_bytes)
    assert not counts["faults"] and not list(folder.iterdir())
    assert contiguous == {layout == torch.contiguous_format}
    return ours.numpy(), stock.numpy(), counts, cost


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("encode", "options"),
    [(False, {"maisi": True}), (False, {"use_convtranspose": True}), (True, {"maisi": True})],
    ids=["trilinear", "transposed", "encoder"],
)
def test_every_tier_equals_stock_within_its_plan(on_sim, way, encode, options, tmp_path):
    ours, stock, counts, cost = on_sim(stream_one_way, way, encode, options, tmp_path)
    assert relative_error(ours, stock) < 1e-5
    assert (counts["disk"] > 0) == (way == "disk") and (cost.flops > cost.least_flops) == (way == "recomputed")
    if way == "device":
        assert counts["to_device"] + counts["to_host"] == cost.input_bytes + cost.output_bytes
        assert counts["syncs"] == 2
    elif way != "recomputed":
        assert counts["host"] > 0


def test_channels_last_weights_in_bf16_give_an_image_without_bands(on_sim, tmp_path):
    ours, stock, *_ = on_sim(stream_one_way, "disk", False, {}, tmp_path, torch.channels_last_3d, torch.bfloat16)
    image = torch.from_numpy(ours)
    assert 1e-4 < relative_error(image, stock) < 0.05 and (image != image.bfloat16()).float().mean() > 0.9


def settings_for(way, network, folder):
    device_kib, host_kib, _ = WAYS[way]
    budgets = {"device_memory_gb": (weight_bytes(network) + device_kib * 2**10) / GIB}
    return budgets | {"memory_limit_gb": host_kib / 2**20, "scratch_dir": folder, "precision": "fp32"}


def stream_on_late_lanes(encode, folder):
    network, volume, stock = example(encode)
    late = mock.patch.object(device_run, "link_to", lambda device, size: late_link(device, 4 * size)[0])
    with late, mock.patch.multiple(sweeps, **WAYS["disk"][2]):
        return relative_error(
            streamed(encode, volume, network.to("sim"), **settings_for("disk", network, folder)), stock
        )


@pytest.mark.parametrize("encode", [False, True])
def test_all_three_tiers_are_exact_with_late_copies(on_sim, encode, tmp_path):
    assert on_sim(stream_on_late_lanes, encode, tmp_path) < 1e-5


@torch.no_grad()
def label_a_batch_on_the_device():
    from tests.devices.counting import counting

    network, latent = small_autoencoder(out_channels=9), torch.randn(2, 2, 5, 3, 3)
    stock, there = network.decode(latent).argmax(1, keepdim=True), latent.to("sim")
    network.to("sim")
    with counting() as counts:
        labels = StreamingDecoder()(there, network, argmax=True)
    return labels.device.type, float((labels.cpu() == stock).float().mean()), counts


def test_an_input_on_the_device_never_leaves_it(on_sim):
    device, agreement, counts = on_sim(label_a_batch_on_the_device)
    assert device == "sim" and agreement > 0.999
    assert counts["to_device"] == counts["to_host"] == counts["syncs"] == counts["faults"] == 0


def decode_twice_in(capacity):
    from tests.devices import simdevice

    network, latent, stock = example(False)
    decoder, notices = StreamingDecoder(precision="fp32"), []
    simdevice.capacity = weight_bytes(network.to("sim")) + capacity
    with ExitStack() as cleanup:
        handler, logger = logging.Handler(logging.WARNING), logging.getLogger("monai_gen")
        handler.emit = lambda record: notices[-1].append(record.getMessage())
        logger.addHandler(handler)
        cleanup.callback(logger.removeHandler, handler)
        for _ in range(2):
            notices.append([])
            assert relative_error(decoder(latent, network), stock) < 1e-5
    return notices


def test_running_out_of_memory_steps_down_once_with_a_notice(on_sim):
    first, second = on_sim(decode_twice_in, 300 * 2**10)
    assert first and all("ran out of memory" in notice and "device_memory_gb" in notice for notice in first)
    assert not second


def test_a_device_too_small_for_one_plane_raises(on_sim):
    with pytest.raises(torch.OutOfMemoryError):
        on_sim(decode_twice_in, 2**12)


@pytest.mark.parametrize(
    ("size", "device_gb", "bar"), [(256, 12, None), (512, 70, None), slow(512, 20, 100e9), slow(512, 6, math.inf)]
)
def test_counted_traffic_at_full_size(on_sim, size, device_gb, bar):
    counts, cost = on_sim(traffic.count, size, device_gb, 32)
    ends = 4 * (size**3 + 4 * (size // 4) ** 3)
    assert ends <= counts["to_device"] + counts["to_host"] <= (bar or 3 * ends)
    assert counts["peak"] <= cost.device_bytes <= device_gb * GIB and counts["host"] <= cost.host_bytes <= 32 * GIB
    assert not counts["disk"] and not counts["faults"] and counts["flops"] == cost.flops


@pytest.mark.parametrize("device_gb", [20, 6])
def test_the_plan_for_a_small_gpu_fits_it(device_gb):
    """Counting so many slabs is slow. The other tests show that plans bound the counts."""
    network = VARIANTS["rflow-ct"].networks["autoencoder"].architecture.skeleton()
    cost = streaming_cost(network, (128,) * 3, dtype=torch.bfloat16, device_memory_gb=device_gb, memory_limit_gb=32)
    assert weight_bytes(network) < cost.device_bytes <= device_gb * GIB and cost.host_bytes <= 32 * GIB
    assert cost.to_device_bytes + cost.to_host_bytes <= 100e9 and not cost.scratch_bytes

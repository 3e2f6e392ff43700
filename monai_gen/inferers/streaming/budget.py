"""What encoding or decoding will take, worked out without running it and without the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from monai_gen.inferers.streaming.device_plan import DevicePlan, plan_sweeps
from monai_gen.inferers.streaming.geometry import INPUT, Geometry
from monai_gen.inferers.streaming.layers import decoder_layers, encoder_layers
from monai_gen.inferers.streaming.memory_plan import Step, host_bytes, plan_steps, scratch_bytes
from monai_gen.networks.by_axis import FoldedAutoencoder

GIB = 2**30


@dataclass(frozen=True)
class StreamingCost:
    """The cost of one volume whose input and output are on the host.

    Attributes:
        device_bytes: an upper bound on the peak, with the autoencoder's weights and cuDNN's copies. 0 on a CPU.
        host_bytes: the peak that ``memory_limit_gb`` bounds: without weights, input and output.
        flops, least_flops: the convolutions' arithmetic, with and without recomputation.
        seconds: the rough estimate by which plans are ranked. None on a CPU.
    """

    device_bytes: int
    host_bytes: int
    scratch_bytes: int
    input_bytes: int
    output_bytes: int
    to_device_bytes: int
    to_host_bytes: int
    flops: int
    least_flops: int
    seconds: float | None


def streaming_cost(
    autoencoder: Any,
    shape: Sequence[int],
    *,
    dtype: torch.dtype,
    device_memory_gb: float | None,
    memory_limit_gb: float,
    encode: bool = False,
    argmax: bool = False,
) -> StreamingCost:
    """The memory, disk and arithmetic that streaming one volume takes, worked out without running it.

    Args:
        autoencoder: it may be on the meta device. One that cannot be streamed raises ``NotStreamableError``.
        shape: the spatial size of the latent to decode, or of the image to encode.
        dtype: the type of the inner layers.
        device_memory_gb, memory_limit_gb: see ``StreamingDecoder``. A ``device_memory_gb`` of None stands for a CPU.
        encode: give the cost of encoding, and not of decoding.
        argmax: the decoder keeps only the winning channel.

    Example::

        cost = streaming_cost(autoencoder, [128] * 3, dtype=torch.bfloat16, device_memory_gb=20, memory_limit_gb=32)
        print(cost.device_bytes, cost.scratch_bytes)
    """
    if encode and isinstance(autoencoder, FoldedAutoencoder):
        shape = [size // own for size, own in zip(shape, autoencoder.fold, strict=True)]
    geometry = geometry_of(autoencoder, shape, dtype, encode=encode, argmax=argmax)
    room = None if device_memory_gb is None else device_memory_gb * GIB - weight_bytes(autoencoder)
    return plan_within(geometry, weight_bytes(autoencoder), room, memory_limit_gb * GIB)[1]


def weight_bytes(network: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in chain(network.parameters(), network.buffers()))


def geometry_of(autoencoder: Any, shape: Sequence[int], dtype: torch.dtype, *, encode: bool, argmax: bool) -> Geometry:
    layers = encoder_layers(autoencoder) if encode else decoder_layers(autoencoder)
    channels = layers[-1].conv.out_channels
    return Geometry(layers, shape, dtype, 8 * channels if encode else 2 if argmax else 4 * channels)


def plan_within(
    geometry: Geometry, weights: int, device_room: float | None, host_room: float
) -> tuple[DevicePlan | list[Step], StreamingCost]:
    """The plan and its cost, for so many bytes beside the ``weights``. Without a ``device_room`` it is for a CPU."""
    ends = geometry.size(INPUT), geometry.depth[geometry.last] * geometry.result_plane_bytes
    least = sum(geometry.flops)
    if device_room is None:
        steps = plan_steps(geometry.layers, geometry.shapes[INPUT][:3], geometry.dtype, host_room)
        return steps, StreamingCost(0, host_bytes(steps), scratch_bytes(steps), *ends, 0, 0, least, least, None)
    plan = plan_sweeps(geometry, device_room, host_room)
    peaks = weights + plan.device_bytes, plan.host_bytes, plan.scratch_bytes
    flops = sum(geometry.flops[index] for sweep in plan.sweeps for index in sweep.layers)
    return plan, StreamingCost(*peaks, *ends, plan.to_device_bytes, plan.to_host_bytes, flops, least, plan.seconds)

"""Counts what encoding and decoding move and hold at full size, with MAISI's autoencoder in bf16. It needs no GPU.

python -m tests.benchmarks.traffic [--case SIZE DEVICE_GIB HOST_GIB] ...

The product runs on a simulated device whose kernels only work out shapes. The counts leave out cuDNN's workspace, the
allocator's slack and CUDA's pinned buffers; the planned figures allow for the first and the last.
"""

import argparse
import shutil
from types import SimpleNamespace
from unittest import mock

import torch

from monai_gen.inferers.streaming import streaming_cost
from monai_gen.inferers.streaming.inferers import StreamingDecoder, StreamingEncoder
from monai_gen.weights.maisi.variants import VARIANTS

GIB = 2**30
# The image's side, device_memory_gb and memory_limit_gb. The last is the default where 64 GiB are free.
CASES = [(256, 12, 32), (512, 70, 32), (512, 20, 32), (512, 6, 32)]
COLUMNS = [
    "Work", "Device GiB", "Host GiB", "GB to device", "GB to host", "Bus over input + output", "Synchronisations",
    "Device peak GiB (planned)", "Host peak GiB (planned)", "Disk GiB", "Arithmetic over least", "Estimated s",
]  # fmt: skip


def count(size, device_gb, host_gb, *, encode=False):
    """The counts of one run, and the plan's own figures."""
    from tests.devices.counting import counting

    network = VARIANTS["rflow-ct"].networks["autoencoder"].architecture.skeleton()
    volume = torch.empty(1, 1, *[size] * 3) if encode else torch.empty(1, 4, *[size // 4] * 3)
    budgets = {"device_memory_gb": device_gb, "memory_limit_gb": host_gb}
    cost = streaming_cost(network, volume.shape[2:], dtype=torch.bfloat16, encode=encode, **budgets)
    network.to_empty(device="sim")
    # Nothing is written, so this machine's disk need not be large enough.
    roomy = mock.patch.object(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**60))
    with roomy, counting(arithmetic=False) as counts:
        (StreamingEncoder if encode else StreamingDecoder)(precision="bf16", **budgets)(volume, network)
    return counts, cost


def row(size, device_gb, host_gb, encode):
    counts, cost = count(size, device_gb, host_gb, encode=encode)
    if counts["faults"]:
        raise SystemExit("An operator or a tensor would be refused by MPS or CUDA.")
    return [
        f"{'Encode' if encode else 'Decode'} {size:g}³",
        f"{device_gb:g}",
        f"{host_gb:g}",
        f"{counts['to_device'] / 1e9:.2f}",
        f"{counts['to_host'] / 1e9:.2f}",
        f"{(counts['to_device'] + counts['to_host']) / (cost.input_bytes + cost.output_bytes):.1f}",
        str(counts["syncs"]),
        f"{counts['peak'] / GIB:.1f} ({cost.device_bytes / GIB:.1f})",
        f"{counts['host'] / GIB:.1f} ({cost.host_bytes / GIB:.1f})",
        f"{counts['disk'] / GIB:.1f}",
        f"{counts['flops'] / cost.least_flops:.2f}",
        f"{cost.seconds:.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", nargs=3, type=float, action="append", metavar=("SIZE", "DEVICE_GIB", "HOST_GIB"))
    cases = parser.parse_args().case or CASES
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for encode in (False, True):
        for size, device_gb, host_gb in cases:
            print(f"| {' | '.join(row(int(size), device_gb, host_gb, encode))} |", flush=True)


if __name__ == "__main__":
    main()

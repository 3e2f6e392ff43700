"""What the compiler and a batch do for a model's sampling step and decoder, and when compiling pays.

python -m tests.benchmarks.compiling MODEL_DIR [--size 64] [--device cuda]

On a CPU it uses one thread and gives CPU seconds, which include the C++ compiler's.
"""

import argparse
import os
import tempfile
import time
from functools import partial

import torch

from monai_gen.inferers import StreamingDecoder
from monai_gen.networks import Guided
from monai_gen.utils.compiling import compiled
from monai_gen.utils.devices import autocast, resolve_device
from monai_gen.weights import ModelFolder
from tests.support import relative_error


def clock(device):
    if device.type == "cpu":
        return sum(os.times()[:4])
    torch.accelerator.synchronize(device)
    return time.perf_counter()


def timed(call, device):
    start, output = clock(device), call()
    return clock(device) - start, output[:1].cpu()


def steps(model, size, device):
    def step(batch=1, compile=False):
        guided, factor = Guided(model.denoiser(device), compile=compile), model.factor()
        torch.manual_seed(0)
        noisy = torch.randn(1, guided.latent_channels, *[size // factor] * 3).repeat(batch, 1, 1, 1, 1).to(device)
        given = {"label": torch.ones(batch, 1, *[size] * 3, dtype=torch.uint8), "spacing": torch.ones(batch, 3)}
        given = {key: value.to(device) for key, value in (given | {"modality": torch.ones(batch).long()}).items()}
        return partial(guided, noisy, torch.full([batch], 500.0, device=device), guided.prepare(given)), batch

    return {"as shipped": step(), "in a batch of 4": step(4), "compiled": step(compile=True)}


def decodings(model, size, device):
    autoencoder = model.codec(device).autoencoder
    latent = torch.randn(1, autoencoder.latent_channels, *[size // model.factor()] * 3, device=device)
    sides = {"as shipped": partial(StreamingDecoder(), latent, autoencoder)}
    if device.type == "cpu":
        sides["compiled whole"] = partial(compiled(autoencoder.decode), latent)
    else:
        sides["compiled"] = partial(StreamingDecoder(compile=True), latent, autoencoder)
    return {name: (call, 1) for name, call in sides.items()}


def report(work, sides, device):
    first = {name: timed(call, device) for name, (call, _) in sides.items()}
    turns = [{name: timed(call, device)[0] / batch for name, (call, batch) in sides.items()} for _ in range(3)]
    best = {name: min(turn[name] for turn in turns) for name in sides}
    for name, (seconds, output) in first.items():
        gain, error = best["as shipped"] - best[name], relative_error(output, first["as shipped"][1])
        pays = f"{seconds / gain:,.0f}" if gain > 0 else "Never"
        cells = [f"{work}, {name}", f"{best[name]:.3f}", f"{seconds:.1f}", pays * ("compiled" in name), f"{error:.0e}"]
        print(f"| {' | '.join(cells)} |", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_dir", help="a 3D model that follows masks")
    parser.add_argument("--size", type=int, default=64, help="of the image, along an axis")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    model, device = ModelFolder.open(options.model_dir), resolve_device(options.device)
    torch.set_num_threads(1)
    print("| Work | Seconds for each sample | First call | Calls until it pays | Error |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache, autocast("auto", device):
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        report("A step", steps(model, options.size, device), device)
        report("Decoding", decodings(model, options.size, device), device)


if __name__ == "__main__":
    main()

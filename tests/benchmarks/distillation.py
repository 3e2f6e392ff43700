"""A distilled model's decoder beside its teacher's, on held-out scans.

python -m tests.benchmarks.distillation TEACHER STUDENT --data DATA
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from monai_gen.data.volume import crop_to
from monai_gen.evaluation.real_scans import RealScans
from monai_gen.inferers import StreamingDecoder
from monai_gen.metrics.fidelity import psnr
from monai_gen.utils.devices import autocast
from monai_gen.weights import ModelFolder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=ModelFolder.open, nargs=2)
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        held_out = RealScans(options.data, cache=cache, model=options.models[0]).split.held_out
        images = [held_out.read(case).channels[None] for case in held_out.cases]
    teacher = options.models[0].codec()
    latents = [teacher.normalize(teacher.encode(image)[0]) for image in images]
    for precision in ("fp32", "bf16"):
        ways = {
            "streamed": [model.codec(decoder=StreamingDecoder(precision=precision)) for model in options.models],
            "whole": [model.whole_codec() for model in options.models],
        }
        for way, codecs in ways.items():
            seconds, scores = np.zeros((3, 2)), np.zeros(2)
            for repeat in range(3):
                for side, codec in enumerate(codecs):
                    with torch.no_grad(), autocast(precision, torch.device("cpu")):
                        start = time.perf_counter()
                        decoded = [codec.decode(latent) for latent in latents]
                        seconds[repeat, side] = (time.perf_counter() - start) / len(latents)
                    scores[side] = np.mean(
                        [psnr(crop_to(x, y.shape[2:]), y) for x, y in zip(decoded, images, strict=True)]
                    )
            slow, fast = np.median(seconds, axis=0) * 1000
            print(f"{precision}, {way}: {slow:.1f} ms to {fast:.1f} ms, {slow / fast:.1f}x; PSNR {scores.round(2)}")


if __name__ == "__main__":
    main()

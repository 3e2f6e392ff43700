"""What fewer steps and bf16 cost on a trained model, for the masks of a pipeline run's first samples.

python -m tests.benchmarks.sampling OUTPUT_DIR [--masks N] [--precision-only]
"""

import argparse
from pathlib import Path

import numpy as np

from monai_gen.data import read_label
from monai_gen.generation.synthesis import Synthesizer
from monai_gen.inferers import Sampler, StreamingDecoder
from monai_gen.weights import ModelFolder
from tests.support import relative_error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--masks", type=int, default=4)
    parser.add_argument("--precision-only", action="store_true")
    options = parser.parse_args()
    model = ModelFolder.open(options.output_dir)
    masks = [read_label(path) for path in sorted(options.output_dir.glob("samples/labelsTr/*"))[: options.masks]]

    def generate(solver, steps, precision="fp32"):
        manifest = model.manifest
        synthesizer = Synthesizer(
            denoiser=model.denoiser(),
            codec=model.codec(decoder=StreamingDecoder(precision=precision)),
            inferer=Sampler(num_steps=steps, solver=solver),
            intensity=manifest.intensity,
            guidance=manifest.sampling.guidance,
            precision=precision,
        )
        images = [
            synthesizer(mask, modality=manifest.scans.modalities[0], noise=[index]) for index, mask in enumerate(masks)
        ]
        return np.concatenate([image.array.ravel() for image in images])

    default = generate("multistep", 15)
    if not options.precision_only:
        converged = generate("multistep", 120)
        print(f"multistep 15: {relative_error(default, converged):.4f} from 120 multistep steps")
        for solver, steps in (("euler", 30), ("multistep", 10), ("tapered", 9), ("tapered", 10), ("tapered", 15)):
            print(f"{solver} {steps}: {relative_error(generate(solver, steps), converged):.4f}")
    # Last, since it is slow on a CPU without bf16.
    difference = np.abs(generate("multistep", 15, "bf16") - default)
    high = np.percentile(difference, 99)
    print(f"bf16 against fp32, in output units: mean {difference.mean():.2f}, 99th percentile {high:.1f}")


if __name__ == "__main__":
    main()

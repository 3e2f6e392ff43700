"""What generation's check for copies makes of real scans, with no model.

python -m tests.benchmarks.real_copies DATA

Half of the cases stand for training scans, a quarter set the threshold, and a quarter are new. Neighbours in the list
stay together, since the hippocampus set numbers the two sides of a patient one after the other.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_gen.data import Volume, read_data_list
from monai_gen.evaluation.copying import CopyGuard
from monai_gen.evaluation.real_scans import RealScans
from tests.evaluation import faults

DISGUISED = 30


def noised(pairs, share):
    rng = np.random.default_rng(0)
    return [(image + rng.normal(0, share * image.std(), image.shape), *rest) for image, *rest in pairs]


def blurred(pairs, sigma):
    return [(ndimage.gaussian_filter(image, sigma), *rest) for image, *rest in pairs]


def painted(pairs):
    """All that a mask explains: each label at its mean intensity."""
    means = [ndimage.mean(image, label, range(label.max() + 1))[label] for image, label, _ in pairs]
    return [(image, *rest) for image, (_, *rest) in zip(means, pairs, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    cases = sorted(read_data_list(parser.parse_args().data).cases, key=lambda case: case.name)
    scans = [(case, case.read_image()) for case in cases]
    pairs = [(x.array[0], case.read_label(x.shape, x.affine).array[0], x.affine) for case, x in scans]
    half, quarter, modality = len(pairs) // 2, len(pairs) // 4, cases[0].modality
    training, some = pairs[:half], pairs[:DISGUISED]
    sets = {
        "New scans, with their own masks": pairs[half + quarter :],
        "Training masks, painted with their mean intensities": noised(blurred(painted(some), 0.7), 0.1),
        **{f"Training scans, with noise of {share} deviations": noised(some, share) for share in (0.2, 0.5, 1)},
        **{f"Training scans, blurred by {sigma} voxels": blurred(some, sigma) for sigma in (1, 2)},
        "Training scans, flipped, shifted and noised": faults.disguised_copies(some),
    }
    with tempfile.TemporaryDirectory() as folder:
        held_out = faults.write_set(Path(folder, "held_out"), pairs[half : half + quarter], modality)
        train_data = faults.write_set(Path(folder, "training"), training, modality)
        guard = CopyGuard(RealScans(held_out, train_data=train_data, cache=None)).ready()
        for title, own in sets.items():
            volumes = [(Volume(x[None].astype(np.float32), affine), Volume(y[None], affine)) for x, y, affine in own]
            copies = sum(bool(guard(image, modality, mask)) for image, mask in volumes)
            print(f"{title}: {copies} of {len(own)} are taken for copies", flush=True)

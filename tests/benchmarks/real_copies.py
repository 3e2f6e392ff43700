"""What generation's check for copies makes of real scans and their masks, with no model.

python -m tests.benchmarks.real_copies DATA [--masks] [--spatial_dims 2] [--among 2000]

Half of the patients stand for training scans, a quarter set the threshold, and a quarter are new. Where the list names
no patients, cases 2k-1 and 2k are one, as in the hippocampus set.
"""

import argparse
import itertools
import re
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from nibabel.affines import voxel_sizes
from scipy import ndimage

from monai_gen.data import Volume, read_data_list
from monai_gen.evaluation.copying import CopyGuard
from monai_gen.evaluation.real_scans import RealScans
from monai_gen.metrics.copies import CopyDetector
from monai_gen.metrics.registration import values_at, voxels
from monai_gen.metrics.thumbnails import Resolution
from tests.evaluation import faults


def patient_of(case):
    number = int(re.search(r"\d+", case.name)[0])
    return str(case.fields.get("patient", (number + 1) // 2))


def read(case):
    image = case.read_image().to_ras()
    scaled = image.array[0] / (1 if case.modality == "ct" else np.percentile(image.array, 99.5))
    return scaled.astype(np.float32), case.read_label(image.shape, image.affine).array[0], image.affine


def painted(pair, rng):
    """All that a mask explains: each label at its mean intensity."""
    image, label, affine = pair
    means = ndimage.gaussian_filter(np.nan_to_num(ndimage.mean(image, label, range(label.max() + 1)))[label], 0.7)
    return faults.noised((means, label, affine), rng, 0.1)


def among_many(total, training, spare, new, copies):
    """The search alone, with the training scans filled up to ``total`` by bent versions of other patients' scans."""
    shapes, spacings = zip(*((image.shape, voxel_sizes(affine)) for image, _, affine in training), strict=True)
    resolution, generator = Resolution.of(shapes, spacings), torch.Generator().manual_seed(0)

    def thumbnail(pair):
        return resolution.thumbnail(torch.tensor(pair[0]), voxel_sizes(pair[2]))

    thumbnails = [thumbnail(pair) for pair in training]
    for own in itertools.islice(itertools.cycle(map(thumbnail, spare)), total - len(training)):
        bends = F.interpolate(1.5 * torch.randn(1, 3, 5, 5, 5, generator=generator), own.shape, mode="trilinear")
        thumbnails.append(values_at(own[None], voxels(own.shape) + bends[0].movedim(0, -1))[0][0])
    start = time.process_time()
    detector = CopyDetector(thumbnails)
    print(f"Indexing {len(thumbnails)} scans: {time.process_time() - start:.0f} CPU s")
    start = time.process_time()
    highest = max(detector.matches(thumbnail(pair))[0].similarity for pair in new)
    print(f"{len(new)} new scans: at most {highest:.2f}, {(time.process_time() - start) / len(new):.2f} CPU s each")
    for title, planted in copies.items():
        matches = [(source, detector.matches(thumbnail(pair))[0]) for source, pair in planted]
        found = sum(match.source.scan == source and match.similarity > highest for source, match in matches)
        print(f"Training, {title}: {found} of {len(matches)} are above that, with the right source")


def through_the_guard(training, held_out, new, copies, modality, masks, spatial_dims):
    with tempfile.TemporaryDirectory() as folder:
        sets = {"held_out": held_out, "training": training}
        listed, train_data = (faults.write_set(Path(folder, name), own, modality) for name, own in sets.items())
        guard = CopyGuard(RealScans(listed, train_data=train_data, cache=None, spatial_dims=spatial_dims))

        def count(title, pairs):
            flagged, seconds = [], 0.0
            for image, label, affine in pairs:
                image, mask, start = Volume(image[None], affine), Volume(label[None], affine), time.process_time()
                flagged.append(bool(guard.check_mask(mask) if masks else guard(image, modality, mask)))
                seconds += time.process_time() - start
            print(f"{title}: {sum(flagged)} of {len(flagged)} flagged, {seconds / len(flagged):.2f} CPU s each")

        print(f"{len(training)} training scans, and {len(held_out)} for the threshold")
        count("Setting up, and an exact copy", training[:1])
        count("New", new)
        for title, planted in copies.items():
            count(f"Training, {title}", (pair for _, pair in planted))


def main(data, masks, spatial_dims, patients, copies, others, only, among):
    cases = [case for case in read_data_list(data).cases if case.label]
    names, rng = sorted({patient_of(case) for case in cases})[:patients], np.random.default_rng(0)
    quarter = {name: number % 4 for number, name in enumerate(names)}
    training, held_out, new = (
        [read(case) for case in cases if quarter.get(patient_of(case)) in own] for own in ((0, 2), (1,), (3,))
    )

    def moved(pair, least=0):
        return faults.noised(faults.turned(pair, rng, rng.uniform(least, 20), spatial_dims), rng)

    plants = {
        "moved": moved,
        "turned": lambda pair: moved(pair, 20),
        "cropped": lambda pair: faults.cropped(moved(pair), rng, 0.7),
        "pasted": lambda pair: faults.pasted(moved(pair), new[rng.integers(len(new))], rng, 0.7),
    }
    if not masks:
        plants["noised"] = lambda pair: faults.noised(pair, rng, 1)
        plants["blurred"] = lambda pair: (ndimage.gaussian_filter(pair[0], 1), *pair[1:])
        plants["painted"] = lambda pair: painted(pair, rng)

    def planted(kind):
        for source in np.resize(rng.permutation(len(training)), copies if kind == "moved" else others):
            yield source, plants[kind](training[source])

    kinds = {kind: planted(kind) for kind in only or plants}
    if among:
        among_many(among, training, held_out, new[:others], kinds)
    else:
        through_the_guard(training, held_out, new, kinds, cases[0].modality, masks, spatial_dims)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--masks", action="store_true", help="screen the masks, and not the images")
    parser.add_argument("--spatial_dims", type=int, default=3)
    parser.add_argument("--copies", type=int, default=100, help="the number of moved copies")
    parser.add_argument("--others", type=int, default=20, help="the number of each other kind")
    parser.add_argument("--among", type=int, help="search this many 3D images, most of them stand-ins")
    parser.add_argument("--patients", type=int, help="use only so many")
    parser.add_argument("--only", nargs="+", help="the kinds to plant")
    main(**vars(parser.parse_args()))

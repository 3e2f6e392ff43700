"""The search for copies finds what was planted, and puts it where it came from."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_gen.metrics import blocks
from monai_gen.metrics.copies import CopyDetector
from monai_gen.metrics.thumbnails import Resolution
from tests.evaluation import faults

SPACING = (1.0, 1.0, 1.5)


def texture(seed, shape=(32, 32, 20)):
    image = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), (1.3, 1.3, 0.9 * (shape[2] > 3)))
    return 1 + 0.15 * image / image.std(), np.zeros(shape, np.uint8), np.diag([*SPACING, 1])


def searcher(training, dims=3):
    resolution = Resolution.of([training[0].shape], [SPACING], dims)
    detector = CopyDetector([resolution.thumbnail(torch.tensor(x), SPACING) for x in training], spatial_dims=dims)
    return lambda image: detector.matches(resolution.thumbnail(torch.tensor(image), SPACING))[0]


@pytest.mark.parametrize(("dims", "shape"), [(3, (32, 32, 20)), (2, (64, 64, 3))])
def test_a_turned_copy_is_found_whole_cropped_or_inside_another_scan(dims, shape, monkeypatch):
    monkeypatch.setattr(blocks, "_CELL", 128)  # Several cells, as with many scans.
    training, new, rng = [texture(seed, shape) for seed in range(6)], texture(9, shape), np.random.default_rng(0)
    nearest = searcher([image for image, *_ in training], dims)
    whole, cropped, pasted = (faults.noised(faults.turned(own, rng, 20, dims), rng) for own in training[1::2])
    planted = whole, faults.cropped(cropped, rng, 0.7), faults.pasted(pasted, new, rng, 0.7)
    matches = [nearest(image) for image, *_ in planted]
    assert [match.source.scan for match in matches] == [1, 3, 5]
    assert min(match.similarity for match in matches) > nearest(new[0]).similarity + 0.15
    assert matches[0].share > matches[2].share


def test_a_shared_outline_is_no_likeness_but_what_it_holds_is():
    shape = (40, 40, 28)
    radius = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) / shape - 0.5, axis=-1)
    bodies = [radius + 0.1 * (texture(seed + 50, shape)[0] - 1) < 0.42 for seed in range(4)]
    images = [body * (2 + texture(seed, shape)[0]) for seed, body in enumerate(bodies)]
    nearest = searcher(images[:3])
    assert nearest(bodies[0] * (2 + texture(7, shape)[0])).similarity < nearest(images[3]).similarity + 0.1
    assert nearest(bodies[3] * (2 + texture(0, shape)[0])).similarity > 0.9


def test_a_training_scan_that_is_there_twice_is_compared_with_the_others():
    resolution = Resolution.of([(32, 32, 20)], [SPACING])
    thumbnails = [resolution.thumbnail(torch.tensor(texture(seed)[0]), SPACING) for seed in (0, 0, 1)]
    similarities = CopyDetector(thumbnails).among_training
    assert len(similarities) == 3 and max(similarities) < 0.9


def test_a_large_scan_and_its_mask_are_averaged_onto_the_same_cubes():
    label = torch.zeros(120, 90, 12, dtype=torch.uint8)
    label[24:72, 30:60, 4:8] = 3
    resolution, spacing = Resolution(6.0), (0.5, 1, 3)
    image, (share,) = resolution.thumbnail(label / 3, spacing), resolution.label_thumbnails(label, spacing)
    assert image.shape == (10, 15, 6) and image[2:6, 5:10, 2:4].min() == pytest.approx(1)
    assert image.sum() == pytest.approx(40) and torch.allclose(image, share)

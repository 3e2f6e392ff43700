"""The measures against stock MONAI, SciPy and closed forms."""

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from monai.metrics import FIDMetric, SSIMMetric, compute_dice
from monai.networks import one_hot
from scipy import ndimage, stats

from monai_gen import metrics
from monai_gen.data.phantoms import make_phantom
from monai_gen.metrics import intervals
from monai_gen.metrics.copies import copy_threshold
from monai_gen.metrics.distances import frechet_distance, kernel_distance
from monai_gen.metrics.features import SliceFeatures
from monai_gen.metrics.fidelity import dice, fidelity_by_label, ssim
from monai_gen.metrics.spectrum import BAND_EDGES, radial_spectrum
from tests.support import random_extractor


def test_a_slice_that_is_asked_for_twice_is_given_twice():
    stack = (torch.arange(5) / 4).expand(6, 6, 5)
    found = SliceFeatures(torch.nn.Flatten(), size=2, device="cpu", precision="fp32")(stack)
    assert found.shape == (3, 8, 12)
    assert (found[2, :, 0] * 0.229 + 0.485).mul(4).round().tolist() == [1, 1, 1, 2, 2, 3, 3, 3]


def test_the_frechet_distance_is_monais_and_stays_exact_with_few_rows():
    first, second = torch.randn(40, 5, 6), torch.randn(30, 5, 6) @ torch.randn(6, 6) + 1
    assert frechet_distance(first, second) == pytest.approx(
        float(FIDMetric()(first.flatten(0, 1), second.flatten(0, 1)))
    )
    few = torch.randn(3, 2, 500)
    assert frechet_distance(few, few + 2) == pytest.approx(500 * 4, rel=1e-5)


def test_the_kernel_distance_is_unbiased_although_a_scans_slices_are_alike():
    def scans():
        return torch.randn(6, 1, 4).expand(6, 8, 4)

    values = [kernel_distance(scans(), scans()) for _ in range(400)]
    assert abs(np.mean(values)) < 3 * stats.sem(values)
    ones = torch.ones(3, 2, 4)
    assert kernel_distance(ones, 0 * ones) == pytest.approx(2**3 + 1 - 2)


def test_ssim_and_dice_are_monais():
    image = torch.rand(2, 1, 12, 10, 9)
    other = image + 0.2 * torch.randn_like(image)
    assert torch.allclose(ssim(other, image), SSIMMetric(3, win_size=7)(other, image)[:, 0], atol=1e-5)
    found, wanted = torch.randint(3, (2, 1, 1, 8, 8, 8))
    stock = compute_dice(one_hot(found, 3), one_hot(wanted, 3), include_background=False).mean()
    assert dice(found[0, 0], wanted[0, 0], [0, 1, 2, 7]) == pytest.approx(float(stock))


def test_an_error_inside_one_label_shows_in_that_label():
    image, label = torch.rand(1, 24, 12, 12), torch.ones(24, 12, 12, dtype=torch.uint8)
    label[4:8], label[16:20] = 2, 3
    scores = fidelity_by_label(image + 0.1 * (label == 2), image, label)
    assert scores["psnr_2"] == pytest.approx(20, abs=1e-3) and scores["psnr_3"] > 100
    assert scores["ssim_2"] < 0.99 and scores["ssim_3"] == pytest.approx(1, abs=1e-5)


def test_the_spectrum_of_blurred_noise_falls_as_the_gaussian_says():
    noise = np.random.default_rng(0).standard_normal((64, 64, 64))
    assert radial_spectrum(torch.from_numpy(noise))[2:].abs().max() < 0.6
    spectrum = radial_spectrum(torch.from_numpy(ndimage.gaussian_filter(noise, 1.0, mode="wrap")))
    expected = -10 * np.log10(np.e) * (2 * np.pi * (BAND_EDGES - 0.025)) ** 2
    assert ((spectrum - expected)[2:8] - (spectrum - expected)[4]).abs().max() < 0.7


@pytest.mark.parametrize(
    ("estimate", "truth"),
    [
        (lambda x, y: intervals.mean_of(x), 3),
        (lambda x, y: intervals.difference_of(x, y), 1),
        (lambda x, y: intervals.ratio_of(x, y), 1.5),
        (lambda x, y: intervals.share_of(x > 3), 0.5),
        (lambda x, y: intervals.jackknife(lambda a, b: a.mean() - b.mean(), x, y), 1),
    ],
)
def test_intervals_hold_the_truth_about_95_times_in_100(estimate, truth):
    rng = np.random.default_rng(0)
    found = [estimate(rng.normal(3, 1, 24), rng.normal(2, 0.5, 24)) for _ in range(300)]
    assert 0.91 < np.mean([item.low <= truth <= item.high for item in found]) < 0.99


@pytest.mark.parametrize(("count", "flagged"), [(1, 0), (19, 0), (20, 1), (32, 1), (100, 5)])
def test_the_threshold_flags_as_many_held_out_scans_as_it_may(count, flagged):
    assert sum(value > copy_threshold(range(count)) for value in range(count)) == flagged


def test_ignite_metrics_each_catch_their_fault():
    pairs = [make_phantom(np.random.default_rng(seed), (24, 24, 16)) for seed in range(36)]
    images = torch.stack([torch.from_numpy(image.array / 2000 + 0.5).float() for image, _ in pairs])
    labels = torch.stack([torch.from_numpy(label.array) for _, label in pairs])
    training, real, fresh = images.chunk(3)
    features = SliceFeatures(random_extractor(), size=24, precision="fp32", device="cpu")
    engine = Engine(lambda _, batch: batch)
    for name, metric in {
        "frechet": metrics.FrechetDistance(features),
        "kernel": metrics.KernelDistance(features),
        "detail": metrics.FineDetail(),
        "gap": metrics.LabelIntensityGap(),
        "pairs": metrics.PairwiseSSIM((24, 24, 16)),
        "coverage": metrics.Coverage((24, 24, 16)),
        "dice": metrics.MaskDice(lambda image: (image > 0.25).long()),
        "copies": metrics.CopyRate(list(training[:, 0])),
        "fidelity": metrics.Fidelity(),
    }.items():
        metric.attach(engine, name)

    def scores(samples):
        masks = (labels[12:24] > 0) & (labels[12:24] != 5)
        batches = zip(samples.chunk(4), real.chunk(4), masks.byte().chunk(4), strict=True)
        return dict(engine.run([dict(zip(("pred", "image", "label"), x, strict=True)) for x in batches]).metrics)

    good, blurred = scores(fresh), scores(torch.from_numpy(ndimage.gaussian_filter(fresh, (0, 0, 1, 1, 1))))
    assert blurred["frechet"] > 3 * good["frechet"] and blurred["kernel"] > 3 * abs(good["kernel"])
    assert blurred["detail"] < -5 and abs(good["detail"]) < 1
    repeated = scores(fresh[:1].expand_as(fresh))
    assert repeated["pairs"] > 0.999 > 0.9 > good["pairs"] and repeated["coverage"] < good["coverage"] - 0.2
    assert scores(training.flip(3))["copies"] == 1 and good["copies"] < 0.3
    brighter = scores(real + 0.1)
    assert (brighter["gap"], brighter["psnr_1"]) == pytest.approx((0.1, 20), abs=1e-3)
    assert brighter["dice"] > 0.97 > 0.93 > scores(real.roll(1, 0))["dice"]

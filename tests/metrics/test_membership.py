import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from monai_gen.metrics.membership import area_under_curve, hit_rate, local_likeness


def test_the_area_counts_pairs_and_few_patients_leave_it_in_doubt():
    assert area_under_curve([1, 3, 5], [2, 3]).value == pytest.approx((0 + 1.5 + 2) / 6)
    apart = area_under_curve([5, 6, 7], [1, 2])
    assert apart.value == apart.high == 1 and apart.low < 0.55


@pytest.mark.parametrize("shift", [0, 1.5])
def test_the_intervals_cover_the_truth(shift):
    rng, area, rate = np.random.default_rng(0), stats.norm.cdf(shift / 2**0.5), stats.norm.sf(2.326 - shift)
    areas = [area_under_curve(rng.normal(shift, 1, 60), rng.normal(0, 1, 15)) for _ in range(100)]
    assert sum(own.low <= area <= own.high for own in areas) >= 90
    assert np.mean([own.high - own.low for own in areas]) < 0.33
    for count in (15, 1000):
        rates = [hit_rate(rng.normal(shift, 1, 200), rng.normal(0, 1, count)) for _ in range(40)]
        assert sum(own.low <= rate <= own.high for own in rates) >= 37
        assert any(own.low for own in rates) == (count == 1000) or not shift


def test_the_hit_rate_lets_one_in_a_hundred_others_through():
    assert hit_rate([96.5, 97.5, 98.5, 99.5], range(100)).value == 0.5
    assert hit_rate([96.5, 97.5, 98.5, 99.5], range(1, 100)).value == 0.25


@pytest.mark.parametrize(("block", "reach"), [((8, 8, 8), (2, 2, 2)), ((8, 8, 1), (2, 2, 1))])
def test_a_shifted_and_noised_half_of_a_scan_gives_it_away_and_a_typical_scan_does_not(block, reach):
    rng = np.random.default_rng(0)
    atlas, *own = torch.tensor(ndimage.gaussian_filter(rng.normal(size=(25, 16, 16, 8)), (0, 1, 1, 1))).float()
    scans, samples = atlas + torch.stack(own[:12]), atlas + torch.stack(own[12:])
    scans[5] = atlas + 0.2 * own[5]
    samples[3, :8] = scans[0].roll(2, 1)[:8] + 0.03 * torch.randn(8, 16, 8)
    scores = local_likeness(scans, samples * 100 + 7, block, reach)
    assert scores[0] > 1.5 * scores[1:].max()

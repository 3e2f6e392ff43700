"""The classifier that tells two sets of scans apart."""

import pytest
import torch
from scipy import stats

from monai_gen.metrics.two_sample import classifier_auc


@pytest.mark.parametrize("gap", [0, 1, 5])
def test_the_auc_of_two_gaussians_is_the_closed_forms(gap):
    first, second = torch.randn(2, 400, 1, 1, 6)
    first[..., 0] += gap
    found = classifier_auc(first, second[:300])
    assert found.value == pytest.approx(stats.norm.cdf(gap / 2**0.5), abs=0.05) and found.low <= found.value <= 1


def test_it_cannot_memorise_scans_whose_slices_are_alike():
    scans = torch.randn(2, 60, 3, 1, 200) + 0.1 * torch.randn(2, 60, 3, 8, 200)
    assert 0.3 < classifier_auc(*scans).value < 0.7


def test_samples_that_resemble_their_masks_scans_do_not_hide_a_difference():
    real = torch.randn(31, 1, 4, 200)
    samples = real + 0.1 * torch.randn_like(real) + 0.1
    assert classifier_auc(samples, real).value < 0.6 < 0.7 < classifier_auc(samples, real, [*range(31)] * 2).value


def test_too_few_scans_give_no_figure():
    assert classifier_auc(torch.randn(4, 1, 2, 3), torch.randn(9, 1, 2, 3)) is None

import itertools

import pytest
import torch
from monai.losses import JukeboxLoss
from torch.distributions import Normal
from torch.distributions import kl_divergence as torch_kl

from monai_gen.losses import RoiWeights
from monai_gen.losses.masked import masked_mean
from monai_gen.losses.reconstruction import SpectralLoss, kl_divergence
from monai_gen.losses.roi import RegionContrastiveLoss


def test_masked_mean_divides_by_valid_voxels():
    values = torch.tensor([[[1.0, 3.0, 100.0], [5.0, 7.0, 100.0]]])
    assert masked_mean(values, torch.tensor([[[1.0, 1.0, 0.0]]])) == 4
    assert masked_mean(values, torch.zeros(1, 1, 3)) == 0


def test_kl_matches_torch():
    mean, deviation = torch.randn(2, 3, 4), torch.rand(2, 3, 4) + 0.1
    torch.testing.assert_close(
        kl_divergence(mean, deviation), torch_kl(Normal(mean, deviation), Normal(0, 1)).mean((1, 2))
    )


def test_spectral_loss_equals_jukebox_and_has_a_gradient_at_zero():
    prediction, target = torch.randn(2, 2, 1, 6, 5, 4)
    torch.testing.assert_close(SpectralLoss()(prediction, target).mean(), JukeboxLoss(3)(prediction, target))
    zero = torch.zeros_like(target, requires_grad=True)
    SpectralLoss()(zero, target).sum().backward()
    assert zero.grad.isfinite().all()


def test_no_small_lesion_is_lost_from_the_roi():
    for corner in itertools.product(range(4), repeat=3):
        label = torch.zeros(1, 1, 8, 8, 8, dtype=torch.uint8)
        label[0, 0][corner] = 7
        weights = RoiWeights([7], 0.5)(label, (2, 2, 2))
        assert weights.flatten().tolist() == [0.5] + [1.0] * 7


def test_an_roi_label_beyond_the_masks_type_matches_nothing():
    assert (RoiWeights([257], 9)(torch.ones(1, 1, 4, 4, 4, dtype=torch.uint8), (2, 2, 2)) == 1).all()


@pytest.mark.parametrize(("difference", "reward"), [(0.5, 0.5), (7.0, 2.0)])
def test_region_contrastive_loss_by_hand(difference, reward):
    roi = torch.zeros(1, 1, 8, 2, 2, dtype=torch.bool)
    roi[0, 0, 1, 0, 0] = True  # In latent voxel 0; dilated, it reaches voxel 1.
    without = torch.tensor([9.0, 9.0, 1.0, 3.0]).view(1, 1, 4, 1, 1)
    prediction = without + torch.tensor([difference, 50, 50, 50]).view(1, 1, 4, 1, 1)
    assert RegionContrastiveLoss()(prediction, without, torch.zeros_like(without), roi).item() == pytest.approx(
        2 - reward
    )


def test_the_spectral_term_does_not_hold_a_network_at_the_negative_image():
    image = torch.rand(1, 1, 8, 8, 8)
    for loss, sign in ((SpectralLoss(), -1), (SpectralLoss(correlated_only=True), 1)):
        gain = torch.tensor(-0.1, requires_grad=True)
        optimizer = torch.optim.SGD([gain], 0.02)
        for _ in range(200):
            optimizer.zero_grad()
            ((gain * image - image).abs().mean() + 20 * loss(gain * image, image)).backward()
            optimizer.step()
        assert float(gain) == pytest.approx(sign, abs=0.1)


@pytest.mark.parametrize("gain, level", [(-1.0, 1.0), (1.0, -1.0)])
def test_one_contrast_is_not_held_at_its_negative_by_the_others(gain, level):
    detail = 0.3 * torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    own = torch.tensor([[1, 1, gain], [1, 1, level]], requires_grad=True)
    optimizer, loss = torch.optim.SGD([own], 0.03), SpectralLoss(correlated_only=True)
    for _ in range(1500):
        optimizer.zero_grad()
        drawn = own[0, :, None, None] * detail + 0.5 * own[1, :, None, None]
        ((drawn - detail - 0.5).abs().mean() + 20 * loss(drawn, detail + 0.5)).backward()
        optimizer.step()
    assert torch.allclose(own, torch.ones(2, 3), atol=0.1)

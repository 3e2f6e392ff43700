import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_gen.segmentation.warp import RandWarpd, labels_at


def ball(shape, radius):
    distance = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2, axis=-1)
    return torch.from_numpy(distance < radius).float()[None]


@pytest.mark.parametrize("size", [(6, 10), (4, 6, 8)])
def test_without_a_warp_it_is_the_middle(size):
    image = torch.rand(2, *(length + 4 for length in size))
    label = (7 * image[:1]).floor()
    found, middle = RandWarpd(size)({"image": image, "label": label}), [slice(2, -2)] * len(size)
    torch.testing.assert_close(found["image"], image[:, *middle])
    assert torch.equal(found["label"], label[:, *middle])


@pytest.mark.parametrize("size", [(40, 56), (24, 32, 28)])
def test_a_turn_and_a_zoom_keep_a_ball_round_in_a_patch_of_any_shape(size):
    warp, label, radii = RandWarpd(size, max_angle=3, max_zoom=1.4).set_random_state(0), ball(size, 8), []
    for _ in range(12):
        inside = np.argwhere(warp({"image": label, "label": label})["label"][0].numpy())
        spread = np.sqrt(np.linalg.eigvalsh(np.cov(inside.T)) * (len(size) + 2))
        assert spread.max() < 1.08 * spread.min()
        radii.append(spread.mean())
    assert 0.95 * 8 / 1.4 < min(radii) < 7 and 9 < max(radii) < 1.05 * 8 * 1.4


def test_the_label_goes_with_the_image():
    image = torch.from_numpy(ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(96, 96)), 5)).float()[None]
    warp = RandWarpd((40, 40), max_angle=3, max_zoom=1.3, max_stretch=1.2, max_bend=0.05).set_random_state(0)
    found = warp({"image": image, "label": 5.0 * (image > 0)})
    assert (found["label"] == 5 * (found["image"] > 0)).float().mean() > 0.97
    assert (found["label"] == 5 * (image[:, 28:-28, 28:-28] > 0)).float().mean() < 0.8


@pytest.mark.parametrize("count", [3, 40])
def test_no_label_appears_between_two_others(count):
    label = 2.0 * torch.randint(count, (1, 16, 16))
    assert set(labels_at(label, 20 * torch.rand(2, 30, 30) - 10).unique().tolist()) <= set(range(0, 2 * count, 2))

"""The change of a latent, for Gaussian classes whose exact denoiser is known."""

import numpy as np
import pytest
import torch
from monai.networks.schedulers import DDPMScheduler, RFlowScheduler
from torch import nn

from monai_gen.data.intensity import IntensityRule
from monai_gen.data.volume import Volume
from monai_gen.diffusion.process import process_for
from monai_gen.generation.starting_scan import CounterfactualScan
from monai_gen.inferers import Sampler
from monai_gen.inferers.counterfactual import latent_change
from monai_gen.networks import Denoiser, Guided
from monai_gen.networks.conditioners.fields import CovariateConditioner

SCHEDULERS = {
    "flow": RFlowScheduler(),
    **{kind: DDPMScheduler(prediction_type=kind) for kind in ("epsilon", "v_prediction", "sample")},
}
SHIFT, DEVIATION = 1.5, 0.5


class Exact(nn.Module):
    """Voxels are independent and normal. The second class is higher by SHIFT in the first half of the first axis."""

    accepts, size_multiple, out_channels = frozenset({"context"}), 1, 1

    def __init__(self, process):
        super().__init__()
        self.process, self.shift = process, nn.Parameter(SHIFT * (torch.arange(40) < 20).view(-1, 1, 1))

    def forward(self, x, timesteps, context):
        alpha, sigma = self.process.mixture(timesteps)
        mean = self.shift * (context[0, 0, 2] > 0)
        offset = (x - alpha * mean) / ((alpha * DEVIATION) ** 2 + sigma**2)
        return self.process.target(mean + alpha * DEVIATION**2 * offset, sigma * offset, timesteps)


def change(scheduler, before, after, **guidance):
    reader = CovariateConditioner("finding", categories=["a", "b"])
    guided = Guided(Denoiser(Exact(process_for(scheduler)), scheduler, conditioners=[reader], tune=False))
    latent, noise = torch.randn(2, 1, 1, 40, 3, 2, generator=torch.Generator().manual_seed(0))
    batches = tuple({"fields": {"finding": [value]}} for value in (before, after))
    return latent_change(Sampler(num_steps=30), guided, latent, noise, batches, guidance=guidance)[0, 0]


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_latent_moves_by_the_difference_of_its_classes_and_only_where_they_differ(scheduler):
    for before, after, expected in (("a", "b", SHIFT), ("b", "a", -SHIFT)):
        moved = change(scheduler, before, after)
        assert torch.allclose(moved[:12], torch.tensor(expected), atol=0.03) and moved[28:].abs().max() < 1e-3


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_guidance_scales_the_difference_and_equal_values_change_nothing(scheduler):
    assert torch.allclose(change(scheduler, "b", "a", covariate=2)[:12], torch.tensor(-2 * SHIFT), atol=0.06)
    assert not change(scheduler, "b", "B", covariate=3).any()


def changed(values, scaled_change, rule, modality):
    scan = np.float32(values).reshape(1, -1, 1, 1)
    mask, source = Volume(np.zeros(scan.shape, np.uint8), np.eye(4)), rule.normalize(scan, modality)
    given = CounterfactualScan(mask, source, source > 9, scan=scan, own_fields={}, rule=rule, modality=modality)
    return given.changed_by(Volume(np.float32(scaled_change).reshape(scan.shape), np.eye(4))).array.ravel()


def test_a_change_is_added_in_the_scans_units_and_air_enters_the_window_only_for_a_large_one():
    result = changed(
        [-1000, -1000, -1000, 50, 900], [0.01, -0.01, 0.5, 0.1, 0], IntensityRule(ct_window=(-200, 300)), "ct"
    )
    assert np.allclose(result, [-995, -1000, 50, 100, 900])


def test_an_mr_keeps_its_scale_and_its_zero_background():
    rule = IntensityRule(mr_percentiles=(0, 100), zero_background=("mri",))
    assert np.allclose(changed([0, 1, 2, 8], [0.1, -0.5, 0.25, 0], rule, "mri"), [0, 0, 4, 8])

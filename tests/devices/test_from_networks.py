"""The way from networks to a model, on a device that refuses tensors from another."""

import pytest
import torch

from monai_gen import Model
from tests.api.test_from_networks import MRI, cases_of, train_all
from tests.support import relative_error


def sample_on(device):
    torch.manual_seed(0)
    trained = train_all(cases_of((7, 8, 8), low=-1), device=device)
    model = Model.from_networks(trained.denoiser, codec=trained.codec, device=device, precision="fp32", **MRI)
    return model.generate(trained.cases[0]["label"].to(device), num_steps=2).image.numpy()


@pytest.mark.slow
def test_training_on_images_and_the_model_work_on_a_device(on_sim):
    assert relative_error(on_sim(sample_on, "sim"), sample_on("cpu")) < 0.1

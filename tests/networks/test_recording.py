"""``monai_gen.network`` gives an ordinary network that a model folder can build again."""

import numpy as np
import pytest
import torch
from monai.networks.nets import AutoencoderKL, DiffusionModelUNet
from torch import nn

import monai_gen
from monai_gen.weights import ModelFolder

SIZES = {"channels": (4, 4), "attention_levels": (False, False), "num_res_blocks": np.int64(1), "norm_num_groups": 2}


class Waves(nn.Linear):
    def __init__(self, width=3, activation=torch.sin):
        super().__init__(width, width)
        self.activation = activation

    def forward(self, x):
        return self.activation(super().forward(x))


def test_it_is_the_stock_network_and_pytorchs_seed_decides_its_weights():
    def new():
        return monai_gen.network(DiffusionModelUNet, 3, 2, out_channels=2, num_head_channels=4, **SIZES)

    torch.manual_seed(3)
    made, other = new(), new()
    torch.manual_seed(3)
    assert all(map(torch.equal, made.parameters(), new().parameters()))
    assert type(made) is DiffusionModelUNet and not all(map(torch.equal, made.parameters(), other.parameters()))
    assert made.architecture.arguments.items() >= {"spatial_dims": 3, "in_channels": 2, "norm_eps": 1e-6}.items()


def test_a_class_of_ones_own_comes_back_from_a_folder(tmp_path):
    made, x = monai_gen.network(Waves), torch.randn(2, 3)
    ModelFolder(tmp_path).save({"unet": made})
    assert torch.equal(ModelFolder(tmp_path).network("unet")(x), made(x))


@pytest.mark.parametrize(
    ("given", "arguments", "message"),
    [
        (Waves(), {}, "a module's class"),
        (Waves, {"activation": torch.cos}, "activation is"),
        (Waves, {"widht": 2}, "widht"),
        (type("AutoencoderKL", (AutoencoderKL,), {}), {"spatial_dims": 2}, "already that of monai.networks"),
    ],
)
def test_what_could_not_be_built_again_is_refused(given, arguments, message):
    with pytest.raises(monai_gen.UserError, match=message):
        monai_gen.network(given, **arguments)

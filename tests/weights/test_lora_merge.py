import torch
from peft.tuners.lora.layer import Conv3d

from monai_gen.networks import Architecture, register_network
from monai_gen.networks.adapters import add_lora, merged
from tests.support import SMALL_UNET, randomized, relative_error


@torch.no_grad()
def test_merging_needs_no_product_from_peft(monkeypatch):
    """Before 0.22, PEFT's own fails on the 1x1x1 convolutions of the skip connections."""
    monkeypatch.setattr(Conv3d, "get_delta_weight", None)
    unet = Architecture(name="DiffusionModelUNetMaisi", arguments=SMALL_UNET | {"out_channels": 2}).build()
    inputs = {"x": torch.randn(1, 2, 4, 4, 4), "timesteps": torch.tensor([300]), "class_labels": torch.tensor([1])}
    before = randomized(unet)(**inputs)
    adapted = randomized(add_lora(unet, 2))
    assert (
        relative_error(merged(adapted)(**inputs), adapted(**inputs)) < 1e-4 < relative_error(before, adapted(**inputs))
    )


@register_network
class Repeated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(*[torch.nn.Linear(3, 3)] * 2, torch.nn.Linear(3, 3))


@torch.no_grad()
def test_a_network_that_uses_a_layer_twice_merges_exactly():
    adapted, x = randomized(add_lora(Architecture(name="Repeated").build(), 2)), torch.randn(4, 3)
    assert relative_error(merged(adapted).blocks(x), adapted.blocks(x)) < 1e-5

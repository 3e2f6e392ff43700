"""Networks that a user brings: each condition reaches them or is refused, and they are left as they were."""

import copy

import pytest
import torch
import torch.nn.functional as F
from monai.networks.nets import ControlNet, DiffusionModelUNet
from torch import nn
from torch.utils.data import default_collate

from monai_gen.diffusion.process import FlowProcess
from monai_gen.engines import ControlNetTrainer
from monai_gen.errors import UserError
from monai_gen.networks import Codec, Denoiser
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.conditioners.unet_inputs import ModalityConditioner
from tests.support import latent_items, randomized, relative_error, small_autoencoder

TIMES = torch.tensor([300.0, 700.0])
SIZES = {"channels": (4, 4), "attention_levels": (False, False), "num_res_blocks": 1, "norm_num_groups": 2}


def stock_pair(channels):
    embedding = {"conditioning_embedding_in_channels": channels, "conditioning_embedding_num_channels": (4, 4, 4)}
    sizes = SIZES | {"num_head_channels": 4}
    return randomized(DiffusionModelUNet(3, 2, 2, **sizes)), randomized(ControlNet(3, 2, **sizes, **embedding))


def one_hot(label):
    return F.one_hot(label[:, 0].long(), 4).movedim(-1, 1)


@pytest.mark.parametrize("tune", [True, False])
@pytest.mark.parametrize(
    ("channels", "given", "read"),
    [(1, torch.clone, torch.clone), (4, one_hot, one_hot), (2, torch.clone, lambda x: torch.cat([x % 2, x // 2], 1))],
)
def test_a_controlnet_reads_the_label_in_the_channels_that_it_has(channels, given, read, tune):
    (unet, controlnet), batch = stock_pair(channels), default_collate(latent_items(2))
    down, middle = controlnet(batch["image"], TIMES, read(batch["label"]).float())
    expected = unet(batch["image"], TIMES, down_block_additional_residuals=down, mid_block_additional_residual=middle)
    denoiser = Denoiser(unet, FlowProcess(), controlnet=controlnet, tune=tune)
    prediction = denoiser(batch["image"], TIMES, denoiser.inputs(batch | {"label": given(batch["label"])}))
    assert relative_error(prediction, expected) < 1e-4 < relative_error(unet(batch["image"], TIMES), expected)


def test_a_controlnet_trains_and_its_callers_unet_is_left_as_it_was():
    unet, controlnet = stock_pair(1)
    before = copy.deepcopy([unet, controlnet])
    denoiser = Denoiser(unet, FlowProcess(), controlnet=controlnet)
    optimizer, loader = torch.optim.SGD(denoiser.parameters(), 0.1), [default_collate(latent_items(2))]
    ControlNetTrainer(denoiser=denoiser, optimizer=optimizer, train_data_loader=loader, max_steps=1, device="cpu").run()
    pairs = zip([unet, controlnet], before, strict=True)
    assert [all(map(torch.equal, now.parameters(), then.parameters())) for now, then in pairs] == [True, False]
    assert unet.training and all(parameter.requires_grad and parameter.grad is None for parameter in unet.parameters())


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x, timesteps, context=None, class_labels=None, spacing_tensor=None):
        return self.gain * x + (class_labels + spacing_tensor.sum(1)).view(-1, 1, 1, 1, 1)


class Undeclared(Named):
    def forward(self, x, timesteps, **inputs):
        return super().forward(x, timesteps, **inputs)


class Declared(Undeclared):
    accepts, size_multiple = frozenset({"class_labels", "spacing_tensor"}), 3


@pytest.mark.parametrize("kind", [Named, Declared])
def test_spacing_and_modality_reach_a_network_of_ones_own(kind):
    denoiser, batch = Denoiser(kind(), FlowProcess()), default_collate(latent_items(2))
    added = denoiser(torch.zeros(2, 1, 1, 1, 1), TIMES, denoiser.inputs(batch)).flatten()
    assert torch.allclose(added, batch["modality"] + batch["spacing"].sum(1))


def test_a_condition_that_would_be_lost_is_refused():
    batch, (unet, controlnet) = default_collate(latent_items(2)), stock_pair(1)
    for network, options, message in (
        (Undeclared(), {}, "spacing and modality, which Undeclared would never see"),
        (unet, {"conditioners": [ModalityConditioner()]}, "num_class_embeds"),
        (unet, {"conditioners": [MaskConditioner()]}, "has none"),
        (Declared(), {"controlnet": controlnet}, "residuals"),
    ):
        with pytest.raises(UserError, match=message):
            Denoiser(network, FlowProcess(), **options).inputs(batch)


def test_a_stride_and_a_factor_are_declared_or_refused():
    class Pooling(nn.Conv3d):
        factor, latent_channels = (2, 2, 1), 1

        def encode(self, image):
            return F.avg_pool3d(image, self.factor), None

    assert Denoiser(Declared(), FlowProcess()).stride == 3
    assert Codec(Pooling(1, 1, 1)).encode(torch.ones(1, 1, 5, 4, 3))[0].shape == (1, 1, 3, 2, 3)
    with pytest.raises(UserError, match="Named has no attribute size_multiple"):
        _ = Denoiser(Named(), FlowProcess()).stride


def test_a_codec_leaves_its_callers_autoencoder_trainable():
    autoencoder = small_autoencoder()
    assert not Codec(autoencoder).decode(torch.randn(1, 2, 2, 2, 2)).requires_grad
    assert autoencoder.training and all(parameter.requires_grad for parameter in autoencoder.parameters())

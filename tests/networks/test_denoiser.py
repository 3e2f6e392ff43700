import copy

import pytest
import torch
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock
from torch.utils.data import default_collate

from monai_gen.diffusion.process import FlowProcess
from monai_gen.errors import UserError
from monai_gen.generation import Synthesizer
from monai_gen.inferers import Sampler
from monai_gen.networks import Codec, Denoiser, Guided
from monai_gen.networks.conditioners.masks import MaskConditioner
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.networks.tuning import mask_embedding
from monai_gen.networks.tuning.convolutions import TunedConv3d
from monai_gen.networks.tuning.fast import accelerate, cast_weights, freeze
from monai_gen.networks.tuning.mask_embedding import bit_planes
from tests.support import (
    SMALL_UNET,
    latent_items,
    randomized,
    relative_error,
    small_autoencoder,
    small_controlnet,
    small_denoiser,
    small_unet,
)

TIMES = torch.tensor([300.0, 800.0])


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("size", [(3, 3, 3), (9, 8, 7), (10, 12, 11)])
@pytest.mark.parametrize("options", [(3, 1, 1), (3, 2, 1), (3, 2, 0), (1, 1, 0), (4, 2, 1), (1, 1, 1)])
def test_tuned_convolution_has_the_stock_output_and_gradients(count, size, options):
    stock = torch.nn.Conv3d(5, 64, *options)
    tuned = accelerate(copy.deepcopy(stock))
    assert type(tuned) is TunedConv3d
    image = torch.randn(count, 5, *[length + 1 for length in size], requires_grad=True)
    results = []
    for layer in (tuned, stock):
        output = layer(image)
        results.append([output, *torch.autograd.grad(output.square().sum(), [image, *layer.parameters()])])
    assert max(relative_error(*pair) for pair in zip(*results, strict=True)) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(tuned(image), results[1][0]) < 0.02


@pytest.mark.parametrize(
    ("kind", "kernel", "stride", "size"),
    [
        (torch.nn.Conv3d, 3, 1, (2, 2, 2)),
        (torch.nn.Conv3d, 3, 1, (2, 6, 6)),
        (torch.nn.Conv3d, 3, 2, (6, 6, 1)),
        (torch.nn.Conv3d, 3, 2, (6, 1, 6)),
        (torch.nn.ConvTranspose3d, 4, 2, (6, 1, 6)),
    ],
)
def test_a_grid_thinner_than_the_kernel_gets_the_right_gradient_in_bf16(kind, kernel, stride, size):
    stock, image = kind(4, 4, kernel, stride, 1), torch.randn(2, 4, *size)
    tuned = accelerate(copy.deepcopy(stock))
    (expected,) = torch.autograd.grad(stock(image).square().sum(), stock.weight)
    for _ in range(5):
        with torch.autocast("cpu", torch.bfloat16):
            output = tuned(image)
        assert relative_error(torch.autograd.grad(output.float().square().sum(), tuned.weight)[0], expected) < 0.03


@torch.no_grad()
def test_a_frozen_upsampling_block_works_on_the_coarse_grid_and_follows_its_weights():
    stock = randomized(DiffusionUNetResnetBlock(3, 64, 8, out_channels=96, up=True))
    tuned = accelerate(copy.deepcopy(stock))
    freeze(tuned)
    inputs = torch.randn(2, 64, 5, 4, 3), torch.randn(2, 8)
    for _ in range(2):
        with torch.profiler.profile() as profile:
            assert relative_error(tuned(*inputs), stock(*inputs)) < 1e-5
        assert "aten::conv_transpose3d" in {event.name for event in profile.events()}
        for block in (tuned, stock):
            block.conv1.conv.weight[:, :, 0].neg_()


def test_a_float32_backward_pass_of_one_volume_stays_on_onednn():
    def slow_kernels(network):
        with torch.profiler.profile() as profile:
            network(torch.randn(1, 1, 16, 16, 16, requires_grad=True))[0].sum().backward()
        return sum("slow_conv3d" in event.name for event in profile.events())

    layers = torch.nn.Sequential(torch.nn.Conv3d(1, 8, 3, padding=1), torch.nn.Conv3d(8, 8, 3))
    assert slow_kernels(copy.deepcopy(layers)) and not slow_kernels(accelerate(layers))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_accelerated_networks_keep_their_keys_outputs_and_gradients(checkpointing):
    batch, image = default_collate(latent_items(2)), torch.randn(1, 1, 8, 12, 8)
    calls = [
        (
            small_unet(),
            lambda net: net(batch["image"], TIMES, class_labels=batch["modality"], spacing_tensor=batch["spacing"]),
        ),
        (small_autoencoder(), lambda net: net.reconstruct(image)),
        (small_autoencoder(maisi=True), lambda net: net.reconstruct(image)),
    ]
    for stock, call in calls:
        fast = accelerate(copy.deepcopy(stock), checkpointing=checkpointing)
        assert list(fast.state_dict()) == list(stock.state_dict())
        outputs = [call(network) for network in (fast, stock)]
        assert relative_error(*outputs) < 1e-4
        for output in outputs:
            output.square().sum().backward()
        for ours, theirs in zip(fast.parameters(), stock.parameters(), strict=True):
            if theirs.ndim > 1 and theirs.grad is not None and theirs.numel() > 4:
                assert relative_error(ours.grad, theirs.grad) < 1e-3


@pytest.mark.parametrize("tune", [True, False])
def test_a_denoiser_trains_its_callers_networks_and_leaves_them_stock(tune):
    unet, controlnet, batch = small_unet(), small_controlnet(), default_collate(latent_items(2))
    stock, conditioners = copy.deepcopy(controlnet), [*conditioners_for(unet), MaskConditioner()]
    reference = Denoiser(copy.deepcopy(unet), FlowProcess(), conditioners=conditioners, controlnet=copy.deepcopy(stock))
    denoiser = Denoiser(unet, FlowProcess(), conditioners=conditioners, controlnet=controlnet, tune=tune)
    assert [type(layer) for layer in controlnet.modules()] == [type(layer) for layer in stock.modules()]
    assert all(parameter.is_contiguous() for parameter in (*unet.parameters(), *controlnet.parameters()))
    assert any(type(layer) is TunedConv3d for layer in denoiser.modules()) == tune
    predictions = [network(batch["image"], TIMES, network.prepare(batch)) for network in (denoiser, reference)]
    assert relative_error(*predictions) < 1e-4
    predictions[0].square().sum().backward()
    assert controlnet.conv_in.conv.weight.grad.any()


def test_a_synthesizer_casts_weights_only_when_asked():
    for options, dtype in (({}, torch.float32), ({"cast": True}, torch.bfloat16)):
        denoiser = small_denoiser()
        Synthesizer(denoiser=denoiser, codec=Codec(), inferer=Sampler(), precision="bf16", **options)
        assert denoiser.unet.conv_in.conv.weight.dtype == dtype


def test_cast_weights_run_in_bf16_with_a_float32_output_layer():
    denoiser, batch = small_denoiser(control=True), default_collate(latent_items(2))
    expected = denoiser(batch["image"], TIMES, denoiser.prepare(batch))
    cast_weights(denoiser, torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        prediction = denoiser(batch["image"], TIMES, denoiser.prepare(batch))
    assert relative_error(prediction, expected) < 0.05
    assert (prediction != prediction.bfloat16()).float().mean() > 0.9


def test_bit_planes_start_with_the_least_significant_and_never_wrap():
    assert bit_planes(torch.full((1, 1, 1, 1, 1), 6), 4).flatten().tolist() == [0, 1, 1, 0]
    assert bit_planes(torch.full((1, 1, 1, 1, 1), 401), 9).flatten().tolist() == [1, 0, 0, 0, 1, 0, 0, 1, 1]
    with pytest.raises(UserError, match="256"):
        bit_planes(torch.full((1, 1, 1, 1, 1), 256), 8)


def test_a_mask_embedded_in_slabs_equals_the_stock_embedding(monkeypatch):
    monkeypatch.setattr(mask_embedding, "_SLAB_VOXELS", 1)
    stock, label = small_controlnet(), torch.randint(0, 255, (1, 1, 152, 8, 8), dtype=torch.uint8)
    planes = torch.cat([label // 2**bit % 2 for bit in range(8)], dim=1).float()
    with torch.no_grad():
        expected = stock.controlnet_cond_embedding(planes)
        assert relative_error(accelerate(stock).controlnet_cond_embedding(label), expected) < 1e-5
    gradients = []
    for checkpointing in (False, True):
        embedding = accelerate(stock, checkpointing=checkpointing).controlnet_cond_embedding
        gradients += torch.autograd.grad(embedding(label).square().sum(), embedding.conv_in.conv.weight)
    assert relative_error(*gradients) < 1e-4


def test_the_mask_is_embedded_once_for_all_steps():
    denoiser, batch, calls = small_denoiser(control=True), default_collate(latent_items(2)), []
    denoiser.controlnet.controlnet_cond_embedding.conv_in.register_forward_hook(lambda *_: calls.append(1))
    conditions = denoiser.prepare(batch)
    predictions = [denoiser(batch["image"], TIMES, conditions) for _ in range(3)]
    assert len(calls) == 1
    assert relative_error(predictions[-1], denoiser(batch["image"], TIMES, denoiser.inputs(batch))) < 1e-5


def test_guidance_extrapolates_from_the_null_and_zero_is_off():
    denoiser, batch = small_denoiser(control=True), default_collate(latent_items(2))

    def predict(batch, **guidance):
        return Guided(denoiser)(batch["image"], TIMES, Guided(denoiser).prepare(batch, guidance))

    conditional = predict(batch)
    for name, key in (("modality", "modality"), ("mask", "label")):
        null = predict(batch | {key: torch.zeros_like(batch[key])})
        assert relative_error(null, conditional) > 2e-4
        assert relative_error(predict(batch, **{name: 3}), null + 3 * (conditional - null)) < 1e-5
        assert torch.equal(predict(batch, **{name: 0}), conditional)


def test_dropout_nulls_only_the_chosen_samples():
    batch = default_collate(latent_items(2))
    inputs = small_denoiser(control=True, lesions={3: [1]}).inputs(
        batch, {"modality": [False, True], "mask": [True, False]}
    )
    assert inputs["class_labels"].tolist() == [1, 0] and batch["modality"].tolist() == [1, 1]
    assert torch.equal(inputs["control"][0], torch.where(batch["label"][0] == 3, 1, batch["label"][0]))
    assert torch.equal(inputs["control"][1], batch["label"][1])


def test_an_untrained_base_is_refused():
    with pytest.raises(UserError, match="untrained"):
        Denoiser(DiffusionModelUNetMaisi(**SMALL_UNET, out_channels=2), FlowProcess(), controlnet=small_controlnet())


def test_group_norm_is_exact_where_the_mean_is_large():
    volume = (torch.randn(2, 8, 24, 24, 24) + 30).contiguous(memory_format=torch.channels_last_3d)
    norm, pull = accelerate(torch.nn.GroupNorm(4, 8)), torch.randn_like(volume)
    outputs = norm(volume.requires_grad_()), torch.nn.functional.group_norm(volume.double(), 4)
    assert relative_error(*outputs) < 1e-5
    assert relative_error(*(torch.autograd.grad((output * pull).sum(), volume)[0] for output in outputs)) < 1e-5
    with torch.no_grad():
        assert relative_error(norm(volume), outputs[1]) < 1e-5


def test_a_frozen_unets_cast_kernels_follow_its_weights():
    denoiser, other, batch = (
        small_denoiser(control=True),
        small_denoiser(control=True),
        default_collate(latent_items(2)),
    )
    other.unet.load_state_dict(small_unet().state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        before = denoiser(batch["image"], TIMES, denoiser.inputs(batch))
        denoiser.load_state_dict(other.state_dict())
        after, expected = (network(batch["image"], TIMES, network.inputs(batch)) for network in (denoiser, other))
    assert torch.equal(after, expected) and not torch.equal(after, before)

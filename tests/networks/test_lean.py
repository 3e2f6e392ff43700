import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from monai_gen.networks.lean.attention import HEAD_WIDTH, attend_in_windows, rotated
from monai_gen.networks.lean.unet import LeanControlNet, LeanUNet

SMALL = {"in_channels": 3, "channels": [8, 16, 16], "num_res_blocks": 1}
EVERY_INPUT = {
    "with_conditioning": True,
    "cross_attention_dim": 5,
    "num_class_embeds": 4,
    "include_spacing_input": True,
    "include_top_region_index_input": True,
    "include_bottom_region_index_input": True,
}


def woken(network):
    """With random values in the layers that start at zero."""
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        if not parameter.any():
            parameter.data = 0.2 * torch.randn(parameter.shape, generator=generator)
    return network.requires_grad_(False)


def window_of(place, side, window, starts):
    return slice(None) if side <= window else slice(s := min(starts, key=lambda s: abs(s + 1.5 - place)), s + window)


@pytest.mark.parametrize("size", [(7, 3), (10, 4, 7)])
def test_each_token_attends_to_the_window_that_it_is_most_central_in(size):
    query, key, value = torch.randn(3, 2, *size, 2, HEAD_WIDTH).unbind()
    attended = attend_in_windows(query, key, value, 4)
    starts = {7: [0, 3], 10: [0, 3, 6]}
    for place in itertools.product(*map(range, size)):
        box = [window_of(at, side, 4, starts.get(side)) for at, side in zip(place, size, strict=True)]
        keys, values = (part[:, *box].flatten(1, -3) for part in (key, value))
        weights = (torch.einsum("bhc,bthc->bht", query[:, *place], keys) / HEAD_WIDTH**0.5).softmax(-1)
        torch.testing.assert_close(attended[:, *place], torch.einsum("bht,bthc->bhc", weights, values))


@pytest.mark.parametrize("dims", [2, 3])
def test_attention_sees_the_offset_along_each_axis_and_not_the_place(dims):
    query, key = (rotated(torch.randn(HEAD_WIDTH).expand(1, *[6] * dims, 1, -1), [6] * dims)[0] for _ in range(2))

    def score(start, axis, offset):
        end = [at + offset * (own == axis) for own, at in enumerate(start)]
        return float((query[*start] * key[*end]).sum())

    scores = [score([0] * dims, axis, 2) for axis in range(dims)]
    assert scores == pytest.approx([score([3, 1, 2][:dims], axis, 2) for axis in range(dims)], abs=1e-4)
    assert len({round(value, 3) for value in [*scores, score([0] * dims, 0, 0)]}) == dims + 1


def test_the_arithmetic_for_a_voxel_stays_bounded_on_large_latents():
    def per_voxel(side):
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            LeanUNet(3, 4, 4)(torch.empty(1, 4, side, side, side), torch.empty(1))
        return counter.get_total_flops() / side**3

    assert per_voxel(256) < 1.25 * per_voxel(40)


@pytest.mark.parametrize(
    ("level_strides", "size"), [(None, (8, 44)), (None, (4, 8, 44)), ([[2, 2, 1], [2, 2, 2]], (8, 4, 2))], ids=str
)
def test_every_input_changes_its_own_sample_alone(level_strides, size):
    network = woken(LeanUNet(len(size), out_channels=2, level_strides=level_strides, **SMALL, **EVERY_INPUT))
    inputs = {
        "x": torch.randn(2, 3, *size),
        "timesteps": torch.tensor([100.0, 900.0]),
        "context": torch.randn(2, 2, 5),
        "class_labels": torch.tensor([1, 2]),
        "spacing_tensor": torch.rand(2, 3),
        "top_region_index_tensor": torch.rand(2, 4),
        "bottom_region_index_tensor": torch.rand(2, 4),
    }
    assert network.accepts == {"concat", "residuals", *inputs} - {"x", "timesteps"}
    before = network(**inputs)
    assert before.shape == (2, 2, *size)
    for name, value in inputs.items():
        after = network(**inputs | {name: value[[0, 0]]})
        torch.testing.assert_close(after[0], before[0])
        assert (after[1] - before[1]).abs().max() > 1e-4, name


def test_a_missing_input_is_named():
    with pytest.raises(ValueError, match="read spacing_tensor"):
        LeanUNet(2, out_channels=2, include_spacing_input=True, **SMALL)(torch.zeros(1, 3, 4, 4), torch.zeros(1))


def test_a_new_controlnet_changes_nothing_and_a_trained_one_carries_the_mask():
    network = woken(LeanUNet(2, out_channels=2, **SMALL))
    controlnet = LeanControlNet(2, conditioning_embedding_num_channels=[4, 4], **SMALL)
    x, timesteps, masks = torch.randn(1, 3, 8, 8), torch.tensor([500.0]), torch.rand(2, 1, 8, 16, 16)

    def predicted(mask):
        return network(x, timesteps, *controlnet(x, timesteps, mask))

    torch.testing.assert_close(predicted(masks[0]), network(x, timesteps))
    woken(controlnet)
    assert (predicted(masks[0]) - predicted(masks[1])).abs().max() > 1e-4


@pytest.mark.slow
def test_it_compiles_as_one_graph_with_windows_and_a_context():
    network = woken(LeanUNet(2, out_channels=2, with_conditioning=True, cross_attention_dim=5, **SMALL))
    inputs = {"x": torch.randn(1, 3, 8, 140), "timesteps": torch.tensor([500.0]), "context": torch.randn(1, 2, 5)}
    torch.testing.assert_close(torch.compile(network, backend="eager", fullgraph=True)(**inputs), network(**inputs))

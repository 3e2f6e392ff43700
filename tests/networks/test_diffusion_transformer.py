"""The backbone dit, against diffusers' own transformer."""

import pytest
import torch

from monai_gen.errors import UserError
from monai_gen.networks import Architecture
from monai_gen.networks.adapters import add_lora, merged
from monai_gen.networks.tuning.fast import tuned
from monai_gen.weights.pretrained_dit import pretrained_transformer
from tests.backbones import save_dit
from tests.support import randomized, relative_error

TIMES = torch.tensor([120.5, 870.0])
CONDITIONS = {"num_class_embeds": 5, "include_spacing_input": True, "cross_attention_dim": 3}


def architecture(dims, **changes):
    arguments = {"spatial_dims": dims, "in_channels": 7, "out_channels": 4, "channels": [8]} | CONDITIONS | changes
    return Architecture(name="DiffusionTransformer", arguments=arguments)


def conditions():
    return {"class_labels": torch.tensor([1, 4]), "spacing_tensor": torch.rand(2, 3), "context": torch.randn(2, 2, 3)}


@pytest.mark.parametrize(("size", "axis"), [((8, 8), 2), ((12, 12), 2), ((8, 8, 3), 2), ((3, 4, 4), 0)])
def test_a_widened_pretrained_transformer_starts_with_its_own_prediction_on_each_slice(size, axis, tmp_path):
    stock = save_dit(tmp_path / "transformer")
    network = add_lora(pretrained_transformer(architecture(len(size), slice_axis=axis), tmp_path), 2)
    x, null = torch.randn(2, 7, *size), torch.full((2,), stock.config.num_embeds_ada_norm)
    slices = [x] if len(size) == 2 else x.unbind(2 + axis)
    expected = [stock(own[:, :4], TIMES, null).sample[:, :4] for own in slices]
    expected = expected[0] if len(size) == 2 else torch.stack(expected, 2 + axis)
    assert relative_error(network.train()(x, TIMES, **conditions()), expected) < 1e-5
    assert str(tmp_path) not in network.architecture.model_dump_json()


def test_lora_reaches_every_input_and_the_other_slices_and_merges_exactly(tmp_path):
    save_dit(tmp_path)
    network = add_lora(pretrained_transformer(architecture(3), tmp_path), 2)
    trained = {name: value for name, value in network.named_parameters() if value.requires_grad}
    assert {name for name in trained if "lora_" not in name} == {"patches.weight", "patches.bias"}
    for value in trained.values():
        value.data += 0.1 * torch.randn_like(value)
    x, inputs = torch.randn(2, 7, 4, 6, 3, requires_grad=True), conditions()
    output = network(x, TIMES, **inputs)
    assert relative_error(merged(network)(x, TIMES, **inputs), output) < 1e-5
    (gradient,) = torch.autograd.grad(output[0, ..., 0].square().sum(), x)
    assert gradient[0, 4:, ..., 2].any() and not gradient[1].any()
    for name, value in inputs.items():
        assert relative_error(network(x, TIMES, **inputs | {name: value.flip(0)}), output) > 1e-3


def test_activation_checkpointing_keeps_less_and_gives_the_same_gradients():
    network, x, inputs = randomized(architecture(3).build()), torch.randn(2, 7, 4, 6, 2), conditions()

    def gradients(checkpointing):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda own: kept.append(own.numel()) or own, lambda own: own):
            loss = tuned(network, checkpointing=checkpointing)(x, TIMES, **inputs).square().sum()
        return sum(kept), torch.autograd.grad(loss, list(network.parameters()))

    (whole, expected), (fewer, found) = gradients(False), gradients(True)
    assert fewer < whole / 3
    torch.testing.assert_close(found, expected)


def test_weights_that_do_not_fit_are_refused(tmp_path):
    save_dit(tmp_path / "dit")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.json").write_text('{"_class_name": "AutoencoderKL"}')
    for own, folder, message in (
        (architecture(2, out_channels=1), "dit", "latents of 4 channels, and this run's have 1"),
        (architecture(2), "absent", "absent', which is no folder"),
        (architecture(2), "other", "holds no diffusers DiTTransformer2DModel, but a AutoencoderKL"),
        (Architecture(name="DiffusionModelUNet"), "dit", "--backbone dit"),
    ):
        with pytest.raises(UserError, match=message):
            pretrained_transformer(own, tmp_path / folder)

"""MONAI's amp arguments decide the precision, or are refused."""

import pytest
import torch

from monai_gen.engines import AutoencoderEvaluator, AutoencoderTrainer
from monai_gen.errors import UserError
from tests.support import small_autoencoder


def dtypes_in_forward(**options):
    network, batches, seen = small_autoencoder(spatial_dims=2), [{"image": torch.rand(1, 1, 8, 8)}], []
    network.post_quant_conv.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    optimizer = torch.optim.SGD(network.parameters(), 0.0)
    AutoencoderTrainer(
        autoencoder=network, optimizer=optimizer, train_data_loader=batches, max_steps=1, device="cpu", **options
    ).run()
    AutoencoderEvaluator(network=network, val_data_loader=batches, device="cpu", **options).run()
    return seen


@pytest.mark.parametrize("native", [False, True])
def test_amp_sets_the_precision_on_any_hardware(monkeypatch, native):
    monkeypatch.setattr("monai_gen.utils.devices._has_native_bf16", lambda _: native)
    assert dtypes_in_forward(amp=False) == [torch.float32] * 2
    assert dtypes_in_forward(amp=True) == [torch.bfloat16] * 2
    assert dtypes_in_forward(amp=True, amp_kwargs={"dtype": torch.float16}) == [torch.float16] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"amp": True, "precision": "fp32"},
        {"amp": False, "precision": "bf16"},
        {"amp": True, "amp_kwargs": {"cache_enabled": False}},
        {"amp_kwargs": {"dtype": torch.float16}},
    ],
)
def test_what_cannot_be_followed_is_refused(options):
    with pytest.raises(UserError, match="amp"):
        dtypes_in_forward(**options)

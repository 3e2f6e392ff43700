"""Folded upsampling."""

import pytest
import torch
from monai.apps.generation.maisi.networks.autoencoderkl_maisi import AutoencoderKlMaisi
from monai.networks.nets import AutoencoderKL
from torch.utils.flop_counter import FlopCounterMode

from monai_gen.inferers import StreamingDecoder
from monai_gen.inferers.streaming import upsampling
from tests.support import randomized, relative_error


def wide_autoencoder(maisi):
    common = {"spatial_dims": 3, "in_channels": 1, "out_channels": 1, "latent_channels": 2, "num_res_blocks": (1, 1)}
    common |= {"attention_levels": (False, False), "with_encoder_nonlocal_attn": False, "norm_num_groups": 2}
    if maisi:
        return randomized(AutoencoderKlMaisi(num_channels=(4, 64), num_splits=1, **common))
    return randomized(AutoencoderKL(channels=(4, 64), with_decoder_nonlocal_attn=False, **common))


@pytest.mark.parametrize("maisi", [True, False], ids=["trilinear", "nearest"])
@torch.no_grad()
def test_folding_equals_stock_monai_with_a_quarter_of_that_layers_arithmetic(maisi, tmp_path, monkeypatch):
    network = wide_autoencoder(maisi)
    monkeypatch.setattr(upsampling, "_TAP_VALUES", 3 * 4 * 3 * 9 * 64)  # Three planes at a time.
    for shape, limit in (((5, 4, 3), 1), ((5, 4, 3), 1e-6), ((2, 1, 2), 1)):
        latent, decoder = torch.randn(1, 2, *shape), StreamingDecoder(precision="fp32", memory_limit_gb=limit)
        decoder.scratch_dir = tmp_path
        assert relative_error(decoder(latent, network), network.decode(latent)) < 1e-5

    def flops():
        with FlopCounterMode(display=False) as counter:
            StreamingDecoder(precision="fp32")(torch.randn(1, 2, 5, 4, 3), network)
        return counter.get_total_flops()

    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # The counter does not know oneDNN's.
    folded = flops()
    monkeypatch.setattr(upsampling, "_MIN_CHANNELS", 65)
    assert flops() - folded == 0.75 * 2 * 27 * 64 * 64 * (10 * 8 * 6)

"""Compression that differs by axis."""

import copy

import pytest
import torch

from monai_gen.errors import UserError
from monai_gen.inferers import StreamingDecoder, StreamingEncoder
from monai_gen.networks import Architecture, Codec
from monai_gen.networks.architecture import with_compression
from monai_gen.networks.by_axis import ByAxisControlNet
from monai_gen.networks.tuning import mask_embedding
from monai_gen.networks.tuning.fast import tuned
from tests.support import SMALL_UNET, randomized, relative_error

STOCK = Architecture(
    name="AutoencoderKL",
    arguments={
        "spatial_dims": 3, "in_channels": 2, "out_channels": 2, "latent_channels": 3, "channels": [4, 8, 8],
        "num_res_blocks": 1, "norm_num_groups": 2, "attention_levels": [False] * 3,
        "with_encoder_nonlocal_attn": False, "with_decoder_nonlocal_attn": False,
    },
)  # fmt: skip


@pytest.mark.parametrize("factors", [(4, 4, 2), (1, 4, 4), (4, 2, 1)])
def test_each_axis_has_its_own_factor_whole_and_streamed(factors, log):
    network = randomized(with_compression(STOCK, factors).build())
    streamed = {"encoder": StreamingEncoder(precision="fp32"), "decoder": StreamingDecoder(precision="fp32")}
    whole, codec, image = Codec(network), Codec(network, **streamed), torch.rand(1, 2, 16, 12, 8)
    latent = whole.encode(image)[0]
    assert codec.factor == network.architecture.factor == factors and network.architecture.stride == 4
    assert latent.shape == (1, 3, 16 // factors[0], 12 // factors[1], 8 // factors[2])
    assert relative_error(codec.encode(image)[0], latent) < 1e-4
    assert relative_error(codec.decode(latent), whole.decode(latent)) < 1e-4 and "cannot be streamed" not in log.text
    assert whole.decode(latent).shape == image.shape and torch.equal(network.unfolded(network.folded(image)), image)


def test_folding_is_pytorchs_pixel_unshuffle_within_slices():
    image = torch.rand(1, 2, 8, 8, 4)
    expected = torch.pixel_unshuffle(image.movedim(-1, 1).contiguous(), 2).movedim(1, -1)
    assert torch.equal(with_compression(STOCK, (4, 4, 2)).build().folded(image), expected)


def test_equal_factors_leave_the_network_stock_and_wrong_ones_are_refused():
    assert with_compression(STOCK, (4, 4, 4)) == STOCK
    for factors in ((4, 4, 3), (2, 2, 1), (8, 8, 4)):
        with pytest.raises(UserError, match="powers of two, the highest 4"):
            with_compression(STOCK, factors)


@pytest.mark.parametrize("factors", [(4, 4, 2), (1, 4, 4)])
def test_the_masks_embedding_fits_the_latent_also_in_slabs(factors, monkeypatch):
    sizes = {"conditioning_embedding_in_channels": 8, "conditioning_embedding_num_channels": (4, 4, 8)}
    stock = randomized(ByAxisControlNet(factor=factors, **SMALL_UNET | sizes)).controlnet_cond_embedding
    fast, label = tuned(copy.deepcopy(stock)), torch.randint(0, 200, (1, 1, 80, 8, 8), dtype=torch.uint8)
    expected, found = stock(mask_embedding.bit_planes(label, 8)), fast(label)
    assert expected.shape[2:] == (80 // factors[0], 8 // factors[1], 8 // factors[2])
    for output in (expected, found):
        output.square().sum().backward()
    assert all(
        relative_error(a.grad, b.grad) < 1e-3 for a, b in zip(fast.parameters(), stock.parameters(), strict=True)
    )
    monkeypatch.setattr(mask_embedding, "_SLAB_VOXELS", 1)
    with torch.no_grad():
        assert relative_error(fast(label), expected) < 1e-4

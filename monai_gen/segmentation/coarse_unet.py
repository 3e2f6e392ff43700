"""A segmentation network that trains in a minute on a CPU."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from monai.networks.layers import Conv
from monai.networks.utils import pixelshuffle
from torch import Tensor, nn

# Added to the background's score, so that the first steps need not learn that labels are rare.
_BACKGROUND_LEAD = 3.0


def _activated(x: Tensor) -> Tensor:
    """Each voxel is normalised by itself, so that scores do not depend on the size of the window."""
    return F.relu(F.layer_norm(x.movedim(1, -1), x.shape[1:2])).movedim(-1, 1)


class _Residual(nn.Module):
    def __init__(self, spatial_dims: int, width: int) -> None:
        super().__init__()
        self.convolution = Conv[Conv.CONV, spatial_dims](width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.convolution(_activated(x))


class CoarseUNet(nn.Module):
    """A U-Net whose finest level has half the image's resolution. Its last layer still scores every voxel.

    Args:
        channels: the width of each level. An image's sides must be multiples of ``2 ** len(channels)``.
        depth: the convolutions of each level on the way down. The way up has half as many.
    """

    def __init__(
        self,
        *,
        out_channels: int,
        in_channels: int = 1,
        spatial_dims: int = 3,
        channels: Sequence[int] = (24, 32, 64),
        depth: int = 2,
    ) -> None:
        super().__init__()
        convolution, transposed = Conv[Conv.CONV, spatial_dims], Conv[Conv.CONVTRANS, spatial_dims]

        def level(width: int, count: int) -> nn.Sequential:
            return nn.Sequential(*(_Residual(spatial_dims, width) for _ in range(count)))

        self.stem = convolution(in_channels, channels[0], 4, stride=2, padding=1)
        self.encoders = nn.ModuleList(level(width, depth) for width in channels)
        self.downs = nn.ModuleList(convolution(fine, coarse, 2, stride=2) for fine, coarse in pairwise(channels))
        self.ups = nn.ModuleList(transposed(coarse, fine, 2, stride=2) for fine, coarse in pairwise(channels))
        self.decoders = nn.ModuleList(level(width, depth // 2) for width in channels[:-1])
        # A transposed convolution whose kernels overlap, in a form that is faster for few classes.
        self.head = convolution(channels[0], out_channels * 2**spatial_dims, 2, padding=1)
        self.head.bias.data[: 2**spatial_dims] += _BACKGROUND_LEAD

    def forward(self, image: Tensor) -> Tensor:
        # From one channel, a convolution would not give channels last, which is the faster layout.
        x = self.stem(4 * image - 2).movedim(1, -1).contiguous().movedim(-1, 1)
        x, skipped = self.encoders[0](x), []
        for down, encoder in zip(self.downs, self.encoders[1:], strict=True):
            skipped.append(x)
            x = encoder(down(_activated(x)))
        for up, decoder in zip(self.ups[::-1], self.decoders[::-1], strict=True):
            x = decoder(skipped.pop() + up(_activated(x)))
        dims = image.ndim - 2
        return pixelshuffle(self.head(_activated(x)), dims, 2)[(slice(None),) * 2 + (slice(1, -1),) * dims]

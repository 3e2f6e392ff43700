"""Terms of the autoencoder's objective. Images are (B, C, X, Y, Z), or (B, C, X, Y)."""

import torch
from torch import Tensor, nn

from monai_gen.losses.masked import masked_mean


def kl_divergence(mean: Tensor, deviation: Tensor, valid: Tensor | None = None) -> Tensor:
    """KL(N(mean, deviation) || N(0, 1)), averaged over latent elements."""
    mean, deviation = mean.float(), deviation.float()
    return masked_mean(0.5 * (mean.square() + deviation.square() - 1) - deviation.log(), valid)


def opposite_means(predicted: Tensor, wanted: Tensor) -> Tensor:
    """What the squared difference of two means has beyond that of their amplitudes."""
    return 4 * (-predicted * wanted).relu()


class SpectralLoss(nn.Module):
    """The mean squared difference of Fourier amplitudes, which penalises blur.

    It equals MONAI's ``JukeboxLoss`` on one channel, but its gradient is finite where an amplitude is zero.

    Args:
        correlated_only: give 0 for a channel that does not correlate positively with its target, and mind the sign of
            its mean. An image and its negative have the same amplitudes, and a heavy weight would hold a new network
            at the negative.
    """

    def __init__(self, *, correlated_only: bool = False) -> None:
        super().__init__()
        self.correlated_only = correlated_only

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        axes = tuple(range(2, target.ndim))
        predicted, wanted = (torch.fft.fftn(x.float(), dim=axes, norm="ortho").abs() for x in (prediction, target))
        errors = (predicted - wanted).square().mean(axes)
        if not self.correlated_only:
            return errors.mean(1)
        prediction, level = prediction.float(), target.float().mean(axes, keepdim=True)
        errors = errors + opposite_means(prediction.mean(axes), level.flatten(1))
        return (errors * ((prediction * (target - level)).mean(axes) > 0)).mean(1)

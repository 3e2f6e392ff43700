"""Terms of the autoencoder's objective. Images are (B, C, X, Y, Z), or (B, C, X, Y)."""

from pathlib import Path

import torch
import torch.nn.functional as F
from monai.networks.nets import ResNetFeatures
from torch import Tensor, nn

from monai_gen.errors import UserError, brief
from monai_gen.losses.masked import masked_mean


def kl_divergence(mean: Tensor, deviation: Tensor, valid: Tensor | None = None) -> Tensor:
    """KL(N(mean, deviation) || N(0, 1)), averaged over latent elements."""
    mean, deviation = mean.float(), deviation.float()
    return masked_mean(0.5 * (mean.square() + deviation.square() - 1) - deviation.log(), valid)


class SpectralLoss(nn.Module):
    """The mean squared difference of Fourier amplitudes, which penalises blur.

    It equals MONAI's ``JukeboxLoss`` on one channel, but its gradient is finite where an amplitude is zero.

    Args:
        correlated_only: give 0 for a prediction that does not correlate positively with its target. An image and its
            negative have the same amplitudes, and a heavy weight would hold a new network at the negative.
    """

    def __init__(self, *, correlated_only: bool = False) -> None:
        super().__init__()
        self.correlated_only = correlated_only

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        axes = tuple(range(2, target.ndim))
        predicted, wanted = (torch.fft.fftn(x.float(), dim=axes, norm="ortho").abs() for x in (prediction, target))
        loss = masked_mean((predicted - wanted).square())
        if not self.correlated_only:
            return loss
        return loss * (masked_mean(prediction * (target - target.mean(axes, keepdim=True))) > 0)


def feature_distance(first: Tensor, second: Tensor) -> Tensor:
    """The mean squared distance between two feature maps, after each place's vector is scaled to unit length."""
    a, b = (F.normalize(features.float(), dim=1, eps=1e-6) for features in (first, second))
    return masked_mean((a - b).square().sum(1, True))


class FeatureLoss(nn.Module):
    """A perceptual loss: the squared distance between unit-length features of a frozen network.

    Args:
        network: maps a one-channel volume, standardised by the target's mean and deviation, to a list of feature maps.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.eval().requires_grad_(False)

    @classmethod
    def from_medicalnet(cls, weights: Path | None, model_name: str = "resnet10") -> "FeatureLoss | None":
        """The loss on a MedicalNet ResNet in a local file, with no download. No file gives no loss."""
        if weights is None:
            return None
        network = ResNetFeatures(model_name, pretrained=False, spatial_dims=3, in_channels=1)
        try:
            content = torch.load(weights, map_location="cpu", weights_only=True)
            state = {key.removeprefix("module."): value for key, value in content.get("state_dict", content).items()}
            network.load_state_dict(state)
        except Exception as error:
            cause = brief(str(error).splitlines(), limit=2)[:300]
            raise UserError(f"perceptual_weights, {weights}, is not a MedicalNet {model_name}: {cause}") from error
        return cls(network)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(target.float(), dim=tuple(range(2, target.ndim)), keepdim=True)
        self.network.eval()
        predicted, wanted = (
            self.network(((x - mean) / (deviation + 1e-3)).flatten(0, 1)[:, None]) for x in (prediction, target)
        )
        distances = [feature_distance(*pair) for pair in zip(predicted, wanted, strict=True)]
        return torch.stack(distances).mean(0).view(len(target), -1).mean(1)

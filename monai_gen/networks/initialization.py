"""Starting weights."""

import torch
from torch import nn

from monai_gen.errors import UserError

Convolution = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d

_INITIAL_LOG_VARIANCE = -8.0


@torch.no_grad()
def open_bottleneck(autoencoder: nn.Module) -> None:
    """Start a KL autoencoder with a narrow posterior and a well-conditioned path through every latent channel.

    MONAI's start has a posterior deviation of 1, which drowns the signal and leaves channels unused for a long time.
    """
    layers = dict(autoencoder.named_parameters())
    layers["quant_conv_log_sigma.conv.weight"].zero_()
    layers["quant_conv_log_sigma.conv.bias"].fill_(_INITIAL_LOG_VARIANCE)
    for name in ("quant_conv_mu", "post_quant_conv"):
        nn.init.dirac_(layers[f"{name}.conv.weight"])
    for norm in autoencoder.modules():
        if isinstance(norm, nn.GroupNorm) and norm.eps > 1:
            norm.weight.fill_(norm.eps**0.5)  # So that the layer starts with a gain of about 1.
    last_convolution(autoencoder.get_submodule("decoder")).weight.mul_(0.1)


@torch.no_grad()
def copy_matching_weights(source: nn.Module, destination: nn.Module) -> None:
    """Copy the tensors that have the same name and shape, as a new ControlNet takes its U-Net's."""
    available = source.state_dict()
    for name, tensor in destination.state_dict().items():
        if name in available and available[name].shape == tensor.shape:
            tensor.copy_(available[name])


def last_convolution(network: nn.Module) -> Convolution:
    return [module for module in network.modules() if isinstance(module, Convolution)][-1]


def require_trained(unet: nn.Module) -> None:
    layers = [module for module in unet.modules() if isinstance(module, Convolution | nn.Linear)]
    if layers and not layers[-1].weight.any():
        raise UserError(
            "The U-Net is untrained: its output layer is zero, so a ControlNet would get no gradient. "
            "Run the diffusion stage first."
        )

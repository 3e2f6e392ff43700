"""The radial power spectrum, in which blur and added grain both show."""

import torch
from torch import Tensor

# The upper edge of each band, in cycles per voxel.
BAND_EDGES = torch.linspace(0.05, 0.5, 10)
_FINE_BANDS = BAND_EDGES > 0.26
_LARGEST_SIDE = 160


def radial_spectrum(image: Tensor, *, spatial_dims: int = 3) -> Tensor:
    """The mean power in each band, in dB, of the middle of an (X, Y, Z) image scaled to unit variance.

    With ``spatial_dims=2``, it is the mean over the slices along Z.
    """
    for axis, size in enumerate(image.shape):
        image = image.narrow(axis, max(size - _LARGEST_SIDE, 0) // 2, min(size, _LARGEST_SIDE))
    image = image.float().cpu()
    # Without a window, the jump between opposite faces would leak into every band.
    shape = (*image.shape[:2], image.shape[2] if spatial_dims == 3 else 1)
    window = torch.einsum("x,y,z->xyz", *(torch.hann_window(size + 2, periodic=False)[1:-1] for size in shape))
    standard = (image - image.mean()) / image.std().clamp(min=1e-12)
    power = torch.fft.fftn(standard * window, dim=list(range(spatial_dims))).abs().square() / window.square().sum()
    power = power if spatial_dims == 3 else power.mean(2, keepdim=True)
    radius = torch.stack(torch.meshgrid([torch.fft.fftfreq(size) for size in shape], indexing="ij")).norm(dim=0)
    bands, count = torch.bucketize(radius.flatten(), BAND_EDGES), len(BAND_EDGES)
    totals, sizes = (torch.bincount(bands, weights, count)[:count] for weights in (power.flatten(), None))
    return 10 * (totals / sizes).clamp(min=1e-12).log10()


def fine_detail(spectra: Tensor) -> Tensor:
    """The mean level of the bands above 0.25 cycles per voxel, over the last axis."""
    return spectra[..., _FINE_BANDS].nanmean(-1)

"""The radial power spectrum, in which blur and added grain both show."""

import torch
from torch import Tensor

# The upper edge of each band, in cycles per voxel.
BAND_EDGES = torch.linspace(0.05, 0.5, 10)
_FINE_BANDS = BAND_EDGES > 0.26
_LARGEST_SIDE = 160


def radial_spectrum(image: Tensor) -> Tensor:
    """The mean power in each band, in dB, of the middle of an (X, Y, Z) image scaled to unit variance."""
    for axis, size in enumerate(image.shape):
        image = image.narrow(axis, max(size - _LARGEST_SIDE, 0) // 2, min(size, _LARGEST_SIDE))
    image = image.float().cpu()
    # Without a window, the jump between opposite faces would leak into every band.
    window = torch.einsum("x,y,z->xyz", *(torch.hann_window(size + 2, periodic=False)[1:-1] for size in image.shape))
    standard = (image - image.mean()) / image.std().clamp(min=1e-12)
    power = torch.fft.fftn(standard * window).abs().square() / window.square().sum()
    radius = torch.stack(torch.meshgrid([torch.fft.fftfreq(size) for size in image.shape], indexing="ij")).norm(dim=0)
    bands, count = torch.bucketize(radius.flatten(), BAND_EDGES), len(BAND_EDGES)
    totals, sizes = (torch.bincount(bands, weights, count)[:count] for weights in (power.flatten(), None))
    return 10 * (totals / sizes).clamp(min=1e-12).log10()


def fine_detail(spectra: Tensor) -> Tensor:
    """The mean level of the bands above 0.25 cycles per voxel, over the last axis."""
    return spectra[..., _FINE_BANDS].nanmean(-1)

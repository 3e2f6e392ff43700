"""Real scans through the model's autoencoder."""

import numpy as np
import torch
from torch import Tensor

from monai_gen.data.volume import Volume, crop_to
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.evaluation.scans import Scan
from monai_gen.networks import Codec
from monai_gen.weights import ModelFolder


def weights_of(model: ModelFolder) -> str:
    """A checksum of all that decides a reconstruction. A distilled decoder has its teacher's ``identity``."""
    stored = model.stored("autoencoder")
    return stored.identity if model.manifest.pretrained_autoencoder else stored.sha256


def on_working_grid(scan: Scan, grid: WorkingGrid) -> Scan:
    if not grid.spacing:
        return scan
    image = grid.working(_volume(scan.channels, scan))
    label = None if scan.label is None else grid.working_label(_volume(scan.label[None], scan)).array[0]
    return Scan(torch.from_numpy(image.array), None if label is None else torch.from_numpy(label), image.spacing)


def reconstruction(scan: Scan, codec: Codec) -> Tensor:
    """(C, X, Y, Z), of a scan on the working grid."""
    latent = codec.normalize(codec.encode(scan.channels[None])[0])
    return crop_to(codec.decode(latent)[0], scan.image.shape).float().cpu()


def reconstruction_on_own_grid(scan: Scan, codec: Codec, grid: WorkingGrid) -> Tensor:
    """Back from the working grid, as a sample comes."""
    image = reconstruction(on_working_grid(scan, grid), codec)
    return torch.from_numpy(grid.restored(image.numpy(), _volume(scan.channels, scan)).array) if grid.spacing else image


def _volume(array: Tensor, scan: Scan) -> Volume:
    return Volume(array.numpy(), np.diag([*scan.spacing, 1.0]))

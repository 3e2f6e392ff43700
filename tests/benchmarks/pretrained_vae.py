"""What a pretrained autoencoder loses of the middle slices of some scans, each given as MODALITY=FILE.

python -m tests.benchmarks.pretrained_vae ct=ct.nii.gz mri=t1.nii.gz [--source NAME] [--picture FILE.png]
"""

import argparse

import PIL.Image
import torch

from monai_gen.data import read_image
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.volume import crop_to, pad_to
from monai_gen.metrics.fidelity import psnr, ssim
from monai_gen.networks import Codec
from monai_gen.weights import pretrained_autoencoder

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="+")
    parser.add_argument("--source", default="stabilityai/sd-vae-ft-mse")
    parser.add_argument("--picture", help="Shows each slice above its reconstruction.")
    options = parser.parse_args()
    codec, rule, pairs = Codec(pretrained_autoencoder(options.source, slice_axis=2)), IntensityRule(), []
    for modality, _, path in (scan.partition("=") for scan in options.scans):
        scan = rule.normalize(read_image(path).to_ras().array, modality)
        real = torch.from_numpy(scan[..., [scan.shape[-1] // 2]])
        decoded = crop_to(codec.decode(codec.encode(real[None])[0])[0], real.shape[1:])
        decoded = torch.from_numpy(rule.clip(decoded.numpy(), modality))
        scores = psnr(decoded[None], real[None]).item(), ssim(decoded[None], real[None], spatial_dims=2).item()
        error = (decoded - real).abs().mean()
        print(f"{path}: {list(real.shape[1:3])}, PSNR {scores[0]:.1f} dB, SSIM {scores[1]:.3f}, mean error {error:.4f}")
        pairs.append(torch.stack([real, decoded])[:, 0])
    if options.picture:
        size = [max(pair.shape[axis] for pair in pairs) for axis in (1, 2, 3)]
        columns = [pad_to(pair, size, repeat_edge=False)[..., 0].mT.flip(1).flatten(0, 1) for pair in pairs]
        PIL.Image.fromarray((torch.cat(columns, dim=1).clip(0, 1) * 255).byte().numpy()).save(options.picture)

"""The small 2D U-Net that every arm of the lesion benchmark trains, with one augmentation and one number of steps."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from monai_gen.engines.muon import Muon

BATCH, PATCH = 12, 64


def block(before, after, kernel=3, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, kernel, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True))


class SmallUNet(nn.Module):
    """It works at half the resolution, and its last layer gives each pixel's four children."""

    def __init__(self, channels, classes):
        super().__init__()
        steps = ((channels, 16), (16, 32), (32, 48))
        self.down = nn.ModuleList(nn.Sequential(block(a, b, 4 if a < 16 else 3, 2), block(b, b)) for a, b in steps)
        self.narrow = nn.ModuleList([nn.Conv2d(48, 32, 1), nn.Conv2d(32, 16, 1)])
        self.up = nn.ModuleList([block(32, 32), block(16, 16)])
        self.head = nn.Sequential(nn.Conv2d(16, 4 * classes, 1), nn.PixelShuffle(2))

    def forward(self, x):
        skips = [x := level(x) for level in self.down][:-1]
        for narrow, level in zip(self.narrow, self.up, strict=True):
            x = level(F.interpolate(narrow(x), scale_factor=2) + skips.pop())
        return self.head(x).contiguous()


def standardised(image):
    """The (Z, C, X, Y) slices of a scan, scaled by their middle, and with the distance from it as a last channel."""
    x = torch.as_tensor(np.asarray(image, np.float32))
    radius = torch.hypot(*torch.meshgrid([torch.linspace(-1, 1, size) for size in x.shape[1:3]], indexing="ij"))
    middle = x[:, radius < 0.4].flatten(1)[..., None, None]
    x = ((x - middle.mean(1, keepdim=True)) / middle.std(1, keepdim=True)).clamp(-5, 5)
    return torch.cat([x, 4 * radius[None, ..., None].expand(x[:1].shape) - 2]).permute(3, 0, 1, 2)


class Slices:
    """Those of (image, label) pairs. All lesion labels become the last class."""

    def __init__(self, pairs, lesions):
        self.images, self.labels, self.lesion = [], [], min(lesions)
        for image, label in pairs:
            self.images += standardised(image).half()
            self.labels += torch.as_tensor(np.minimum(label, self.lesion).astype(np.uint8)).permute(2, 0, 1)
        self.ill = [n for n, label in enumerate(self.labels) if (label == self.lesion).any()]

    def draw(self, rng, on_lesion):
        """A slice, its labels, and a point from -1 to 1 for the middle of a patch."""
        n = self.ill[rng.integers(len(self.ill))] if on_lesion else rng.integers(len(self.images))
        label = self.labels[n].numpy()
        points = np.argwhere(label >= (self.lesion if on_lesion else 1))
        anywhere = not len(points) or (not on_lesion and rng.random() < 0.4)
        point = rng.uniform(0.15, 0.85, 2) * label.shape if anywhere else points[rng.integers(len(points))]
        return self.images[n], self.labels[n], (2 * (point + rng.uniform(-12, 12, 2)) / label.shape - 1)[::-1].copy()


def batch(sets, rng):
    """Each set gives as many patches, and a third of them lie on a lesion."""
    images, labels, points = zip(*(sets[n % len(sets)].draw(rng, n % 3 == 0) for n in range(BATCH)), strict=True)
    images, labels = torch.stack(images).float(), torch.stack(labels)[:, None].float()

    def uniform(low, high, *shape):
        return torch.as_tensor(rng.uniform(low, high, (BATCH, *shape)), dtype=torch.float32)

    angle = uniform(-math.pi, math.pi)
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    scale = uniform(-0.25, 0.25, 2, 1).exp() * PATCH / images.shape[-1]
    matrix = torch.cat([scale * turn, torch.as_tensor(np.array(points), dtype=torch.float32)[..., None]], 2)
    grid = F.affine_grid(matrix, [BATCH, 1, PATCH, PATCH], align_corners=False)
    x = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    y = F.grid_sample(labels, grid, "nearest", "border", align_corners=False)[:, 0].long()
    x = x * uniform(-0.3, 0.3, x.shape[1], 1, 1).exp() + uniform(-0.5, 0.5, x.shape[1], 1, 1)
    return x + uniform(-0.1, 0.1, 1, 1, 1).clamp(min=0) * torch.randn_like(x), y


def train(sets, steps, seed):
    torch.manual_seed(seed)
    rng, classes = np.random.default_rng(seed), sets[0].lesion + 1
    network = SmallUNet(len(sets[0].images[0]), classes).to(memory_format=torch.channels_last)
    optimizer = Muon(network.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 20, 1, 1.5 * (1 - n / steps)))
    for _ in range(steps):
        x, y = batch(sets, rng)
        logs = network(x.contiguous(memory_format=torch.channels_last)).log_softmax(1)
        found, true = logs[:, 1:].exp(), y[:, None] == torch.arange(1, classes)[:, None, None]
        loss = F.nll_loss(logs, y) - (2 * (found * true).sum((0, 2, 3)) / ((found + true).sum((0, 2, 3)) + 1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return network.eval()


@torch.no_grad()
def lesion_dice(network, pairs, lesions):
    """For each scan that has a lesion."""
    scores = []
    for image, label in pairs:
        if (true := np.isin(label, lesions)).any():
            found = (network(standardised(image)).argmax(1) == min(lesions)).permute(1, 2, 0).numpy()
            scores.append(float(2 * (found & true).sum() / (found.sum() + true.sum())))
    return scores

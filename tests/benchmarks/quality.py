"""Scores a pipeline run's samples against the real scans of their held-out masks.

python -m tests.benchmarks.quality OUTPUT_DIR --data DATA [--segmenter FILE]
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.networks import one_hot
from monai.networks.nets import UNet

from monai_gen.data import read_data_list, read_image, read_label
from monai_gen.data.volume import crop_to, pad_to, round_up
from monai_gen.devices import autocast

CPU = torch.device("cpu")
PATCH = (32, 48, 32)


def load(image, label):
    return torch.from_numpy(read_image(image).to_ras().array), torch.from_numpy(read_label(label).to_ras().array)


def z_score(image):
    return (image - image.mean()) / image.std()


def sharpness(images, distance):
    """The mean absolute difference between voxels this far apart, along each axis of z-scored images."""
    volumes = [z_score(image)[0].movedim(axis, 0) for image in images for axis in range(3)]
    return float(np.mean([(volume[distance:] - volume[:-distance]).abs().mean() for volume in volumes]))


def train_segmenter(network, pairs, steps=1000):
    rng = np.random.default_rng(0)
    pairs = [(pad_to(z_score(image), PATCH), pad_to(label, PATCH)) for image, label in pairs]
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps, pct_start=0.1)
    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    for _ in range(steps):
        patches = []
        for pair in (pairs[index] for index in rng.integers(len(pairs), size=4)):
            x, y, z = rng.integers(np.subtract(pair[0].shape[1:], PATCH) + 1)
            patches.append([crop_to(volume[:, x:, y:, z:], PATCH) for volume in pair])
        images, labels = map(torch.stack, zip(*patches, strict=True))
        with autocast("auto", CPU):
            logits = network(images)
        optimizer.zero_grad()
        loss(logits.float(), labels).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def dice(network, pairs, classes):
    """Each pair's mean over the foreground labels."""
    scores = []
    for image, label in pairs:
        logits = crop_to(network(pad_to(z_score(image), round_up(image.shape[1:], 4))[None]), image.shape[1:])
        scores.append(compute_dice(one_hot(logits.argmax(1, True), classes), one_hot(label[None], classes), False))
    return torch.cat(scores).nanmean(1).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--samples", type=Path, nargs="*", help="default: OUTPUT_DIR/samples")
    parser.add_argument("--segmenter", type=Path, help="where to keep the segmenter between runs")
    options = parser.parse_args()
    cases = {case.name: case for case in read_data_list(options.data).cases}
    split = json.loads((options.output_dir / "records/data.json").read_text())["cases"]
    # Given as masks, a list's cases are named after their label files.
    by_label = {case.label: case for case in cases.values()}
    aliases = {mask.name: by_label[mask.label] for mask in read_data_list(options.data, masks_only=True).cases} | cases
    network = None

    for folder in options.samples or [options.output_dir / "samples"]:
        index = json.loads((folder / "dataset.json").read_text())
        records = [record for record in index["training"] if split[aliases[record["case"]].name][0] == "validation"]
        fake = [load(folder / record["image"], folder / record["label"]) for record in records]
        real = [load(aliases[record["case"]].images[0], aliases[record["case"]].label) for record in records]
        print(f"{folder}: {len(records)} samples from held-out masks")
        for distance in (1, 2, 4):
            values = [sharpness([image for image, _ in pairs], distance) for pairs in (fake, real)]
            print(f"  sharpness at {distance}: {values[0]:.3f} / {values[1]:.3f} = {values[0] / values[1]:.3f}")
        if index["modality"]["0"] == "CT":
            for name, pairs in (("synthetic", fake), ("real", real)):
                medians = [round(float(image[label > 0].median())) for image, label in pairs]
                shares = [round(float((image > -500).float().mean()), 2) for image, _ in pairs]
                print(f"  {name}: median HU in the mask {medians}; share above -500 HU {shares}")
            continue
        classes = max(map(int, index["labels"])) + 1
        if network is None:
            torch.manual_seed(0)
            network = UNet(3, 1, classes, (16, 32, 64), (2, 2), num_res_units=2).to(
                memory_format=torch.channels_last_3d
            )
            if options.segmenter and options.segmenter.exists():
                network.load_state_dict(torch.load(options.segmenter, weights_only=True))
            else:
                training = [case for name, case in cases.items() if split[name][0] == "train"]
                train_segmenter(network, [load(case.images[0], case.label) for case in training])
                if options.segmenter:
                    torch.save(network.state_dict(), options.segmenter)
        scores = [dice(network, pairs, classes).mean() for pairs in (fake, real)]
        print(f"  Dice: {scores[0]:.4f} / {scores[1]:.4f} = {scores[0] / scores[1]:.3f}")


if __name__ == "__main__":
    main()

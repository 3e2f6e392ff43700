"""Sharpness and HU of a pipeline run's samples, each beside the real scan of its own held-out mask.

python -m tests.benchmarks.quality OUTPUT_DIR --data DATA
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from monai_gen.data import read_data_list, read_image, read_label


def load(image, label):
    return torch.from_numpy(read_image(image).to_ras().array), torch.from_numpy(read_label(label).to_ras().array)


def z_score(image):
    return (image - image.mean()) / image.std()


def sharpness(images, distance):
    """The mean absolute difference between voxels this far apart, along each axis of z-scored images."""
    volumes = [z_score(image)[0].movedim(axis, 0) for image in images for axis in range(3)]
    return float(np.mean([(volume[distance:] - volume[:-distance]).abs().mean() for volume in volumes]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--samples", type=Path, nargs="*", help="default: OUTPUT_DIR/samples")
    options = parser.parse_args()
    cases = {case.name: case for case in read_data_list(options.data).cases}
    split = json.loads((options.output_dir / "records/data.json").read_text())["cases"]
    # Given as masks, a list's cases are named after their label files.
    by_label = {case.label: case for case in cases.values()}
    aliases = {mask.name: by_label[mask.label] for mask in read_data_list(options.data, masks_only=True).cases} | cases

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


if __name__ == "__main__":
    main()

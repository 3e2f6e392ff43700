"""How alike a stack's slices are, in the held-out scans of a data list and in folders of samples from their masks.

python -m tests.benchmarks.stacks acdc/labelled_70.json heart/samples --picture acdc.png
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from monai_gen.data import read_data_list
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io import pictures

_FEWEST_PIXELS = 50
_SHOWN = (0, 6)
_SIDE = 192


def stacks_of(cases):
    """Images that are each scaled by their own percentiles, with their masks."""
    for case in cases:
        scan = case.normalize(case.read_image(), IntensityRule())
        yield scan.array[0], case.read_label(scan.shape, scan.affine).array[0]


def medians(image, label, value):
    inside = [image[..., z][label[..., z] == value] for z in range(image.shape[2])]
    return [np.median(pixels) for pixels in inside if len(pixels) >= _FEWEST_PIXELS]


def measures(stacks, names):
    pairs = [np.corrcoef(image.reshape(-1, image.shape[2]).T).diagonal(1).mean() for image, _ in stacks]
    found = {"Correlation of neighbouring slices": np.mean(pairs)}
    for value, name in names.items():
        if value:
            own = [row for stack in stacks if len(row := medians(*stack, value)) > 1]
            found[f"{name}: median"] = np.mean([np.mean(row) for row in own])
            found[f"{name}: step between slices"] = np.mean([np.abs(np.diff(row)).mean() for row in own])
            found[f"{name}: deviation between stacks"] = np.std([np.mean(row) for row in own])
    return found


def picture(real, samples):
    """For some stacks, a row each of the masks, the sample and the real scan, at three places."""

    def tile(array, z, strip):
        return strip(array[..., z : z + 1], (0, 0, 0), (1, 1, 1)).resize((_SIDE, _SIDE), Image.Resampling.LANCZOS)

    def grey(array, *place):
        return pictures.image_strip(1000 * array, "mri", *place)

    sheet = Image.new("RGB", (6 * _SIDE, 3 * _SIDE))
    for block, index in enumerate(_SHOWN):
        (scan, label), sample = real[index], samples[index][0]
        for column, z in enumerate(np.linspace(1, label.shape[2] - 3, 3).astype(int), start=3 * block):
            for row, (array, strip) in enumerate(((label, pictures.label_strip), (sample, grey), (scan, grey))):
                sheet.paste(tile(array, z, strip), (column * _SIDE, row * _SIDE))
    return sheet


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("samples", nargs="+")
    parser.add_argument("--picture", type=Path)
    options = parser.parse_args()
    listed, folders = read_data_list(options.data), [read_data_list(folder).cases for folder in options.samples]
    by_name = {case.name: case for case in listed.cases}
    real = list(stacks_of(by_name[case.name.rpartition("_")[0]] for case in folders[0]))
    made = [list(stacks_of(cases)) for cases in folders]
    columns = [measures(stacks, listed.label_names) for stacks in (real, *made)]
    print("Measure | real |", " | ".join(options.samples))
    for name in columns[0]:
        print(name, *(f"{column[name]:.3f}" for column in columns), sep=" | ")
    if options.picture:
        picture(real, made[0]).quantize(128).save(options.picture, optimize=True)

"""Compares a mask model's masks with those that it was trained on, and asks whether they lie nearer than others do.

python -m tests.benchmarks.masks RUN DATA [COUNT]
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from monai_gen.data import read_data_list
from monai_gen.data.labels.mask_code import nearest_places
from monai_gen.inferers import StreamingDecoder
from monai_gen.inferers.mask_sampler import MaskSampler
from monai_gen.metrics.anatomy import compare_masks
from monai_gen.utils.files import read_json
from monai_gen.utils.seeding import numpy_generator
from monai_gen.weights import ModelFolder


def in_one_box(masks, labels):
    """(labels, masks, voxels), with each mask's box stretched to 32 x 32 x 16."""
    boxes = [mask.array[0][ndimage.find_objects((mask.array[0] > 0).view(np.uint8))[0]] for mask in masks]
    rows = np.stack([box[np.ix_(*map(nearest_places, (32, 32, 16), box.shape))].ravel() for box in boxes])
    return np.stack([rows == label for label in labels]).astype(np.float32)


def nearest_dice(masks, training):
    sums = masks.sum(2)[:, :, None] + training.sum(2)[:, None]
    return (2 * masks @ training.transpose(0, 2, 1) / np.maximum(sums, 1)).mean(0).max(1)


def main(run, data, count=100):
    model, split = ModelFolder.open(run), read_json(Path(run, "records/split.json"))
    cases = {case.name: case for case in read_data_list(data, masks_only=True).cases}
    training, held_out = (
        [cases[name].read_mask().to_ras() for name in split[role]] for role in ("training", "validation")
    )
    sampler = MaskSampler(model, decoder=StreamingDecoder(), device=torch.device("cpu"))
    own, start = sampler.description, time.process_time()
    drawn = [
        sampler.of_case(own.population.draw(numpy_generator(n), {}, {}), own.spacing, n) for n in range(int(count))
    ]
    print(f"CPU seconds a mask: {(time.process_time() - start) / len(drawn):.2f}")
    for _, title, *figures in compare_masks(training, drawn, model.manifest.labels.names):
        print("| {} | {:.3f} ± {:.3f} | {:.3f} ± {:.3f} |".format(title, *figures))
    for name, masks in (("held-out", held_out), ("drawn", drawn)):
        dice = nearest_dice(*(in_one_box(side, own.code.labels[1:]) for side in (masks, training)))
        print(f"Dice with the nearest training mask, {name}: median {np.median(dice):.3f}, highest {dice.max():.3f}")
    return training, drawn


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Sets of scans with planted faults, as another generator might have written them."""

import json

import numpy as np
from scipy import ndimage

from tests.support import save_nifti


def write_set(folder, pairs, modality="CT", labels=None):
    rows = []
    for index, (image, label, affine) in enumerate(pairs):
        rows.append({key: f"{key}_{index:03d}.nii" for key in ("image", "label")})
        save_nifti(folder / rows[-1]["image"], image.astype(np.float32), affine)
        save_nifti(folder / rows[-1]["label"], label, affine)
    (folder / "dataset.json").write_text(json.dumps({"modality": modality, "labels": labels or {}, "training": rows}))
    return folder


def blurred(pairs):
    return [(ndimage.gaussian_filter(image.astype(float), 1), *rest) for image, *rest in pairs]


def repeated(pairs):
    return pairs[:1] * len(pairs)


def shuffled_masks(pairs):
    """Each image with the mask of the case halfway round the list, stretched to its size."""
    others = pairs[len(pairs) // 2 :] + pairs[: len(pairs) // 2]
    return [
        (image, ndimage.zoom(label, np.divide(image.shape, label.shape), order=0), affine)
        for (image, _, affine), (_, label, _) in zip(pairs, others, strict=True)
    ]


def disguised_copies(pairs):
    """Each flipped, shifted by up to 3 voxels an axis, rescaled, and with noise of a fifth of its deviation."""
    rng, copies = np.random.default_rng(0), []
    for image, label, affine in pairs:
        axes, shift = np.flatnonzero(rng.random(3) < 0.5), rng.uniform(-3, 3, 3)
        image, label = (
            ndimage.shift(np.flip(array, axes), shift, order=order, mode="nearest")
            for array, order in ((image.astype(float), 1), (label, 0))
        )
        copies.append((rng.uniform(0.6, 1.4) * (image + rng.normal(0, 0.2 * image.std(), image.shape)), label, affine))
    return copies

"""Sets of scans with planted faults, as another generator might have written them."""

import json

import numpy as np
from nibabel.affines import voxel_sizes
from scipy import ndimage
from scipy.spatial.transform import Rotation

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


def turned(pair, rng, degrees, spatial_dims=3):
    """Turned about a random axis, mirrored at random, scaled by up to 15% and shifted by up to 10% of each side."""
    image, label, affine = pair
    moves, spacing, centre = np.arange(3) < spatial_dims, voxel_sizes(affine), (np.array(image.shape) - 1) / 2
    axis = rng.normal(size=3) if spatial_dims == 3 else np.array([0, 0, rng.choice([-1, 1])])
    matrix = Rotation.from_rotvec(degrees * axis / np.linalg.norm(axis), degrees=True).as_matrix()
    matrix *= np.where(moves, rng.choice([-1, 1], 3) * rng.uniform(0.87, 1.15), 1) * spacing / spacing[:, None]
    offset = centre - matrix @ centre + moves * rng.uniform(-0.1, 0.1, 3) * image.shape
    image = ndimage.affine_transform(image, matrix, offset, order=1, cval=image.min())
    return image, ndimage.affine_transform(label, matrix, offset, order=0), affine


def noised(pair, rng, deviations=0.2):
    return pair[0] + rng.normal(0, deviations * pair[0].std(), pair[0].shape), *pair[1:]


def _box(shape, rng, share):
    sides = np.ceil(share * np.array(shape)).astype(int)
    return tuple(slice(start, start + n) for start, n in zip(rng.integers(0, shape - sides + 1), sides, strict=True))


def cropped(pair, rng, share):
    """To ``share`` of each side."""
    box = _box(pair[0].shape, rng, share)
    return pair[0][box], pair[1][box], pair[2]


def pasted(pair, host, rng, share):
    """``host`` with a box from ``pair``, which has ``share`` of each side."""
    box = _box(np.minimum(pair[0].shape, host[0].shape), rng, share)
    image, label = host[0].copy(), host[1].copy()
    image[box], label[box] = pair[0][box], pair[1][box]
    return image, label, host[2]

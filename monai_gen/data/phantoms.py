"""Procedural CT phantoms: the data that the bundles train on when given none."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_gen import distributed
from monai_gen.data.formats import write_volume
from monai_gen.data.volume import Volume
from monai_gen.files import write_json
from monai_gen.seeding import numpy_generator

PHANTOM_LABELS = {0: "background", 1: "body", 2: "liver", 3: "kidney", 4: "spine", 5: "lung", 6: "lesion"}
# Label, mean HU, and the centre and radii in units of the body's own radii.
_ORGANS = (
    (5, -800, (-0.45, 0.1, 0.75), (0.33, 0.5, 0.55)),
    (2, 130, (0.35, 0.15, 0.0), (0.48, 0.58, 0.75)),
    (3, 280, (-0.48, -0.25, -0.4), (0.22, 0.27, 0.4)),
    (4, 700, (0.0, -0.62, 0.0), (0.17, 0.2, 9.0)),
)
_MR_SIGNAL = (0, 400, 550, 300, 80, 60, 700)
_LARGE_LESION_VOXELS = 250


def make_phantom(rng: np.random.Generator, shape: Sequence[int] = (48, 48, 32)) -> tuple[Volume, Volume]:
    """An image in HU and its labels: a torso with a fat layer, four organs and one to three dark liver lesions."""

    def smooth_noise(width: float) -> np.ndarray:
        field = ndimage.gaussian_filter(rng.standard_normal(tuple(shape)), width)
        return field / field.std()

    voxels = np.indices(tuple(shape))
    grid = np.stack(
        [(2 * axis + 1) / size - 1 + 0.025 * smooth_noise(6) for axis, size in zip(voxels, shape, strict=True)]
    )
    body_radii = np.array([rng.uniform(0.8, 0.95), rng.uniform(0.65, 0.88), 1.0])
    grid = (grid - rng.uniform(-0.04, 0.04, (3, 1, 1, 1))) / body_radii[:, None, None, None]

    radius = np.hypot(grid[0], grid[1])
    label = (radius < 1).astype(np.uint8)
    image = np.where(label, np.where(radius > rng.uniform(0.8, 0.92), -90.0, 30.0), -1000.0)
    for organ, mean, centre, radii in _ORGANS:
        offset = grid - (centre + rng.uniform(-0.1, 0.1, 3))[:, None, None, None]
        distance = np.linalg.norm(offset / (radii * rng.uniform(0.8, 1.2, 3))[:, None, None, None], axis=0)
        inside = (distance < 1) & (radius < 0.94)
        label[inside], image[inside] = organ, mean + rng.normal(0, 15)
    core = np.argwhere(ndimage.binary_erosion(label == 2, iterations=2))
    for centre_voxel in rng.choice(core, rng.integers(1, 4)) if len(core) else []:
        distance = np.linalg.norm(voxels - centre_voxel[:, None, None, None], axis=0)
        inside = (distance < rng.uniform(2, 4.5)) & (label == 2)
        label[inside], image[inside] = 6, rng.normal(-150, 15)

    image = ndimage.gaussian_filter(image, 0.5) + (label > 0) * (10 * smooth_noise(2) + 8 * smooth_noise(0.5))
    affine = np.diag([*np.repeat(rng.uniform(6, 7.5), 2), rng.uniform(6, 8), 1.0])
    return Volume(image.round().astype(np.int16)[None], affine), Volume(label[None], affine)


def paired_mr(ct: Volume, label: Volume, rng: np.random.Generator) -> Volume:
    """A phantom as a T1-weighted MR on a coarser grid. Fat is bright, and bone is as dark as lung."""
    signal = np.where((label.array == 1) & (ct.array < -50), 900, np.array(_MR_SIGNAL)[label.array]).astype(np.float32)
    shading = 1 + rng.uniform(-0.1, 0.1) * np.linspace(-1, 1, ct.shape[0])[:, None, None]
    step = np.diag([1, 1, 1.25, 1])
    coarse = Volume(signal * shading, ct.affine).resampled(
        (*ct.shape[:2], round(ct.shape[2] / 1.25)), ct.affine @ step, linear=True
    )
    return Volume(np.abs(coarse.array + rng.normal(0, 15, coarse.array.shape)).round().astype(np.int16), coarse.affine)


def _described(label: Volume) -> dict[str, object]:
    """The columns of a phantom's row: its lesions' volume, as a number and in words."""
    voxels = int((label.array == 6).sum())
    size = "large" if voxels > _LARGE_LESION_VOXELS else "small"
    return {
        "lesion_ml": round(voxels * float(np.prod(label.spacing)) / 1000, 1),
        "report": f"{size} lesion in the liver",
    }


def write_phantoms(
    folder: Path, *, count: int = 40, shape: Sequence[int] = (48, 48, 32), seed: int = 0, paired: bool = False
) -> Path:
    """Write a Decathlon folder of phantoms under ``folder``, unless it is there, and return its path.

    Each row has the columns ``report`` and ``lesion_ml``, and if ``paired``, an MR as ``source_image``.
    """
    folder = Path(folder) / f"{count}_of_{'x'.join(map(str, shape))}_seed_{seed}{'_paired' * paired}"

    def write() -> None:
        if (folder / "dataset.json").exists():
            return
        training = []
        for index in range(count):
            image, label = make_phantom(rng := numpy_generator(seed, index), shape)
            volumes = {"image": image, "label": label} | (
                {"source_image": paired_mr(image, label, rng)} if paired else {}
            )
            paths = {key: f"{key}sTr/phantom_{index:03d}.nii.gz" for key in volumes}
            for key, volume in volumes.items():
                write_volume(folder / paths[key], volume, synthetic=True)
            training.append({**paths, **_described(label)})
        write_json(folder / "dataset.json", {"modality": {"0": "CT"}, "labels": PHANTOM_LABELS, "training": training})

    distributed.on_main(write)
    return folder

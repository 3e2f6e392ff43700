"""Procedural CT phantoms: the data that the bundles train on when given none."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_gen import distributed
from monai_gen.data.io.formats import write_volume
from monai_gen.data.volume import Volume
from monai_gen.utils.files import write_json
from monai_gen.utils.seeding import numpy_generator

PHANTOM_LABELS = {0: "background", 1: "body", 2: "liver", 3: "kidney", 4: "spine", 5: "lung", 6: "lesion"}
# Label, mean HU, and the centre and radii in units of the body's own radii.
_ORGANS = (
    (5, -800, (-0.45, 0.1, 0.75), (0.33, 0.5, 0.55)),
    (2, 130, (0.35, 0.15, 0.0), (0.48, 0.58, 0.75)),
    (3, 280, (-0.48, -0.25, -0.4), (0.22, 0.27, 0.4)),
    (4, 700, (0.0, -0.62, 0.0), (0.17, 0.2, 9.0)),
)
_MR_SIGNAL = (0, 400, 550, 300, 80, 60, 700)
_DESCRIBED_RADII = (2.5, 8.0)


def make_phantom(
    rng: np.random.Generator, shape: Sequence[int] = (48, 48, 32), *, lesion_radius: float | None = None
) -> tuple[Volume, Volume]:
    """An image in HU and its labels: a torso with a fat layer, four organs and one to three dark liver lesions.

    With ``lesion_radius``, in voxels, there is one lesion, in the middle of the liver.
    """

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
    for centre_voxel in (
        [] if not len(core) else [core.mean(0)] if lesion_radius else rng.choice(core, rng.integers(1, 4))
    ):
        distance = np.linalg.norm(voxels - centre_voxel[:, None, None, None], axis=0)
        inside = (distance < (lesion_radius or rng.uniform(2, 4.5))) & (label == 2)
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


def _description(radius: float) -> dict[str, object]:
    size = "large" if radius > np.mean(_DESCRIBED_RADII) else "small"
    return {"lesion_radius": round(radius, 1), "report": f"{size} lesion in the liver"}


def write_phantoms(
    folder: Path | str,
    *,
    count: int = 40,
    shape: Sequence[int] = (48, 48, 32),
    seed: int = 0,
    paired: bool = False,
    described: bool = False,
) -> Path:
    """Write a Decathlon folder of labelled CT phantoms, unless it is there already, and return its path.

    Args:
        folder: where to put it. It is a subfolder, which is named after the other arguments.
        count: the number of phantoms.
        shape: the size of each, in voxels.
        seed: the same seed gives the same phantoms.
        paired: also write an MR of each phantom, in the column ``source_image``.
        described: give each phantom one lesion, whose size is in the columns ``report`` and ``lesion_radius``.

    Example::

        data = write_phantoms("phantoms", count=8, shape=(32, 32, 32))
        read_data_list(data).label_names
    """
    name = f"{count}_of_{'x'.join(map(str, shape))}_seed_{seed}{'_paired' * paired}{'_described' * described}"
    root = Path(folder, name)

    def write() -> None:
        if (root / "dataset.json").exists():
            return
        training = []
        for index in range(count):
            rng = numpy_generator(seed, index)
            radius = rng.uniform(*_DESCRIBED_RADII) if described else None
            image, label = make_phantom(rng, shape, lesion_radius=radius)
            volumes = {"image": image, "label": label} | (
                {"source_image": paired_mr(image, label, rng)} if paired else {}
            )
            paths = {key: f"{key}sTr/phantom_{index:03d}.nii.gz" for key in volumes}
            for key, volume in volumes.items():
                write_volume(root / paths[key], volume, from_patient="nothing")
            training.append({**paths, **(_description(radius) if radius else {})})
        write_json(root / "dataset.json", {"modality": {"0": "CT"}, "labels": PHANTOM_LABELS, "training": training})

    distributed.on_main(write)
    return root

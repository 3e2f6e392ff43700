import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from monai_gen.data import check_data, read_data_list
from monai_gen.data.labels.landmarks import label_points
from monai_gen.data.training.cache import ScanCache
from monai_gen.data.training.packing import packed, unpacked
from monai_gen.errors import UserError
from monai_gen.utils.seeding import numpy_generator
from tests.support import save_nifti


@pytest.mark.parametrize("spatial_dims", [2, 3])
@pytest.mark.parametrize("kind", ["few", "thousands", "all", "constant", "uint8", "int16", "bool"])
def test_a_packed_volume_gives_back_every_bit_of_any_box(kind, spatial_dims):
    rng, shape = np.random.default_rng(0), (2, 131, 33, 5)
    levels = {"few": 9, "thousands": 3000, "all": 2**24, "constant": 1}.get(kind, 700)
    volume = rng.integers(levels, size=shape) - levels // 2
    volume = volume.astype(kind) if levels == 700 else np.where(volume == 3, np.nan, volume / 7).astype(np.float32)
    volume[:, :64] = volume[0, 0, 0, 0]
    read = packed("x", volume, spatial_dims=spatial_dims).__getitem__
    assert unpacked(read, "x").numpy().tobytes() == volume.tobytes()
    for start, size in zip(rng.integers(shape[1:], size=(8, 3)), rng.integers(1, 70, (8, 3)), strict=True):
        box = unpacked(read, "x", start.tolist(), size.tolist()).numpy()
        np.testing.assert_array_equal(box, volume[:, *map(slice, start, start + size)], strict=True)


def body_scans(folder, dtype):
    for index in range(2):
        image = np.zeros((64, 64, 24))
        image[10:50, 14:54] = np.random.default_rng(index).normal(120, 9, (40, 40, 24))
        save_nifti(folder / f"{index}.nii.gz", image.astype(dtype))
    return read_data_list(folder, modality="mri")


@pytest.mark.parametrize(("dtype", "spacing"), [("int16", None), ("uint8", None), ("uint8", [1.1])])
def test_the_scan_cache_is_at_most_3_times_its_files_and_keeps_their_values(dtype, spacing, tmp_path):
    data = check_data(body_scans(tmp_path / "data", dtype), **{"target_spacing": spacing} if spacing else {})
    cache, case = ScanCache(tmp_path / "cache", data), data.train[0]
    cache.prepare(case)
    assert cache.path(case).stat().st_size < 3 * case.images[0].stat().st_size
    error = np.abs(cache.read(case, "image").numpy() - data.network_input(case).array).max()
    assert error <= (2**-13 if spacing else 0)


def test_a_released_cache_is_read_and_a_damaged_one_is_named(tmp_path):
    data = check_data(body_scans(tmp_path / "data", "int16"))
    cache, case = ScanCache(tmp_path / "cache", data), data.train[0]
    cache.prepare(case)
    content = bytearray(cache.path(case).read_bytes())
    content[len(content) // 2] ^= 1
    cache.path(case).write_bytes(content)
    with pytest.raises(UserError, match="is damaged. Delete it"):
        cache.read(case, "image")
    image = torch.rand(1, 64, 64, 24)
    save_file({"image": image}, cache.path(case), metadata={"format_version": "1"})
    cache.prepare(case)
    assert torch.equal(cache.read(case, "image", (60, 2, 3), (8, 8, 8)), image[:, 60:, 2:10, 3:11])


def test_label_points_are_even_draws_from_each_label():
    label, rng = np.random.default_rng(0).integers(4, size=(9, 7, 5), dtype=np.uint8), numpy_generator("points", "a")
    label[:2] = label[4] = 0
    drawn = [rng.choice(np.flatnonzero(label == value), 64) for value in (1, 2, 3)]
    assert (
        label_points(label, "a")[:, 1:].tolist() == np.transpose(np.unravel_index(np.ravel(drawn), (9, 7, 5))).tolist()
    )

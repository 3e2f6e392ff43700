import itertools

import numpy as np
import pytest
import torch

from monai_gen.data import LatentPatches, ScanPatches, TrainingLoader, check_data, read_data_list
from monai_gen.data.training.cache import LatentCache, ScanCache
from monai_gen.data.training.loaders import pad_collate
from monai_gen.errors import UserError
from tests.support import save_nifti, scan_pair, write_dataset


@pytest.fixture
def data(tmp_path):
    folder = write_dataset(tmp_path / "data", 3, shapes=[(12, 10, 8), (9, 8, 7), (16, 12, 8)])
    return check_data(read_data_list(folder), val_fraction=0)


def test_patches_avoid_air(tmp_path):
    ct = np.full((24, 8, 8), -1000, np.float32)
    ct[18:] = 40
    data = check_data(read_data_list(save_nifti(tmp_path / "ct.nii", ct), modality="ct"))
    patches = ScanPatches(ScanCache(tmp_path, data), data.train, patch_size=(8, 8, 8), multiple=2)
    assert np.mean([bool(patches[epoch, 0]["image"].any()) for epoch in range(100)]) > 0.9  # By chance it is 0.35.


def test_unequal_sizes_are_padded_and_marked(data, tmp_path):
    patches = ScanPatches(ScanCache(tmp_path, data), data.train, patch_size=None, multiple=4)
    batch = pad_collate([patches[0], patches[1]])
    assert batch["image"].shape == (2, 1, 12, 12, 8)
    assert batch["valid"].sum((1, 2, 3, 4)).tolist() == [12 * 10 * 8, 9 * 8 * 7]


def test_latents_are_fresh_draws_aligned_with_their_labels(data, tmp_path):
    cache, means = LatentCache(tmp_path, data, autoencoder="a", factor=2), []
    for case in data.train:
        label = scan_pair(shape=data.facts[case.name].shape)[1][None]
        means.append(torch.tensor(label[:, ::2, ::2, ::2] * 10.0).float())
        cache.write(case, means[-1], torch.full_like(means[-1], 0.5), label)
    patches = LatentPatches(cache, data.train, patch_size=(2, 2, 2), stride=2, labelled=True)
    items = [patches[epoch, index] for epoch in range(40) for index in range(3)]
    noise = torch.cat([(item["image"] - 10 * item["label"][:, ::2, ::2, ::2]).flatten() for item in items])
    assert float(noise.std()) == pytest.approx(0.5, abs=0.05)
    values = torch.cat([mean.flatten() for mean in means])
    (shift,), (scale,) = cache.statistics()
    assert (shift, scale) == pytest.approx((float(values.mean()), float(values.var(correction=0) + 0.25) ** -0.5))
    with pytest.raises(UserError, match="encode.yaml"):
        LatentPatches(LatentCache(tmp_path, data, autoencoder="b", factor=2), data.train, patch_size=None, stride=2)


def test_the_stream_is_the_same_for_any_batch_size_start_and_workers(data, tmp_path):
    patches = ScanPatches(ScanCache(tmp_path, data), data.train, patch_size=(4, 4, 4), multiple=2)

    def stream(count, start=0, **options):
        loader = TrainingLoader(patches, **options)
        loader.seek(start)
        batches = list(itertools.islice(loader, count))
        loader.close()
        return [case for batch in batches for case in batch["case"]], torch.cat([batch["image"] for batch in batches])

    cases, images = stream(12)
    assert all(len(set(cases[start : start + 3])) == 3 for start in range(0, 12, 3))
    assert torch.equal(stream(4, start=4, batch_size=2, num_workers=2)[1], images[4:])

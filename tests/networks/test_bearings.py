"""Where a patch lies, as the direction and distance of a mask's labels."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch._dynamo.utils import counters

import monai_gen
from monai_gen import UserError
from monai_gen.data.labels.landmarks import label_points, landmarks_of
from monai_gen.data.slices import latent_positions
from monai_gen.networks import LabelConditioner
from monai_gen.utils.files import write_json
from monai_gen.weights.families.diffusion import located
from tests.bundles.cts import FEW, write_cts
from tests.few_steps.test_bundle import distil
from tests.inferers.test_compiled import graphs  # noqa: F401
from tests.support import read_json, run_config

SHAPE = (64, 40, 48)
LABEL = np.zeros(SHAPE, np.uint8)
LABEL[6:10, 20:24, 4:44] = 1


def channels(start, size):
    batch = {
        "label": torch.tensor(LABEL[*map(slice, start, np.add(start, size))])[None, None],
        "position": latent_positions(start, size, SHAPE, [2] * 3)[None],
        "landmarks": landmarks_of(label_points(LABEL), [1, 2], SHAPE)[None],
    }
    return LabelConditioner([1, 2], 2, located=[1, 2])(batch)["concat"][0].numpy()


def test_bearings_follow_the_distance_transform_and_an_absent_label_has_none():
    found, coarse = channels((0, 0, 0), SHAPE), LABEL[::2, ::2, ::2] > 0
    distance, nearest = ndimage.distance_transform_edt(~coarse, return_indices=True)
    far, offsets = distance > 4, np.indices(coarse.shape) - nearest
    cosines = (found[:3] * offsets).sum(0)[far] / (np.linalg.norm(found[:3], axis=0) * distance)[far]
    assert np.quantile(cosines, 0.02) > 0.97 and abs(-5 * np.log(found[3] / 2) - distance)[far].max() < 1.5
    assert not found[4:8].any() and np.array_equal(found[8], coarse)


def test_a_patch_without_the_label_gets_the_whole_volumes_bearings():
    patch = channels((40, 8, 16), (16, 16, 16))
    assert patch[0].min() > 1.4 and not patch[8].any()
    np.testing.assert_allclose(patch, channels((0, 0, 0), SHAPE)[:, 20:28, 4:12, 8:16], atol=0.06)


def test_a_few_organs_are_located_and_no_lesion():
    assert located([0, 1, 2, 3], [2], ["bearings"]) == [1, 3] and not located([1], [], ["position"])
    assert located(range(1, 121), [], ["bearings"]) == [1, 21, 41, 61, 81, 101]


def test_a_model_with_bearings_trains_samples_and_is_fine_tuned_and_distilled(tmp_path):
    listed = read_json(data := write_cts(tmp_path, (32, 24, 16)))
    write_json(masks := tmp_path / "masks.json", listed)
    del listed["training"][0]["label"]
    write_json(data, listed)
    settings = {key: value for key, value in FEW.items() if not key.startswith(("controlnet", "mask_embedding"))}
    settings |= {"data": data, "mask_input": "concat", "latent_patch_size": 8, "stages": "autoencoder,diffusion"}
    with pytest.raises(UserError, match="bearings, which need volumes and position"):
        run_config("pipeline", output_dir=tmp_path / "refused", conditions="bearings", **settings)
    run = run_config("pipeline", output_dir=tmp_path / "run", conditions="position,bearings", **settings)
    patches = run.parser.get_parsed_content("diffusion_patches")
    assert [bool(patches[0, n]["landmarks"].any()) for n in range(len(patches))] == [False] + [True] * 6
    settings |= {"stages": "diffusion", "base_model": tmp_path / "run/model", "lora_rank": 2}
    run_config("pipeline", output_dir=tmp_path / "tuned", **settings)
    distil(tmp_path / "run/model", tmp_path / "student", masks=masks)
    for name in ("run", "tuned", "student"):
        assert monai_gen.load(tmp_path / name).generate(tmp_path / "mask1.nii").image.shape[1:] == (32, 24, 16)


@pytest.mark.slow
def test_a_model_with_bearings_compiles_without_a_break(tmp_path, graphs):  # noqa: F811
    settings = {key: value for key, value in FEW.items() if not key.startswith(("controlnet", "mask_embedding"))}
    settings |= {"data": write_cts(tmp_path), "mask_input": "concat", "conditions": "position,bearings"}
    run_config("pipeline", **settings | {"output_dir": tmp_path / "run", "stages": "autoencoder,diffusion"})
    counters.clear()
    models = (monai_gen.load(tmp_path / "run", compile=on, num_steps=2, precision="fp32") for on in (True, False))
    torch.testing.assert_close(*(own.generate(tmp_path / "mask1.nii").image for own in models), atol=0.1, rtol=0)
    assert len(graphs) and not counters["graph_break"]

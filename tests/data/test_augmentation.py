"""Augmented copies, and the body label that is made from a CT."""

import json

import numpy as np
import pytest
from scipy import ndimage

from monai_gen.data import Volume, check_data, read_data_list
from monai_gen.data.labels.body import with_body
from monai_gen.data.labels.sides import mirror_pairs
from monai_gen.data.training.augmentation import AugmentedCopies
from monai_gen.errors import UserError
from tests.support import save_nifti

NAMES = {1: "left kidney", 2: "Kidney_R", 3: "spine"}


def marked(tmp_path, modality="ct", spacing=(1, 1, 2.5), **options):
    """Three balls in a smooth background, each as bright as its label says."""
    grid = np.indices((40, 36, 16)) * np.reshape(spacing, (3, 1, 1, 1))
    label = np.zeros(grid.shape[1:], np.uint8)
    for value, place in ((1, (11, 14, 7)), (2, (27, 12, 8)), (3, (20, 24, 8))):
        label[np.linalg.norm(grid - np.multiply(place, spacing).reshape(3, 1, 1, 1), axis=0) < 5] = value
    affine = np.diag([*spacing, 1])
    save_nifti(tmp_path / "a.nii", (300.0 * label - 900 + grid[1]).astype(np.float32), affine)
    save_nifti(tmp_path / "m.nii", label, affine)
    content = {"modality": modality, "labels": NAMES, "training": [{"image": "a.nii", "label": "m.nii"}]}
    (tmp_path / "list.json").write_text(json.dumps(content))
    data = check_data(read_data_list(tmp_path / "list.json"), **options)
    (case,) = data.train
    return data, case, data.network_input(case), data.network_label(case)


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        (["LeftParotid", "RightParotid", "Mandible"], [(1, 2)]),
        (["rib_right_4", "rib_left_5", "rib_left_4"], [(3, 1)]),
        (["Lung L", "lung_r", "vertebra L 1"], [(1, 2)]),
        (["right ventricle", "myocardium", "left ventricle"], []),
        (["left lateral ventricle", "right lateral ventricle"], [(1, 2)]),
    ],
)
def test_sides_are_paired_by_name(names, pairs):
    assert mirror_pairs(dict(enumerate(names, start=1))) == pairs


def test_the_first_copy_is_the_exact_mirror_image_with_sides_swapped(tmp_path):
    data, case, scan, label = marked(tmp_path)
    image, swapped = AugmentedCopies(count=1).apply(data, case, 0, scan, label)
    assert np.array_equal(image.array[:, ::-1], scan.array)
    assert np.array_equal(swapped.array[:, ::-1], np.array([0, 2, 1, 3])[label.array])
    assert AugmentedCopies(count=1).code(data, case, 0).tolist() == [1] + [0] * 11
    with pytest.raises(UserError, match="each id once"):
        AugmentedCopies(count=1, pairs=[[1, 2], [2, 3]])


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_turn_is_rigid_in_millimetres_and_labels_move_with_their_scan(number, tmp_path):
    data, case, scan, label = marked(tmp_path)
    image, moved = AugmentedCopies(count=4, max_zoom=0, max_degrees=20).apply(data, case, number, scan, label)

    def centres(volume):
        return np.array(ndimage.center_of_mass(volume.array[0] > 0, volume.array[0], [1, 2, 3])) * scan.spacing

    before, after = centres(label), centres(moved)[[1, 0, 2] if number == 2 else [0, 1, 2]]
    sides = [np.linalg.norm(own - np.roll(own, 1, 0), axis=1) for own in (before, after)]
    assert np.abs(before - after).max() > 1.5 and sides[1] == pytest.approx(sides[0], abs=0.7)
    assert (centres(moved)[0] < centres(moved)[1])[0]  # The left kidney is still on the left.
    for value, source in zip([1, 2, 3], [2, 1, 3] if number == 2 else [1, 2, 3], strict=True):
        expected = np.median(scan.array[label.array == source])
        assert np.median(image.array[moved.array == value]) == pytest.approx(expected, abs=0.02)


def test_mr_changes_its_contrast_as_its_code_says(tmp_path):
    data, case, scan, label = marked(tmp_path, "mri")
    copies = AugmentedCopies(count=2, max_degrees=0, max_zoom=0, max_shift=0, max_gamma=0.5)
    code = copies.code(data, case, 1)
    assert code[2] and not code[3:].any()
    assert copies.apply(data, case, 1, scan, label)[0].array == pytest.approx(
        scan.array ** np.exp(code[2] / 2), abs=1e-4
    )


@pytest.mark.parametrize(("spacing", "mirrored"), [((1, 1, 2.5), True), ((2.5, 1, 1), False)])
def test_in_2d_slices_never_mix_and_sagittal_ones_are_not_mirrored(spacing, mirrored, tmp_path):
    data, case, scan, label = marked(tmp_path, spacing=spacing, spatial_dims=2)
    steps = Volume(np.broadcast_to(np.arange(scan.shape[2], dtype=np.float32), scan.array.shape), scan.affine)
    copies = AugmentedCopies(count=3)
    image, moved = copies.apply(data, case, 2, steps, label)
    assert image.array == pytest.approx(steps.array, abs=1e-4) and not np.array_equal(moved.array, label.array)
    assert copies.code(data, case, 2)[0] == mirrored


def test_the_body_fills_the_background_inside_the_skin_on_any_grid():
    x, y = np.ogrid[-32:32, -32:32]
    body = np.repeat((np.hypot(x, y) < 20)[..., None], 6, 2)
    ct = np.where(body, 40.0, -1000)
    ct[28:36, 28:36], ct[:, 2] = -950, 300  # A lung, and the table.
    organ = np.zeros(body.shape, np.uint8)
    organ[20:24, 20:30] = 3
    scan, mask = (Volume(array[None], np.diag([3.0, 3, 3, 1])) for array in (ct, organ))
    expected = np.where(organ > 0, 3, 300 * body)
    assert (with_body(mask, scan, 300).array[0] != expected).mean() < 0.005
    flipped = Volume(mask.array[:, ::-1], scan.affine @ [[-1, 0, 0, 63], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    assert np.array_equal(with_body(flipped, scan, 300).array[:, ::-1], with_body(mask, scan, 300).array)

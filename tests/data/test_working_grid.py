"""Scans and labels at ``target_spacing``, against closed forms."""

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from monai_gen.data import Volume, check_data, read_data_list
from monai_gen.data.working_grid import WorkingGrid
from monai_gen.errors import UserError
from tests.data.label_files import AXIAL, OBLIQUE
from tests.support import save_nifti, scan_pair


def ramp(shape, affine):
    return (apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) @ [1, -2, 0.5])[None].astype(np.float32)


@pytest.mark.parametrize("affine", [AXIAL, OBLIQUE])
@pytest.mark.parametrize("spacing", [(1, 1, 1), (2.5, 2.5, 4)])
def test_nothing_moves_in_the_world_on_the_way_there_or_back(affine, spacing):
    scan, grid, middle = Volume(ramp((41, 38, 30), affine), affine), WorkingGrid(spacing), np.s_[:, 9:-9, 9:-9, 9:-9]
    working = grid.working(scan)
    assert working.spacing == pytest.approx(spacing)
    assert np.allclose(working.array[middle], ramp(working.shape, working.affine)[middle], atol=0.05)
    back = grid.restored(working.array, scan)
    assert back.has_grid(scan.shape, affine) and np.allclose(back.array[middle], scan.array[middle], atol=0.05)


def test_stripes_too_fine_for_the_new_grid_do_not_come_back_as_coarse_ones():
    def kept(period):
        stripes = np.broadcast_to(np.sin(2 * np.pi * np.arange(240) / period)[:, None, None], (1, 240, 4, 4))
        return WorkingGrid((3, 1, 1)).working(Volume(stripes, np.eye(4))).array[0, 5:-5].std() / stripes.std()

    assert kept(2.7) < 0.02 and kept(30) > 0.9


def test_every_small_lesion_survives_and_a_large_organ_keeps_its_volume():
    label = np.zeros((1, 60, 60, 40), np.uint8)
    label[0, 6:54, 6:54, 4:36] = 1
    places = np.argwhere(np.ones((5, 5, 3))) * 11 + 3
    label[0, *places.T] = 2
    working = WorkingGrid((4, 4, 4)).working_label(Volume(label, np.eye(4)))
    assert ndimage.label(working.array[0] == 2)[1] == len(places)
    found = apply_affine(working.affine, np.argwhere(working.array[0] == 2))
    assert np.abs(found[:, None] - places).max(2).min(0).max() <= 2
    assert 64 * (working.array > 0).sum() == pytest.approx((label > 0).sum(), rel=0.1)


def test_a_sagittal_stack_is_turned_and_its_slices_are_not_mixed():
    levels = np.arange(5, dtype=np.float32)[:, None, None] ** 2
    scan = Volume(np.broadcast_to(levels, (1, 5, 20, 16)), np.diag([8.0, 1, 1, 1]))
    working = (grid := WorkingGrid((2, 2), spatial_dims=2)).working(scan)
    assert working.shape == (10, 8, 5) and np.allclose(working.array, levels.ravel())
    assert np.allclose(grid.restored(working.array, scan).array, scan.array)


def test_the_check_suggests_the_median_and_takes_it(tmp_path, log):
    for number, thickness in enumerate((1, 2, 6)):
        save_nifti(tmp_path / f"{number}.nii", scan_pair(number)[0], from_matvec(np.diag([1, 1, thickness])))
    listed = read_data_list(tmp_path, modality="mri")
    check_data(listed, val_fraction=0)
    assert "--target_spacing 1,1,2" in log.text
    data = check_data(listed, val_fraction=0, target_spacing="median")
    assert {data.network_input(case).spacing for case in data.cases} == {(1, 1, 2)}
    with pytest.raises(UserError, match="Give one value, 3 for 3D"):
        check_data(listed, target_spacing=[1, 1])

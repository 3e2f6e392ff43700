import gzip
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine
from scipy.spatial.transform import Rotation

from monai_gen.data import Volume, read_image, read_label
from monai_gen.data.cases import Case
from monai_gen.data.intensity import IntensityRule
from monai_gen.data.io.formats import read_volume, write_volume
from monai_gen.data.volume import crop_to, pad_to, round_up
from monai_gen.errors import UserError
from tests.support import save_nifti, scan_pair

SEEDED = settings(derandomize=True, deadline=None, max_examples=40, database=None)
shapes = st.tuples(*[st.integers(2, 7)] * 3)


@st.composite
def affines(draw):
    """Any axis order, flips, spacing and origin, tilted by up to 15 degrees."""
    signs = draw(st.tuples(*[st.sampled_from([-1, 1])] * 3))
    spacing = draw(st.tuples(*[st.floats(0.3, 5)] * 3))
    tilt = Rotation.from_euler("xyz", draw(st.tuples(*[st.floats(-15, 15)] * 3)), degrees=True).as_matrix()
    matrix = tilt @ np.eye(3)[draw(st.permutations(range(3)))] @ np.diag(np.multiply(signs, spacing))
    return nib.affines.from_matvec(matrix, draw(st.tuples(*[st.floats(-300, 300)] * 3)))


@SEEDED
@given(shapes, affines())
def test_reorienting_moves_no_voxel_in_the_world_and_is_undone(shape, affine):
    volume = Volume(np.arange(np.prod(shape)).reshape(1, *shape), affine)
    ras = volume.to_ras()
    assert nib.aff2axcodes(ras.affine) == ("R", "A", "S")
    original = np.stack(np.unravel_index(ras.array.ravel(), shape), axis=1)
    np.testing.assert_allclose(
        apply_affine(ras.affine, list(np.ndindex(ras.shape))), apply_affine(affine, original), atol=1e-6
    )
    assert np.array_equal(volume.from_ras(ras.array).array, volume.array)
    assert sorted(ras.spacing) == pytest.approx(sorted(volume.spacing))


@SEEDED
@given(shapes, affines(), st.sampled_from([1, 255, 401, 32767]))
def test_labels_and_grids_survive_writing(tmp_path_factory, shape, affine, highest):
    array = np.random.default_rng(highest).integers(0, highest + 1, (1, *shape)).astype(np.int16)
    path = tmp_path_factory.mktemp("labels") / "label.nii.gz"
    write_volume(path, Volume(array, affine))
    label = read_label(path)
    assert np.array_equal(label.array, array) and label.has_grid(shape, affine)


@SEEDED
@given(shapes, affines(), st.integers(2, 3))
def test_a_finer_spacing_and_back_keeps_every_label(shape, affine, factor):
    volume = Volume(np.random.default_rng(0).integers(0, 9, (1, *shape)), affine)
    finer = affine @ nib.affines.from_matvec(np.eye(3) / factor, [0.5 / factor - 0.5] * 3)
    fine = volume.resampled(np.multiply(shape, factor), finer)
    assert np.array_equal(fine.array, np.kron(volume.array, np.ones((1, factor, factor, factor))))
    assert np.array_equal(fine.resampled(shape, affine).array, volume.array)


@SEEDED
@given(shapes, st.integers(1, 8), st.booleans())
def test_padding_matches_numpy_and_is_undone(shape, multiple, repeat_edge):
    tensor, size = torch.randint(1, 99, (2, *shape), dtype=torch.int16), round_up(shape, multiple)
    padded = pad_to(tensor, size, repeat_edge=repeat_edge)
    widths = [(0, 0), *((0, -length % multiple) for length in shape)]
    assert np.array_equal(padded, np.pad(tensor, widths, "edge" if repeat_edge else "constant"))
    assert torch.equal(crop_to(padded, shape), tensor)


def loaded(image, label):
    case = Case("case", (image,), label, modality="mri")
    scan = case.normalize(case.read_image(), IntensityRule())
    return scan.array, case.read_label(scan.shape, scan.affine).array


def lps(array):
    return nib.Nifti1Image(array, np.eye(4)).as_reoriented([[0, -1], [1, -1], [2, 1]])


def qform_only(array):
    image = lps(array)
    image.set_qform(image.affine, 1)
    image.set_sform(None, 0)
    return image


def with_slope(array):
    image = nib.Nifti1Image(array.astype(np.int16), np.eye(4))
    image.header.set_slope_inter(2.5, -40)
    return image


FORMS = {
    "lps": lps,
    "qform only": qform_only,
    "times 1000": lambda array: nib.Nifti1Image(array * 1000, np.eye(4)),
    "uint8": lambda array: nib.Nifti1Image(array.astype(np.uint8), np.eye(4)),
    "slope": with_slope,
    "big-endian": lambda array: nib.Nifti1Image(array, np.eye(4), nib.Nifti1Header(endianness=">")),
    "nifti-2": lambda array: nib.Nifti2Image(array, np.eye(4)),
    "trailing axis": lambda array: nib.Nifti1Image(array[..., None], np.eye(4)),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_a_scan_give_the_clean_result(form, tmp_path):
    image, label = scan_pair()
    clean = loaded(save_nifti(tmp_path / "a.nii", image), save_nifti(tmp_path / "b.nii", label))
    nib.save(FORMS[form](image), tmp_path / "c.nii.gz")
    nib.save(lps(np.where(label, label - 1e-4, 0).astype(np.float32)), tmp_path / "d.nii.gz")
    other = loaded(tmp_path / "c.nii.gz", tmp_path / "d.nii.gz")
    np.testing.assert_allclose(other[0], clean[0], atol=1e-6)
    assert np.array_equal(other[1][0], label)


def test_a_label_on_another_grid_is_resampled_and_one_elsewhere_is_refused(tmp_path, log):
    image, label = scan_pair()
    scan = save_nifti(tmp_path / "scan.nii", image)
    fine = save_nifti(
        tmp_path / "fine.nii", label.repeat(2, 0), nib.affines.from_matvec(np.diag([0.5, 1, 1]), [-0.25, 0, 0])
    )
    assert np.array_equal(loaded(scan, fine)[1][0], label) and "resampled" in log.text
    with pytest.raises(UserError, match="far.nii and .*scan.nii"):
        loaded(scan, save_nifti(tmp_path / "far.nii", label, nib.affines.from_matvec(np.eye(3), [500, 0, 0])))


@pytest.mark.parametrize("value", [0.6, -1, 70000, np.nan])
def test_bad_labels_are_refused_by_file_and_value(value, tmp_path):
    label = scan_pair()[1].astype(np.float32)
    label[0, 0, 0] = value
    with pytest.raises(UserError, match=f"bad.nii.*{value}"):
        read_label(save_nifti(tmp_path / "bad.nii", label))


@pytest.mark.parametrize(("shape", "message"), [((30000, 30000, 30000), "limits"), ((2000, 2000, 2000), "truncated")])
def test_a_huge_header_is_refused_before_allocating(shape, message, tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    (tmp_path / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    with pytest.raises(UserError, match=message):
        read_volume(tmp_path / "huge.nii.gz")


def test_channels_are_chosen_by_a_setting(tmp_path):
    array = np.random.default_rng(0).random((4, 5, 6, 3), np.float32)
    path = save_nifti(tmp_path / "multi.nii", array)
    assert np.array_equal(read_image(path, [2, 0]).array, np.moveaxis(array[..., [2, 0]], -1, 0))
    for channels in (None, [3]):
        with pytest.raises(UserError, match="channels"):
            read_image(path, channels)


@pytest.mark.parametrize("name", ["mr.hdr", "mr.img", "mr.mgz", "mr.mha", "mr.nrrd", "mr_singleton4d.nii.gz"])
def test_converted_files_equal_their_source(name, real_data):
    source = nib.load(real_data / "sarcoma/STS_025/MR_T1_image.nii.gz")
    volume = read_image(real_data / "formats/converted" / name)
    assert np.array_equal(volume.array[0], source.get_fdata())
    np.testing.assert_allclose(volume.affine, source.affine, atol=1e-3)


def test_nibabels_files_are_read_or_refused_with_the_cause(real_data):
    for path in (real_data / "formats/nibabel").iterdir():
        source = nib.load(path)
        expected = source.get_fdata().reshape(*source.shape[:3], -1)
        if np.isnan(expected).any():
            with pytest.raises(UserError, match="NaN"):
                read_image(path)
        else:
            volume = read_image(path, [expected.shape[3] - 1])
            np.testing.assert_allclose(volume.array[0], expected[..., -1], rtol=1e-6)
            np.testing.assert_allclose(volume.affine, source.affine)


def test_a_dicom_series_matches_pydicom_and_a_gap_is_refused(real_data, tmp_path):
    import pydicom

    folder = real_data / "formats/dicom_ct_STS_019"
    volume = read_image(folder)
    slices = sorted(map(pydicom.dcmread, folder.iterdir()), key=lambda item: item.ImagePositionPatient[2])
    expected = np.stack([item.pixel_array.T * item.RescaleSlope + item.RescaleIntercept for item in slices], axis=2)
    assert np.array_equal(volume.array[0], expected)
    corner = np.add(
        slices[-1].ImagePositionPatient, [3 * slices[-1].PixelSpacing[1], 5 * slices[-1].PixelSpacing[0], 0]
    )
    np.testing.assert_allclose(apply_affine(volume.affine, [3, 5, len(slices) - 1]), corner * [-1, -1, 1], atol=0.01)
    for item in slices[:9] + slices[10:]:
        shutil.copy(item.filename, tmp_path)
    with pytest.raises(UserError, match="missing"):
        read_image(tmp_path)

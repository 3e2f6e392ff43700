"""Units, forms and storage in headers, and labels whose headers disagree with those of their scans."""

import gzip

import nibabel as nib
import nrrd
import numpy as np
import pytest
from nibabel.affines import from_matvec
from PIL import Image

from monai_gen.data import read_image, read_label
from monai_gen.data.cases import Case
from monai_gen.data.io.nifti import read_nifti
from monai_gen.data.io.plain_nifti import read_plain_nifti
from monai_gen.data.volume import Volume, present_labels
from monai_gen.errors import UserError
from tests.data.dicom_files import AXIAL, TO_LPS, assert_same_in_the_world, series, voxels

GRID = from_matvec(np.diag([2.0, 2, 3]), [-20, -15, 10])
OBLIQUE = np.array([[0, 0.3, 3, 5], [2, 0, 0, -7], [0, 1.98, -0.45, 9], [0, 0, 0, 1]])
MASK = (np.abs(voxels(1)) // 400).astype(np.uint8)


def scaled(affine, factor):
    return np.diag([factor, factor, factor, 1]) @ affine


def nifti(path, array, sform, *, qform=None, zooms=None, units="mm"):
    """With the header as given, which NiBabel's images would mend."""
    header = nib.Nifti1Image(array, sform, dtype=array.dtype).header
    header.set_xyzt_units(units)
    header.set_slope_inter(1, 0)
    header.set_data_offset(352)
    if qform is not None:
        header.set_qform(qform, 1)
    if zooms is not None:
        header.set_zooms(zooms)
    path.write_bytes(header.binaryblock + bytes(4) + array.tobytes("F"))
    return path


@pytest.mark.parametrize(
    ("options", "expected", "said"),
    [
        ({"sform": scaled(GRID, 1e3), "units": "micron"}, GRID, ""),
        ({"sform": scaled(GRID, 1e-3), "units": "meter"}, GRID, ""),
        ({"sform": GRID, "units": "meter"}, GRID, "taken to be mm"),
        ({"sform": np.eye(4), "qform": GRID}, GRID, "qform is used"),
        ({"sform": np.eye(4), "zooms": (2, 2, 3)}, np.diag([2.0, 2, 3, 1]), "pixdim"),
        ({"sform": GRID, "qform": np.eye(4)}, GRID, "by its pixdim"),
        ({"sform": GRID, "qform": GRID * [-1, 1, 1, 1]}, GRID, "LAS by its qform"),
        ({"sform": GRID + np.eye(4, k=1)}, GRID + np.eye(4, k=1), ""),
    ],
)
def test_a_nifti_is_placed_in_millimetres_and_doubts_are_said(options, expected, said, tmp_path, log):
    assert_same_in_the_world(read_image(nifti(tmp_path / "a.nii", voxels(), **options)), voxels(), expected)
    assert said in log.text and bool(said) == bool(log.text)


def write_nrrd(path, array, affine=OBLIQUE, list_axis=None, **fields):
    directions = affine[:3, :3].T if list_axis is None else np.insert(affine[:3, :3].T, list_axis, np.nan, 0)
    nrrd.write(
        str(path), array, {"space": "RAS", "space directions": directions, "space origin": affine[:3, 3]} | fields
    )
    return path


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("a.nrrd", {"encoding": "bzip2"}),
        ("a.NRRD", {"encoding": "ascii"}),
        ("a.nhdr", {"affine": TO_LPS @ OBLIQUE, "space": "left-posterior-superior"}),
        ("a.nrrd", {"affine": np.diag([-1, 1, 1, 1]) @ OBLIQUE, "space": "left-anterior-superior"}),
        ("a.nrrd", {"affine": scaled(OBLIQUE, 1e3), "space units": ["microns"] * 3}),
        ("a.nrrd", {"affine": scaled(OBLIQUE, 0.1), "space units": ["cm"] * 3}),
    ],
)
def test_a_nrrd_is_read_in_any_space_unit_and_encoding(name, fields, tmp_path):
    assert_same_in_the_world(read_image(write_nrrd(tmp_path / name, voxels(), **fields)), voxels(), OBLIQUE)


@pytest.mark.parametrize("axis", range(4))
def test_a_list_axis_anywhere_gives_channels(axis, tmp_path):
    path = write_nrrd(tmp_path / "a.nrrd", np.stack([voxels(0), voxels(1)], axis), list_axis=axis)
    assert_same_in_the_world(read_image(path, [1]), voxels(1), OBLIQUE)


def test_a_nrrd_with_a_file_for_each_slice_is_read(tmp_path):
    for k in range(12):
        (tmp_path / f"s{k:02d}.raw").write_bytes(voxels()[..., k].tobytes("F"))
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 10 8 12\nspacings: 2 2 3\nendian: little\nencoding: raw\n"
    (tmp_path / "a.nhdr").write_text(header + "data file: s%02d.raw 0 11 1\n")
    assert_same_in_the_world(read_image(tmp_path / "a.nhdr"), voxels(), np.diag([-2.0, -2, 3, 1]))


def test_a_loosely_written_nrrd_is_read(tmp_path):
    header, content = write_nrrd(tmp_path / "a.nrrd", MASK, encoding="raw").read_bytes().split(b"\n\n", 1)
    (tmp_path / "a.nrrd").write_bytes(header.replace(b",", b", ") + b"\n\n" + content + b"\n")
    assert_same_in_the_world(read_label(tmp_path / "a.nrrd"), MASK, OBLIQUE)


def test_labels_of_64_bits_are_read(tmp_path):
    header = b"NDims = 3\nDimSize = 10 8 12\nElementType = MET_LONG_LONG\nElementDataFile = LOCAL\n"
    array = MASK.astype(np.int64)
    (tmp_path / "a.mha").write_bytes(header + array.tobytes("F"))
    for path in (tmp_path / "a.mha", write_nrrd(tmp_path / "a.nrrd", array), nifti(tmp_path / "a.nii", array, GRID)):
        assert np.array_equal(read_label(path).array[0], MASK)


def test_labels_scaled_into_bytes_are_rounded_and_a_blur_is_not(tmp_path):
    labels = np.abs(voxels()) % 118
    for name, array in (("sharp", labels), ("blurred", np.abs(voxels()) / 999)):
        nib.save(nib.Nifti1Image(array.astype(np.float32), GRID, dtype=np.uint8), tmp_path / f"{name}.nii")
    assert np.array_equal(read_label(tmp_path / "sharp.nii").array[0], labels)
    with pytest.raises(UserError, match="not whole.*slope"):
        read_label(tmp_path / "blurred.nii")


@pytest.mark.parametrize("second", [2, 1])
def test_a_segmentations_layers_are_merged_and_the_later_wins(second, tmp_path, log):
    layers = np.stack([MASK > 0, second * (MASK == 2)]).astype(np.uint8)
    fields = {"Segment0_Layer": 0, "Segment0_LabelValue": 1, "Segment1_Layer": 1, "Segment1_LabelValue": second}
    label = read_label(write_nrrd(tmp_path / "a.seg.nrrd", layers, list_axis=0, Segment1_Name="tumor", **fields))
    assert_same_in_the_world(label, MASK, OBLIQUE)
    assert ("'tumor' becomes label 2" in log.text) == (second == 1)


def aligned(image, label):
    case = Case("case", (image,), label, modality="mri")
    scan = case.read_image()
    return case.read_label(scan.shape, scan.affine)


@pytest.mark.parametrize(
    ("scan", "label", "array"),
    [
        (np.diag([2.0, 2, 3, 1]), np.eye(4), MASK),
        (np.diag([2.0, 2, 3, 1]), np.eye(4), MASK.T),
        (np.diag([2.0, 2, 3, 1]), np.eye(4), MASK[:6]),
        (np.eye(4), np.diag([2.0, 2, 3, 1]), MASK),
        (GRID, from_matvec(np.eye(3), GRID[:3, 3]), MASK),
        (from_matvec(np.eye(3), [0, 0, 1]), np.eye(4), MASK),
    ],
)
def test_a_label_that_lost_its_header_is_refused(scan, label, array, tmp_path):
    with pytest.raises(UserError, match="m.nii and .*a.nii .* header.*scan's affine"):
        aligned(nifti(tmp_path / "a.nii", voxels(), scan), nifti(tmp_path / "m.nii", array, label))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"sform": scaled(GRID, 1e3), "units": "micron"}, GRID), ({"sform": np.eye(4), "qform": AXIAL}, AXIAL)],
)
def test_a_label_with_a_copy_of_its_scans_affine_follows_the_scan(options, expected, tmp_path):
    label = nifti(tmp_path / "m.nii", MASK, options["sform"], units="unknown")
    assert_same_in_the_world(aligned(nifti(tmp_path / "a.nii", voxels(), **options), label), MASK, expected)


def test_labels_outside_the_scan_are_named(tmp_path, log):
    larger = np.pad(MASK, [(0, 0), (0, 0), (0, 5)])
    larger[:3, 0, -1] = 7
    label = aligned(nifti(tmp_path / "a.nii", voxels(), GRID), nifti(tmp_path / "m.nii", larger, GRID))
    assert np.array_equal(label.array[0], MASK) and "3 labelled voxels outside" in log.text and ": 7." in log.text


def test_a_picture_is_a_label_only_where_its_pixels_are_the_scans(tmp_path):
    Image.fromarray(MASK[..., 0].T).save(tmp_path / "m.png")
    assert_same_in_the_world(
        aligned(series(tmp_path / "a", voxels()[..., :1]), tmp_path / "m.png"), MASK[..., :1], AXIAL
    )
    Image.fromarray(MASK[..., 1].T).resize((20, 16)).save(tmp_path / "larger.png")
    for scan in (tmp_path / "larger.png", nifti(tmp_path / "a.nii", voxels()[..., :1], np.eye(4))):
        with pytest.raises(UserError, match="picture"):
            aligned(scan, tmp_path / "m.png")


@pytest.mark.parametrize("qform", [GRID + 4 * np.eye(4, k=3), GRID * [-1, 1, 1, 1], OBLIQUE])
@pytest.mark.parametrize("has_two_forms", ["scan", "label"])
def test_a_label_that_fits_by_a_qform_is_kept_voxel_for_voxel(qform, has_two_forms, tmp_path):
    forms = [{"sform": GRID, "qform": qform}, {"sform": GRID}]
    forms[1]["sform"] = nib.load(nifti(tmp_path / "q.nii", MASK, **forms[0])).get_qform()
    own, other = forms if has_two_forms == "scan" else forms[::-1]
    scan = nifti(tmp_path / "scan.nii", MASK + np.float32(1), **own)
    case = Case("a", (scan,), nifti(tmp_path / "label.nii", MASK, **other))
    image = case.read_image()
    assert np.array_equal(case.read_label(image.shape, image.affine).array + 1, image.array)


def test_a_label_that_one_form_would_mirror_is_refused(tmp_path):
    mirrored = GRID @ from_matvec(np.diag([-1, 1, 1]), [len(MASK) - 1, 0, 0])
    case = Case(
        "a", (nifti(tmp_path / "a.nii", voxels(), GRID, qform=mirrored),), nifti(tmp_path / "b.nii", MASK, mirrored)
    )
    with pytest.raises(UserError, match="LAS and RAS by their sforms, but both are LAS by their qforms"):
        case.read_label(MASK.shape, GRID)


def test_a_label_of_another_size_is_refused_where_no_header_places_it(tmp_path):
    scan, label = nifti(tmp_path / "a.nii", voxels(), np.eye(4)), nifti(tmp_path / "b.nii", MASK[::2, ::2], np.eye(4))
    with pytest.raises(UserError, match="blank headers that cannot align"):
        Case("a", (scan,), label).read_label(MASK.shape, np.eye(4))


@pytest.mark.parametrize("angle", [0, 0.3, 1.2])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
def test_the_shape_in_ras_is_known_without_turning_the_voxels(order, angle):
    affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(angle)[:, order] * [1, -2, 3])
    volume = Volume(np.zeros((1, 2, 3, 4)), affine)
    assert volume.ras_shape == volume.to_ras().shape


@pytest.mark.parametrize("affine", [GRID * [-1, -1, 1, 1], from_matvec(nib.eulerangles.euler2mat(2, 1) * [1, -2, 3])])
def test_the_short_way_to_a_small_nifti_passes_only_what_nibabel_reads_alike_and_in_silence(affine, tmp_path, log):
    content = nifti(tmp_path / "a.nii", MASK[:4, :3, :2], affine, qform=affine).read_bytes()
    places = (*range(4), *range(40, 124), *range(252, 328), *range(344, 352))
    changed = [content[:n] + bytes([content[n] ^ bit]) + content[n + 1 :] for n in places for bit in (1, 4, 64, 128)]
    packed, path, taken = gzip.compress(content), tmp_path / "b.nii.gz", []
    for own in (packed, packed[:-4], packed[:-8] + bytes(8), *map(gzip.compress, (content[:-1], *changed))):
        path.write_bytes(own)
        if quick := read_plain_nifti(path):
            full = read_nifti(path)
            assert quick.array.dtype == full.array.dtype and quick.array.flags.writeable and full.scaling is None
            assert np.array_equal(quick.array, full.array) and quick.affine.tobytes() == full.affine.tobytes()
        taken.append(bool(quick))
    assert taken[:4] == [True, False, False, False] and 100 < sum(taken) < len(taken) - 100
    assert not log.text


@pytest.mark.parametrize("order", "CF")
def test_a_label_of_one_voxel_is_found_wherever_it_lies(order):
    for place in np.ndindex(1, 2, 3, 2):
        array = np.full((1, 2, 3, 2), 4, np.int16, order)
        array[place] = 300
        assert present_labels(array) == present_labels(array[:, ::-1]) == [4, 300]

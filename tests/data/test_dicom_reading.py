import shutil
import struct

import numpy as np
import pytest
from monai.data import ITKReader
from nibabel.affines import from_matvec
from pydicom import uid
from scipy.spatial.transform import Rotation

from monai_gen.data import read_data_list, read_image
from monai_gen.data.io.formats import read_volume
from monai_gen.data.io.listing import list_volumes
from monai_gen.errors import UserError
from tests.data.dicom_files import AXIAL, assert_same_in_the_world, enhanced, placed, save, series, tags, voxels
from tests.support import save_nifti

OBLIQUE = from_matvec(Rotation.from_euler("xyz", [10, 20, 30], True).as_matrix() * [0.7312, 0.9, 3.27], [9, -50, 1200])
TILTED = AXIAL @ from_matvec([[1, 0, 0], [0, np.cos(0.35), 0], [0, np.sin(0.35) / 2, 1]])
CORONAL = AXIAL[:, [0, 2, 1, 3]]
GRIDS = {"axial": AXIAL, "oblique": OBLIQUE, "tilted": TILTED, "coronal": CORONAL, "descending": AXIAL * [1, 1, -1, 1]}
INDEX = {"SOPClassUID": uid.MediaStorageDirectoryStorage, "Modality": None}
SCOUT = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], **placed(CORONAL, 0)}


@pytest.mark.parametrize("grid", GRIDS)
def test_each_slice_lies_where_its_own_tags_say(grid, tmp_path):
    order, slopes = np.random.default_rng(0).permutation(12), [1, *[0.002] * 5, *[90] * 6]
    shuffled, expected = voxels()[..., order], np.empty(voxels().shape)
    expected[..., order] = shuffled * np.array(slopes)

    def each(k):
        return {"RescaleSlope": slopes[k], "RescaleIntercept": 0, "SliceThickness": 3 + k // 6}

    folder = series(tmp_path / "a", shuffled, GRIDS[grid], depths=order, each=each)
    file = enhanced(tmp_path / "b/IM1", shuffled, order, GRIDS[grid], slopes=slopes)
    for path in (folder, file, file.parent):
        assert_same_in_the_world(read_image(path), expected, GRIDS[grid])


@pytest.mark.parametrize(
    "options",
    [
        {"affine": OBLIQUE, "RescaleSlope": 1.37, "RescaleIntercept": -3.3},
        {"PhotometricInterpretation": "MONOCHROME1", "Modality": "MR"},
        {"depths": np.arange(12) + np.arange(12) % 3 / 100},
    ],
)
def test_what_itk_read_rightly_has_the_same_voxels_and_grid(options, tmp_path):
    """Caches and begun runs are known by these."""
    reader, volume = ITKReader(), read_image(series(tmp_path, **options))
    array, meta = reader.get_data(reader.read(tmp_path))
    assert np.array_equal(volume.array[0], array.astype(np.float32))
    np.testing.assert_allclose(volume.affine, meta["affine"], atol=1e-7, rtol=0)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEG2000Lossless])
def test_compressed_slices_are_read(syntax, tmp_path):
    array = voxels(shape=(32, 32, 2))
    series(tmp_path, array, finish=lambda item: item.compress(syntax))
    assert_same_in_the_world(read_image(tmp_path), array, AXIAL)


def test_older_multi_frame_files_are_placed_by_their_offsets(tmp_path):
    dose = {"Modality": "RTDOSE", "GridFrameOffsetVector": list(range(0, 36, 3)), "DoseGridScaling": 0.5}
    assert_same_in_the_world(
        read_image(save(tmp_path / "a", voxels(), **dose, **placed(AXIAL, 0))), voxels() / 2, AXIAL
    )
    spect = {"DetectorInformationSequence": [tags(**placed(AXIAL, 0))], "SpacingBetweenSlices": -3}
    assert_same_in_the_world(read_image(save(tmp_path / "b", voxels(), **spect)), voxels(), GRIDS["descending"])


def test_echoes_and_times_are_channels_that_must_be_chosen(tmp_path):
    both = np.stack([voxels(1), voxels(2)])
    for echo, array in enumerate(both):
        # The echoes take turns to come first, so only their echo numbers tell them apart.
        numbers = [2 * k + (echo + k) % 2 for k in range(12)]
        each = [{"InstanceNumber": number, "EchoNumbers": echo} for number in numbers].__getitem__
        series(tmp_path / "echoes", array, name=f"{echo}-{{}}", each=each)
        series(tmp_path / "times", array, name=f"{1 - echo}-{{}}", TemporalPositionIdentifier=echo + 1)
    enhanced(tmp_path / "file", np.dstack(both), [*range(12)] * 2, echoes=[5] * 12 + [9] * 12)
    for path in tmp_path.iterdir():
        assert_same_in_the_world(read_image(path, [0, 1]), both, AXIAL)
        with pytest.raises(UserError, match="2 volumes at repeated positions.*--channels"):
            read_image(path)


def csa_header(**values):
    """Siemens' second layout: a name and a list of texts for each entry."""
    content = b"SV10\4\3\2\1" + struct.pack("<2I", len(values), 77)
    for name, (kind, items) in values.items():
        content += struct.pack("<64si4s3i", name.encode(), len(items), kind, 0, len(items), 77)
        content += b"".join(struct.pack("<4i8s", 8, 8, 77, 8, str(item).encode()) for item in items)
    return content


@pytest.mark.parametrize("direction", [1, -1])
def test_mosaics_are_cut_into_their_slices(direction, tmp_path):
    array, affine = voxels(shape=(10, 8, 5)), AXIAL * [1, 1, direction, 1]
    sheet = np.zeros((30, 24), np.int16)
    for k in range(5):
        sheet[k % 3 * 10 :, k // 3 * 8 :][:10, :8] = array[..., k]

    def siemens(item):
        header = csa_header(NumberOfImagesInMosaic=(b"US", [5]), SliceNormalVector=(b"FD", [0, 0, direction]))
        item.private_block(0x29, "SIEMENS CSA HEADER", create=True).add_new(0x10, "OB", header)

    def uih(item):
        slices = [tags(**placed(affine, k)) for k in range(5)]
        item.private_block(0x65, "Image Private Header", create=True).add_new(0x51, "SQ", slices)

    own = placed(affine @ from_matvec(np.eye(3), [-10, -8, 0]), 0) | {"SpacingBetweenSlices": 3}
    for kind, pixels, finish in (("MOSAIC", sheet, siemens), ("VFRAME", sheet[:, :16], uih)):
        own["ImageType"] = ["ORIGINAL", "PRIMARY", kind]
        assert_same_in_the_world(read_image(save(tmp_path / kind, pixels, finish=finish, **own)), array, affine)
        with pytest.raises(UserError, match="mosaic.*private tags"):
            read_image(save(tmp_path / "anonymised", pixels, **own))


def test_what_lies_beside_a_series_is_left_out_and_named(tmp_path, log):
    series(tmp_path)
    picture = voxels(5)[..., 0]
    save(tmp_path / "RS.dcm", SOPClassUID=uid.RTStructureSetStorage, Modality="RTSTRUCT")
    save(tmp_path / "scout.dcm", picture, **SCOUT)
    save(tmp_path / "reference.dcm", picture, **placed(CORONAL, 0))
    save(tmp_path / "report.dcm", picture, SeriesInstanceUID="2.25.9")
    save(tmp_path / "dose.dcm", picture, Modality="RTDOSE", SeriesInstanceUID="2.25.8", **placed(AXIAL, 0))
    shutil.copy(tmp_path / "im03.dcm", tmp_path / "twice.dcm")
    assert_same_in_the_world(read_image(tmp_path), voxels(), AXIAL)
    assert all(f"{name}.dcm" in log.text for name in ("scout", "reference", "report", "dose", "twice"))


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def as_video(item):
    item.compress(uid.RLELossless)
    item.file_meta.TransferSyntaxUID = uid.MPEG2MPML


def drifting(k):
    return placed(AXIAL @ from_matvec(np.eye(3), [k % 2, 0, 0]), k)


FAULTS = {
    "missing, after im04": lambda folder: (series(folder) / "im05.dcm").unlink(),
    "spacing changes": lambda folder: series(folder, depths=np.cumsum([1] * 6 + [1.08] * 6)),
    "2 DICOM series": lambda folder: series(series(folder), name="b{}", SeriesInstanceUID="2.25.9"),
    "2 stacks": lambda folder: series(series(folder), affine=CORONAL, name="b{}"),
    "repeated at some positions": lambda folder: series(series(folder), voxels(1)[..., :4], name="b{}"),
    "12 volumes at repeated positions": lambda folder: series(folder, depths=[0] * 12),
    "sideways": lambda folder: series(folder, each=drifting),
    "without a position": lambda folder: series(folder, ImagePositionPatient=None),
    "no PixelSpacing": lambda folder: series(folder, PixelSpacing=None),
    "im11.dcm is truncated": lambda folder: cut(series(folder) / "im11.dcm", -20),
    "im00.dcm is truncated": lambda folder: cut(series(folder) / "im00.dcm", 400),
    "im09.dcm is truncated": lambda folder: cut(series(folder) / "im09.dcm", 0),
    "compressed as 'MPEG2": lambda folder: series(folder, finish=as_video),
    "contours": lambda folder: save(folder / "a", SOPClassUID=uid.RTStructureSetStorage, Modality="RTSTRUCT"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_series_that_is_no_volume_is_refused_with_its_cause(cause, tmp_path):
    FAULTS[cause](tmp_path / "a")
    with pytest.raises(UserError, match=cause):
        read_image(tmp_path / "a")


def test_no_patient_vanishes_from_a_folder_of_cases(tmp_path):
    for name in ("mac", "nested/study/series", "bare", "disc/DICOM/1", "loose"):
        series(tmp_path / name, name="IM{}")
    for path in list((tmp_path / "mac").iterdir()):
        path.with_name(f"._{path.name}").write_bytes(bytes(200))
    for path in (tmp_path / "bare").iterdir():
        content = path.read_bytes()
        path.write_bytes(content[144 + int.from_bytes(content[140:144], "little") :])
    for number in range(9):
        (tmp_path / f"loose/A{number}.txt").write_text("a note")
    save(tmp_path / "disc/DICOMDIR", **INDEX)
    save(tmp_path / "disc/DICOM/2/IM1", voxels()[..., 0], SeriesInstanceUID="2.25.9", **SCOUT)
    save_nifti(tmp_path / "a.nii.gz", voxels(), AXIAL).rename(tmp_path / "shouted.Nii.gz")
    cases = read_data_list(tmp_path, modality="ct").cases
    assert [case.name for case in cases] == ["bare", "disc", "loose", "mac", "nested", "shouted"]
    for case in (*cases, *read_data_list(tmp_path / "disc", modality="ct").cases):
        assert_same_in_the_world(case.read_image(), voxels(), AXIAL)


def test_each_series_of_a_study_is_a_case_and_its_scout_is_named(tmp_path, log):
    save(tmp_path / "DICOMDIR", **INDEX)
    save(tmp_path / "study/scout/IM1", voxels()[..., 0], **SCOUT)
    folders = [series(tmp_path / f"study/{number}", SeriesInstanceUID=f"2.25.{number}") for number in (1, 2)]
    assert [case.images[0] for case in read_data_list(tmp_path, modality="ct").cases] == folders
    assert "study/scout" in log.text


def test_radiographs_are_a_case_each_and_look_as_in_a_viewer(tmp_path):
    picture = voxels()[..., 0]
    files = [save(tmp_path / f"{n}.dcm", picture, SeriesInstanceUID=f"2.25.{n}", PixelSpacing=[2, 3]) for n in (1, 2)]
    volume = read_volume(files[0]).to_ras()
    assert list_volumes(tmp_path) == files and volume.spacing == (3, 2, 1)
    assert np.array_equal(np.rot90(volume.array[0, ..., 0]), picture.T)


def test_ct_that_is_shown_inverted_stays_in_hu(tmp_path):
    shown = {"PhotometricInterpretation": "MONOCHROME1", "RescaleSlope": 1, "RescaleIntercept": -1024}
    assert_same_in_the_world(
        read_image(series(tmp_path, (voxels() + 1024).astype(np.uint16), **shown)), voxels(), AXIAL
    )


def region(side, delta, across=3):
    corners = {f"RegionLocation{name}": side * ("Max" in name) for name in ("MinX0", "MinY0", "MaxX1", "MaxY1")}
    units = {"PhysicalUnitsXDirection": across, "PhysicalUnitsYDirection": 3}
    return tags(**corners, **units, PhysicalDeltaX=delta, PhysicalDeltaY=2 * delta)


@pytest.mark.parametrize(
    ("stated", "spacing"),
    [
        ({"SequenceOfUltrasoundRegions": [region(9, 0.5, across=4), region(2, 0.1), region(7, 0.02)]}, (0.2, 0.4)),
        ({"ImagerPixelSpacing": [0.4, 0.2]}, (0.2, 0.4)),
        ({"NominalScannedPixelSpacing": [0.4, 0.2]}, (0.2, 0.4)),
        ({"ImagePlanePixelSpacing": [0.4, 0.2]}, (0.2, 0.4)),
        ({"PixelAspectRatio": [2, 1]}, (1, 2)),
        ({}, (1, 1)),
    ],
)
def test_the_size_of_a_pictures_pixels_is_read_or_its_file_is_named(stated, spacing, tmp_path, log):
    picture = read_image(save(tmp_path / "a.dcm", voxels()[..., 0], Modality="US", **stated))
    assert picture.spacing[:2] == pytest.approx(spacing)
    assert ("a.dcm gives no size" in log.text) == (spacing[0] == 1)

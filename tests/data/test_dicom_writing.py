import highdicom
import itk
import numpy as np
import pydicom
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from monai_gen.data import Volume, read_image
from monai_gen.data.intensity import Channel
from monai_gen.data.io.dicom import writing
from monai_gen.data.io.dicom.writing import write_dicom
from monai_gen.errors import UserError

SHAPE = (7, 6, 5)
FLIP = np.diag([-1.0, -1, 1, 1])
TURN = Rotation.from_euler("xyz", [20, -35, 70], degrees=True).as_matrix()
GRIDS = {
    "ras": from_matvec(np.diag([0.7, 1.5, 3]), [-100.3, 20, 5]),
    "left-handed": from_matvec(np.diag([-0.7, 1.5, 3]), [9, 0, -1234.5]),
    "oblique": from_matvec(TURN @ np.diag([0.7, 1.5, 3]), [1, 2, 3]).astype(np.float32).astype(float),
    "sagittal": from_matvec(np.diag([0.7, 1.5, 3])[[2, 0, 1]], [1, 2, 3]),
}
CHANNELS = [Channel(name=name, modality=name) for name in ("ct", "mri_t1", "pet", "unknown")]


def sample(affine=GRIDS["ras"], shape=SHAPE):
    rng = np.random.default_rng(0)
    scales = np.reshape([2000, 1400, 12, 0.003], (4, 1, 1, 1))
    image = ((rng.random((4, *shape)) - np.reshape([0.5, 0, 0, 0.1], (4, 1, 1, 1))) * scales).astype(np.float32)
    label = rng.choice(np.array([0, 3, 300], np.int16), (1, *shape))
    return Volume(image, affine), Volume(label, affine)


def read_by_itk(folder):
    names = itk.GDCMSeriesFileNames.New()
    names.SetDirectory(str(folder))
    reader = itk.ImageSeriesReader[itk.Image[itk.F, 3]].New(FileNames=names.GetInputFileNames())
    reader.Update()
    image = reader.GetOutput()
    matrix = itk.array_from_matrix(image.GetDirection()) * np.array(image.GetSpacing())
    return Volume(itk.array_from_image(image).T[None], FLIP @ from_matvec(matrix, np.array(image.GetOrigin())))


def labels_by_frame(path, grid):
    """Each frame's pixels, put where its own position says, with the label id of its description."""
    item, label = pydicom.dcmread(path), np.zeros(grid.shape, int)
    frames = item.pixel_array.reshape(-1, item.Rows, item.Columns)
    for pixels, group in zip(frames, item.PerFrameFunctionalGroupsSequence, strict=True):
        place = apply_affine(np.linalg.inv(FLIP @ grid.affine), group.PlanePositionSequence[0].ImagePositionPatient)
        np.testing.assert_allclose(place, [0, 0, round(place[2])], atol=1e-3)
        segment = item.SegmentSequence[group.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1]
        label[pixels.T > 0, round(place[2])] = int(segment.SegmentDescription.split(":")[0].split()[1])
    return label


@pytest.mark.parametrize("grid", GRIDS)
def test_itk_reads_what_was_returned_for_the_nifti(grid, tmp_path):
    image, label = sample(GRIDS[grid])
    held = write_dicom(tmp_path / "a", image, label, channels=CHANNELS).to_ras()
    for number, values in enumerate(image.to_ras().array):
        found = read_by_itk(tmp_path / f"a/image_{number}").to_ras()
        assert np.array_equal(found.array[0], held.array[number]) and found.has_grid(held.shape, held.affine)
        assert np.abs(held.array[number] - values).max() <= (np.abs(values).max() / 30000 if number else 0.5)
    assert np.array_equal(labels_by_frame(tmp_path / "a/segmentation.dcm", label), label.array[0])


@pytest.mark.parametrize("depth", [1, 5])
def test_a_tilted_stack_and_a_single_slice_come_back(depth, tmp_path):
    affine = GRIDS["ras"] + np.outer([0, 1, 0, 0], [0, 0, 1, 0])
    image, label = sample(affine, (7, 6, depth))
    held = write_dicom(tmp_path / "a", Volume(image.array[:1], affine), label, channels=CHANNELS[:1])
    found = read_image(tmp_path / "a")
    assert np.array_equal(found.array, held.array) and found.has_grid(held.shape, affine)
    assert np.array_equal(labels_by_frame(tmp_path / "a/segmentation.dcm", label), label.array[0])


def test_files_are_valid_marked_and_have_uids_of_their_content(tmp_path, monkeypatch):
    for mode in ("reading_validation_mode", "writing_validation_mode"):
        monkeypatch.setattr(pydicom.config.settings, mode, pydicom.config.RAISE)
    image, label = sample(GRIDS["oblique"])
    other = Volume(image.array + 1, image.affine)
    files = {}
    for run, volume in (("first", image), ("again", image), ("other", other)):
        write_dicom(tmp_path / run / "Doe_Jane_0", volume, label, channels=CHANNELS)
        files[run] = sorted((tmp_path / run).rglob("*.dcm"))
    assert [path.read_bytes() for path in files["first"]] == [path.read_bytes() for path in files["again"]]
    assert not any(b"Doe" in path.read_bytes() for path in files["first"])
    items = [pydicom.dcmread(path) for path in files["first"] + files["other"]]
    assert all(item.SyntheticData == "YES" and item.ImageType[0] == "DERIVED" and str(item) for item in items)
    assert [item.Modality for item in items[:21:5]] == ["CT", "MR", "PT", "OT", "SEG"]
    assert all("Laterality" in item for item in items) and items[10].ImageType[1] == "PRIMARY"
    keywords = ("StudyInstanceUID", "FrameOfReferenceUID", "PatientID", "SeriesInstanceUID", "SOPInstanceUID")
    assert [len({item.get(keyword) for item in items}) for keyword in keywords] == [2, 2, 2, 10, 42]
    sources = highdicom.seg.segread(files["first"][-1]).get_source_image_uids()
    assert {uids[2] for uids in sources} == {item.SOPInstanceUID for item in items[:5]}


@pytest.mark.parametrize("name", ["печень 肝 <3mm", "a" * 70, "left\\right", "two\nlines", ""])
def test_a_name_survives_or_its_change_is_said(name, tmp_path, log):
    write_dicom(tmp_path / "a", *sample(), channels=CHANNELS, label_names={3: name, 300: name + "b"})
    first, second = pydicom.dcmread(tmp_path / "a/segmentation.dcm").SegmentSequence
    assert first.SegmentLabel != second.SegmentLabel and 0 < len(first.SegmentLabel) <= 64
    assert (first.SegmentLabel == name) == name.startswith("печень") == ("label 3," not in log.text)
    assert first.SegmentDescription.split() == ["label", "3:", *name.split()]


def test_a_mask_of_background_gives_an_empty_segmentation(tmp_path):
    image, label = sample()
    write_dicom(tmp_path / "a", image, Volume(label.array * 0, label.affine), channels=CHANNELS)
    assert not pydicom.dcmread(tmp_path / "a/segmentation.dcm").pixel_array.any()


def test_nothing_is_left_of_a_refused_or_failed_sample(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="right angles.*output_format nifti"):
        write_dicom(tmp_path / "a", *sample(GRIDS["ras"] + np.eye(4, k=1) / 10), channels=CHANNELS)
    write_dicom(tmp_path / "b", *sample(shape=(7, 6, 9)), channels=CHANNELS)
    write_dicom(tmp_path / "b", *sample(), channels=CHANNELS)
    monkeypatch.setattr(writing, "segmentation_of", lambda *_, **__: 1 / 0)
    for name in "bc":
        with pytest.raises(ZeroDivisionError):
            write_dicom(tmp_path / name, *sample(shape=(7, 6, 2)), channels=CHANNELS)
    assert {path.name for path in tmp_path.iterdir()} == {"b", ".monai_gen"} and len(
        list(tmp_path.rglob("*.dcm"))
    ) == 21


@pytest.mark.parametrize("file", ["image_0/00001.dcm", "IM0001.dcm"])
def test_a_series_with_an_edited_or_foreign_file_is_left_as_it_is(file, tmp_path):
    write_dicom(tmp_path / "a", *sample(), channels=CHANNELS)
    (tmp_path / "a" / file).write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.dcm")}
    with pytest.raises(UserError, match=file):
        write_dicom(tmp_path / "a", *sample(shape=(7, 6, 2)), channels=CHANNELS)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.dcm")} == before

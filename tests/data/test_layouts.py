"""Folders are read rightly, by patterns where need be, or are refused with patterns that work."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from monai_gen.data import check_data, read_data_list, read_image
from monai_gen.data.labels.mapping import LabelMapper, map_masks
from monai_gen.data.patients import patients_of
from monai_gen.errors import UserError
from tests.data.label_files import ct, in_ras, label_of, listed, nifti, organs, painted, rtstruct, series

IDS = {"liver": 1, "spleen": 2, "tumour": 3}
PATIENTS = ("01", "02", "03")
GUIDE = (Path(__file__).parents[2] / "docs/data.md").read_text()


def write(folder, name, kind):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    is_organ = [organ for organ in IDS if organ in path.name]
    array = ct(len(list(folder.rglob("*")))) if kind != "label" else organs()[is_organ[0]] if is_organ else painted(IDS)
    if name.endswith(".png"):
        Image.fromarray(array[..., 4].astype(np.uint8)).save(path)
    elif name.endswith("/"):
        series(path, array, series_uid=f"2.25.{len(list(folder.rglob('*')))}")
    elif ".nii" in name:
        nifti(path, array * np.ones(1, np.uint8))
    else:
        path.write_text("notes")
    return path


def build(folder, layout):
    """Writes a layout for each patient, for whom # stands. Returns each case's scans and labels."""
    cases, others = layout
    expected = set()
    for patient in PATIENTS:
        grade = "LGG" if patient == "03" else "HGG"
        for name in others:
            write(folder, name.replace("#", patient), "other")
        for case in cases:
            scans, labels = (
                [name.replace("#", patient).replace("%", grade) for name in own.split("|")] for own in case
            )
            files = [write(folder, name, "image") for name in scans], [write(folder, name, "label") for name in labels]
            expected.add(tuple(map(frozenset, files)))
    return expected


def found_in(data_list):
    assert not data_list.problems
    return {(frozenset(c.images), frozenset(file.path for file in c.masks.files)) for c in data_list.cases}


def settings_in(flags):
    words = shlex.split(flags)
    return {name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True)}


def each(template, words):
    return "|".join(template.replace("@", word) for word in words.split())


OLD, NEW = "flair t1 t1ce t2", "t1c t1n t2f t2w"
PUBLIC = {
    "BraTS up to 2021": ([(each("BraTS20_0#/BraTS20_0#_@.nii", OLD), "BraTS20_0#/BraTS20_0#_seg.nii")], []),
    "BraTS under `HGG/` and `LGG/`": (
        [(each("%/Brats18_2013_#_1/Brats18_2013_#_1_@.nii.gz", OLD), "%/Brats18_2013_#_1/Brats18_2013_#_1_seg.nii.gz")],
        ["survival_data.csv"],
    ),
    "BraTS from 2023": (
        [
            (each(f"{name}/{name}-@.nii.gz", NEW), f"{name}/{name}-seg.nii.gz")
            for name in ("BraTS-GLI-000#-000", "BraTS-GLI-000#-001")
        ],
        [],
    ),
    "BIDS": (
        [(each("sub-#/anat/sub-#_@.nii.gz", "T1w FLAIR"), "derivatives/manual/sub-#/anat/sub-#_desc-a_dseg.nii.gz")],
        ["sub-#/anat/sub-#_T1w.json", "participants.tsv"],
    ),
    "BIDS with sessions": (
        [
            (f"sub-#/{own}/anat/sub-#_{own}_T1w.nii.gz", f"derivatives/m/sub-#/{own}/anat/sub-#_{own}_dseg.nii.gz")
            for own in ("ses-1", "ses-2")
        ],
        ["dataset_description.json"],
    ),
    "ACDC": (
        [(f"patient0#/patient0#_frame{t}.nii.gz", f"patient0#/patient0#_frame{t}_gt.nii.gz") for t in ("01", "1#")],
        ["patient0#/patient0#_4d.nii.gz", "patient0#/Info.cfg"],
    ),
    "KiTS": ([("case_000#/imaging.nii.gz", "case_000#/segmentation.nii.gz")], ["kits.json"]),
    "TotalSegmentator": ([("s00#/ct.nii.gz", each("s00#/segmentations/@.nii.gz", "liver tumour"))], ["meta.csv"]),
}
NOT_UNDERSTOOD = {
    **{name: PUBLIC[name] for name in ("BraTS under `HGG/` and `LGG/`", "BIDS", "BIDS with sessions", "ACDC")},
    "a folder for each contrast": ([(each("@/p#.nii.gz", "T1 T2"), "seg/p#.nii.gz")], []),
    "a folder for each phase": ([(f"P#/{own}/ct.nii", f"P#/{own}/seg.nii") for own in ("pre", "post")], []),
    "masks beside pictures": ([(f"{own} (#).png", f"{own} (#)_mask.png") for own in ("benign", "cyst")], []),
    "masks by another name": ([("volume-#.nii", "drawn-#.nii")], []),
    "numbered scans and labels": ([("image_#.nii", "label_#.nii")], []),
    "organs beside scans": ([("p_#.nii", each("p_#_@.nii", "liver left_tumour"))], []),
    "masks with a suffix": ([("images/a#.png", "masks/a#_segmentation.png")], []),
    "masks in a subfolder": ([("a#.nii", "outlines/a#.nii")], []),
    "other folders' names": ([("train/img/img00#.nii", "train/gt/label00#.nii")], []),
    "numbers that are no id": ([("images/#_training.png", "1st_manual/#_manual1.png")], []),
    "organs beside a series": ([("p#/ct/", each("p#/@.nii.gz", "liver tumour"))], []),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_guides_lines_read_public_data_sets(name, tmp_path, log):
    expected = build(tmp_path, PUBLIC[name])
    settings = settings_in(re.search(rf"\| {re.escape(name)} \| `(.*)` \|", GUIDE)[1])
    data_list = read_data_list(tmp_path, **settings)
    assert found_in(data_list) == expected and all(case.modality for case in data_list.cases)
    patients = {(case.fields["patient"], str(case.images[0].relative_to(tmp_path))) for case in data_list.cases}
    assert len(dict(patients)) == len(PATIENTS) and all(patient in path for patient, path in patients)
    assert all(Path(other.replace("#", "02")).name in log.text for other in PUBLIC[name][1])
    masks = read_data_list(tmp_path, masks_only=True, label_pattern=settings["label_pattern"])
    assert {case.label for case in masks.cases} == {case.label for case in data_list.cases}


@pytest.mark.parametrize("name", NOT_UNDERSTOOD)
def test_a_refusal_gives_patterns_that_work(name, tmp_path):
    expected = build(tmp_path, NOT_UNDERSTOOD[name])
    with pytest.raises(UserError, match="--image_pattern") as refusal:
        read_data_list(tmp_path)
    data_list = read_data_list(tmp_path, **settings_in(str(refusal.value).splitlines()[-1]))
    assert found_in(data_list) == expected
    if name in PUBLIC:
        assert len({case.fields["patient"] for case in data_list.cases}) == len(PATIENTS)


@pytest.mark.parametrize(
    ("scan", "label"),
    [
        ("ISIC2018_Input/ISIC_#.png", "ISIC2018_GroundTruth/ISIC_#_segmentation.png"),
        ("PANCREAS_#/1-1/", "TCIA_labels/label#.nii.gz"),
    ],
)
def test_suggested_patterns_do_not_make_a_cohort_one_patient(scan, label, tmp_path):
    build(tmp_path, ([(scan, label)], []))
    with pytest.raises(UserError, match="3 case.s., 3 with a label") as refusal:
        read_data_list(tmp_path)
    cases = read_data_list(tmp_path, modality="ct", **settings_in(str(refusal.value).splitlines()[-1])).cases
    assert len(set(patients_of(cases).values())) == 3
    assert all(re.findall(r"\d+", case.label.name) == [case.name[-2:]] for case in cases)


def test_jpeg_masks_are_known_by_their_pixels(tmp_path):
    for number in range(3):
        scan = np.random.default_rng(number).integers(0, 256, (32, 32), np.uint8)
        Image.fromarray(scan).save(tmp_path / f"{number}.jpg")
        Image.fromarray(scan.T).save(tmp_path / f"{number}_x.jpg")
    assert len(read_data_list(tmp_path, modality="unknown").cases) == 6
    for number in range(3):
        Image.fromarray(np.pad(np.full((10, 10), 255, np.uint8), 11)).save(tmp_path / f"{number}_x.jpg")
    with pytest.raises(UserError, match="_x.jpg, among its scans"):
        read_data_list(tmp_path, modality="unknown")


@pytest.mark.parametrize(
    ("image", "label", "cause"),
    [
        ("{patient}/{patient}_{contrast}.nii", None, "seg.nii, which is a mask"),
        ("{subject}/a.nii", None, "has {subject}"),
        ("../{case}.nii", None, "starts inside"),
        ("{patient}/t1.nii", None, "fits no volume"),
        (None, "{patient}/*_seg.nii", "Set image_pattern too"),
        ("{patient}/*_t*.nii", "{patient}/*_seg.nii", "several files as one"),
        ("{patient}/*_t1.nii", "{case}/*_seg.nii", "image_pattern needs it too"),
        ("{patient}/*_t1.nii", "BraTS20_001/*_seg.nii", "would share a label"),
        ("{patient}/*_{contrast}.nii", "{patient}/*_{label}.nii", "equally well"),
    ],
)
def test_patterns_that_would_misread_are_refused(image, label, cause, tmp_path):
    build(tmp_path, PUBLIC["BraTS up to 2021"])
    with pytest.raises(UserError, match=re.escape(cause)):
        read_data_list(tmp_path, image_pattern=image, label_pattern=label)


@pytest.mark.parametrize("patterns", [{}, {"image_pattern": "{case}/ct.nii", "label_pattern": "{case}/{label}.nii"}])
def test_a_lesion_stays_inside_its_organ_whatever_their_names(patterns, tmp_path):
    nifti(tmp_path / "p1/ct.nii", ct())
    for name, own in (("cyst", "tumour"), ("liver", "liver")):
        nifti(tmp_path / f"p1/{name}.nii", organs()[own] * 1)
    (case,) = read_data_list(tmp_path, **patterns).cases
    assert np.array_equal(label_of(case), in_ras(painted({"liver": 2, "tumour": 1})))


@pytest.mark.parametrize(
    ("scans", "patients"),
    [
        (["a/ct.nii", "b/ct.nii"], ["a", "b"]),
        (["train/ct.nii", "test/ct.nii"], [None, None]),
        (["images/a.nii", "images/b.nii"], [None, None]),
        (["a/plain/", "a/venous/", "b/plain/"], ["a", "a", "b"]),
        (["test/a/ct/", "train/b/ct/", "train/c/ct/"], ["a", "b", "c"]),
        (["export/a/", "export/b/"], ["a", "b"]),
    ],
)
def test_only_a_patients_folder_names_a_patient(scans, patients, tmp_path):
    for name in scans:
        write(tmp_path, name, "image")
    cases = sorted(read_data_list(tmp_path).cases, key=lambda case: case.images)
    assert [case.fields.get("patient") for case in cases] == patients


@pytest.mark.parametrize("scan", ["ct.nii", "dicom/"])
@pytest.mark.parametrize("label", ["seg.nii", "segmentations/liver.nii"])
@pytest.mark.parametrize("masks_only", [False, True])
def test_one_patients_folder_is_one_case(scan, label, masks_only, tmp_path):
    write(tmp_path, scan, "image")
    path = write(tmp_path, label, "label")
    (case,) = read_data_list(tmp_path, masks_only=masks_only).cases
    assert [file.path for file in case.masks.files] == [path] and case.images == (tmp_path / scan,) * (not masks_only)


def test_a_pattern_may_name_slices_and_contours(tmp_path):
    scan = series(tmp_path / "p1/ct", ct())
    path = rtstruct(tmp_path / "p1/plan/rs.dcm", organs())
    data_list = read_data_list(tmp_path, image_pattern="{patient}/ct/*", label_pattern="{patient}/plan/*.dcm")
    assert found_in(data_list) == {(frozenset([scan]), frozenset([path]))}
    assert found_in(read_data_list(tmp_path / "p1")) == found_in(data_list)


def test_pictures_of_slices_are_named_and_never_taken_for_organs(tmp_path, log):
    series(tmp_path / "p1/ct", ct())
    for number in range(3):
        write(tmp_path, f"p1/Ground/z_{number}.png", "label")
    assert read_data_list(tmp_path).cases[0].label is None and "p1/Ground/" in log.text
    (problem,) = read_data_list(listed(tmp_path, [{"image": "p1/ct", "label": "p1/Ground"}])).problems
    assert "pictures of slices" in problem


def test_a_mask_with_soft_edges_is_not_taken_for_a_scan(tmp_path):
    for number in range(3):
        nifti(tmp_path / f"{number}.nii", ct(number))
        nifti(tmp_path / f"{number}_mask.nii", ndimage.gaussian_filter(organs()["liver"].astype(np.float32), 1))
    with pytest.raises(UserError, match="_mask.nii, among its scans"):
        read_data_list(tmp_path)


def test_one_stray_volume_does_not_stand_for_a_cohort(tmp_path):
    build(tmp_path, PUBLIC["KiTS"])
    write(tmp_path, "atlas.nii", "image")
    with pytest.raises(UserError, match="case_0001|segmentation"):
        read_data_list(tmp_path)


def test_patterns_are_found_for_a_large_folder(tmp_path):
    scan, mask = (write(tmp_path / "one", f"{kind}.nii", kind) for kind in ("image", "label"))
    (tmp_path / "data").mkdir()
    for number in range(300):
        (tmp_path / f"data/volume-{number}.nii").hardlink_to(scan)
        (tmp_path / f"data/segmentation-{number}.nii").hardlink_to(mask)
    with pytest.raises(UserError, match="300 case.s., 300 with a label"):
        read_data_list(tmp_path / "data")


def test_nnunets_colour_pictures(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8)
    (tmp_path / "imagesTr").mkdir()
    Image.fromarray(pixels).save(tmp_path / "imagesTr/a_0000.png")
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": dict(enumerate("RGB"))}))
    (case,) = read_data_list(tmp_path).cases
    assert np.array_equal(np.sort(case.read_image().array.reshape(3, -1)), np.sort(pixels.reshape(-1, 3).T))


def test_a_sound_file_in_another_format_is_not_called_damaged(tmp_path):
    np.savez(tmp_path / "a.npz", image=ct())
    for read in (lambda: read_image(tmp_path / "a.npz"), lambda: read_data_list(tmp_path)):
        with pytest.raises(UserError, match="format .*read. Convert to NIfTI"):
            read()


@pytest.mark.parametrize("target", ["gtv", 1])
@pytest.mark.parametrize("form", ["files", "header", "table", "label_names"])
def test_aliases_merge_labels(form, target, tmp_path):
    names = {1: "GTV", 2: "spleen", 3: "GTV_1"}
    nifti(tmp_path / "ct.nii", ct())
    label = str(nifti(tmp_path / "map.nii", painted(IDS), names=names if form == "header" else None))
    if form == "files":
        label = {names[IDS[own]]: str(nifti(tmp_path / f"{own}.nii", organs()[own] * 1)) for own in IDS}
        target = "GTV"
    content = {"training": [{"image": "ct.nii", "label": label}], "labels": names if form == "table" else {}}
    source, given = listed(tmp_path, content), {"label_names": names if form == "label_names" else None}
    data = check_data(read_data_list(source, modality="ct", aliases={"GTV_1": target}), **given)
    assert data.label_names == {1: "GTV", 2: "spleen"}
    assert np.array_equal(label_of(data.train[0]), in_ras(painted({"liver": 1, "spleen": 2, "tumour": 1})))
    with pytest.raises(UserError, match="aliases has 'GTV_2'.*Did you mean"):
        check_data(read_data_list(source, modality="ct", aliases={"GTV_2": target}), **given)


@pytest.mark.parametrize("name", ["dataset.json", "labelsTr/ct.nii.gz"])
@pytest.mark.parametrize("is_edit", [False, True])
def test_mapping_masks_replaces_no_file_of_the_users(name, is_edit, tmp_path):
    nifti(tmp_path / "p1/ct.nii", ct())
    write(tmp_path, "p1/liver.nii", "label")
    arguments = read_data_list(tmp_path / "p1"), LabelMapper(), tmp_path / "out"
    for _ in range(2 * is_edit):
        map_masks(*arguments, add_body=False)
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(UserError, match="in the way"):
        map_masks(*arguments, add_body=False)
    assert mine.read_text() == "mine"


def test_a_patients_id_may_be_a_whole_file_name(tmp_path, log):
    write(tmp_path, "p0.nii.gz", "image")
    (case,) = read_data_list(tmp_path, image_pattern="{patient}", modality="ct").cases
    assert case.fields["patient"] == "p0.nii.gz" and "left out" not in log.text

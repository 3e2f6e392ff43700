"""Nobody is on both sides of a split or a fold, however the data says who is who."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from monai_gen.data import check_data, read_data_list
from monai_gen.data.cases import Case
from monai_gen.data.patients import cases_by_patient, patients_of
from monai_gen.errors import UserError
from monai_gen.few_labels.cases import hold_out_labelled
from monai_gen.nnunet.cases import CaseSet, examine_real_cases
from monai_gen.nnunet.folds import make_folds
from monai_gen.nnunet.patients import trace_patients
from monai_gen.utils.seeding import derive_seed
from tests.data.dicom_files import AXIAL, series
from tests.runner.cohort import Cohort
from tests.support import read_json, save_nifti

SHAPE = (4, 4, 3)


def scan(patient, visit):
    """Its lowest value tells whose it is, whatever the package calls the case."""
    values = np.random.default_rng([patient, visit]).integers(100, 900, SHAPE).astype(np.int16)
    values[0, 0, 0] = patient
    return values


def whose(cases):
    return {int(case.read_image().array.min()) for case in cases}


def write(folder, image, label, values):
    save_nifti(folder / label, (values > 500).astype(np.uint8), AXIAL)
    if image is not None:
        save_nifti(folder / image, values, AXIAL)


def table(folder, rows):
    (folder / "cases.csv").write_text("\n".join(",".join(map(str, row)) for row in [rows[0], *map(dict.values, rows)]))
    return folder / "cases.csv"


def rows_of(folder, visits, columns):
    for number, (patient, visit) in enumerate(visits):
        write(folder, f"i/{number}.nii", f"l/{number}.nii", scan(patient, visit))
    return [{"image": f"i/{n}.nii", "label": f"l/{n}.nii"} | columns(*visit) for n, visit in enumerate(visits)]


def named(folder, visits, name, content=scan):
    for visit in visits:
        write(folder, f"images/{name(*visit)}.nii", f"labels/{name(*visit)}.nii", content(*visit))
    return folder


def in_a_csv_column(folder, visits):
    return {"source": table(folder, rows_of(folder, visits, lambda p, v: {"Patient ID": f"{'0' * v}{p}"}))}


def in_a_json_column(folder, visits):
    (folder / "cases.json").write_text(json.dumps(rows_of(folder, visits, lambda p, v: {"mrn": 7700 + p})))
    return {"source": folder / "cases.json"}


def through_a_chain_of_clues(folder, visits):
    """Visits 0 and 1 share one column, and visits 1 and 2 another."""
    rows = rows_of(folder, visits, lambda p, v: {"subject": f"{p}-{v // 2}", "mrn": f"{p}-{(v + 1) // 2}"})
    return {"source": table(folder, rows)}


def in_dicom_tags(folder, visits):
    for number, (patient, visit) in enumerate(visits):
        series(folder / f"s{number}", scan(patient, visit), PatientID=f"id{patient}", Modality="MR")
        write(folder, None, f"l/{number}.nii", scan(patient, visit))
    return {"source": table(folder, [{"image": f"s{n}", "label": f"l/{n}.nii"} for n in range(len(visits))])}


def in_folders_of_patients(folder, visits):
    for patient, visit in visits:
        series(folder / f"k{patient}" / "abc"[visit], scan(patient, visit), PatientID="Anonymous", Modality="MR")
    return {"source": folder}


def in_a_pattern(folder, visits):
    for patient, visit in visits:
        write(folder, f"k{patient}/{visit}_scan.nii", f"k{patient}/{visit}_truth.nii", scan(patient, visit))
    patterns = {"image_pattern": "{patient}/{case}_scan.nii", "label_pattern": "{patient}/{case}_truth.nii"}
    return {"source": folder} | patterns


def in_bids_names(folder, visits):
    return {"source": named(folder, visits, lambda p, v: f"sub-{p}_ses-{v}")}


def in_frame_names(folder, visits):
    return {"source": named(folder, visits, lambda p, v: f"patient{p:03d}_frame{v:02d}")}


def in_folders_of_numbered_visits(folder, visits):
    for patient, visit in visits:
        name = f"BraTS-GLI-{patient:05d}-{visit:03d}"
        write(folder, f"{name}/{name}-t1n.nii", f"{name}/{name}-seg.nii", scan(patient, visit))
    return {"source": folder}


def as_duplicates(folder, visits):
    return {"source": named(folder, visits, lambda p, v: f"{'abc'[v]}{p}", lambda p, v: scan(p, 0))}


def by_a_column(folder, visits):
    return {"source": table(folder, rows_of(folder, visits, lambda p, v: {"who": p})), "group_by": "who"}


def by_an_expression(folder, visits):
    return {"source": named(folder, visits, lambda p, v: f"{'abc'[v]}{p}"), "group_by": r"\d+"}


SOURCES = [
    in_a_csv_column, in_a_json_column, through_a_chain_of_clues, in_dicom_tags, in_folders_of_patients, in_a_pattern,
    in_bids_names, in_frame_names, in_folders_of_numbered_visits, as_duplicates, by_a_column, by_an_expression,
]  # fmt: skip


@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=4, deadline=None, derandomize=True, phases=[Phase.generate])
@given(others=st.lists(st.integers(1, 3), min_size=2, max_size=5), seed=st.integers(0, 99))
def test_nobody_is_on_both_sides_of_any_split_or_fold(source, others, seed, tmp_path_factory):
    counts = [3, *others]
    visits = [(patient, visit) for patient, count in enumerate(counts) for visit in range(count)]
    options = source(tmp_path_factory.mktemp("cohort"), visits)
    rule = {"group_by": options.pop("group_by", None)}
    listed = read_data_list(**options, modality="mri")
    assert len(listed.cases) == len(visits)

    data = check_data(listed, val_fraction=0.5, seed=seed, **rule)
    splits = [(data.train, data.validation)]
    assert len(set(data.patients.values())) == len(counts)
    if data.labelled:
        few = check_data(hold_out_labelled(listed, val_fraction=0.5, seed=seed, **rule), val_fraction=0, **rule)
        real = examine_real_cases(listed)
        cases = {item.name: item.case for item in real.cases}
        folds = make_folds(real, trace_patients(real, CaseSet(), **rule), seed=seed)
        splits += [(few.train, few.validation), *((map(cases.get, f.train), map(cases.get, f.val)) for f in folds)]
    for trained, held_out in (map(whose, split) for split in splits):
        assert trained and held_out and not trained & held_out


def groups(*paths, **fields):
    cases = [
        Case(str(n), (Path(path),), fields={key: values[n] for key, values in fields.items()})
        for n, path in enumerate(paths)
    ]
    return sorted("".join(names) for names in cases_by_patient(patients_of(cases)).values())


def test_only_what_plainly_names_a_patient_joins_cases():
    assert groups("/d/sub-1/ses-a/T1.nii", "/d/sub-1/ses-b/T1.nii", "/d/sub-10/ses-a/T1.nii") == ["01", "2"]
    assert groups("/d/k7_visit1.nii", "/d/k7_followup.nii", "/d/k8_visit1.nii") == ["01", "2"]
    assert groups("/d/OAS1_0061_MR1.nii", "/d/OAS1_0061_MR2.nii", "/d/OAS1_0062_MR1.nii") == ["01", "2"]
    assert groups("/d/CT_20190001_3.nii", "/d/CT_20190001_6.nii", "/d/b.nii", patient=["K3", "K6", "K7"]) == [*"012"]
    assert groups("/d/2023_001.nii", "/d/2023_002.nii", "/d/2024_001.nii") == [*"012"]
    assert groups("/d/study48213_001.nii", "/d/study48213_002.nii") == ["0", "1"]
    assert groups("/patient1/liver_1.nii", "/patient1/liver_2.nii") == ["0", "1"]
    assert groups("/d/img_slice1.png", "/d/img_slice2.png", "/d/sub-volume_1.nii", "/d/sub-volume_2.nii") == [*"0123"]
    assert groups(*"abcd", patient=["anonymous", "Anonymous", "n/a", "n/a"]) == [*"0123"]
    assert groups(*"abc", patient=[1, 2, 3], mrn=[2, 3, 1]) == [*"012"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("MRN77#/a", "MRN77#/b"),
        ("train/P0#/pre/ct", "train/P0#/post/ct"),
        ("P0#_pre", "P0#_post"),
        ("Mouse#_week1", "Mouse#_week2"),
        ("case#_ED", "case#_ES"),
        ("MRN77#_20200101", "MRN77#_20210304"),
        ("IXI00#-Guys-T1", "IXI00#-Guys-T2"),
        ("T1/p#", "FLAIR/p#"),
        ("visit1/p#", "visit2/p#"),
        ("#_left", "#_right"),
        ("p#/T2/slice1", "p#/T2/slice2"),
        ("p#/scan1_slice1", "p#/scan2_slice1"),
        ("covid19_baseline_#", "covid19_followup_#"),
    ],
)
def test_visits_are_joined_by_their_folder_or_name(first, second):
    paths = [f"/d/{own.replace('#', patient)}.nii" for patient in "123" for own in (first, second)]
    assert groups(*paths) == ["01", "23", "45"]


def test_stated_ids_overrule_names_unless_they_repeat_the_path():
    assert groups("/d/a/sub-01.nii", "/d/b/sub-01.nii", patient=["K1", "K2"]) == ["0", "1"]
    assert groups("/d/sub-01_a.nii", "/d/sub-01_b.nii", patient=["sub-01_a", "sub-01_b"]) == ["01"]


@pytest.mark.parametrize("start", ["site#/", "hospital#/", "class_#/", "Task0#_Liver/"])
def test_the_folders_of_sites_and_large_studies_join_nobody(start):
    assert len(groups(*(f"/d/{start.replace('#', str(n % 3))}{n}.nii" for n in range(6)))) == 6
    cases = [Case(f"{task}_{n}", (Path(f"/d/Task{task}/{n}.nii"),)) for task in range(3) for n in range(20)]
    assert len(set(patients_of(cases).values())) == 60


@pytest.mark.parametrize(
    "column", ["patient_no.", "patient_#", "src_subject_id", "mr_number", "(0010,0020)", "rid", "accession"]
)
def test_an_id_column_has_many_spellings(column):
    assert groups(*"abc", **{column: [7, 7, 8]}) == ["01", "2"]
    assert groups(*"abc", patient_age=[7, 7, 8], pt=["T1", "T1", "T2"]) == [*"012"]


@pytest.mark.parametrize(
    ("keyword", "values"),
    [("PatientID", ["000", "000", "001"]), ("PatientID", ["AnonA", "AnonA", "AnonB"]), ("PatientName", "AAB")],
)
def test_dicom_tags_that_look_anonymous_may_still_tell_patients_apart(keyword, values, tmp_path):
    for number, value in enumerate(values):
        series(tmp_path / "abc"[number], scan(0, number), **{"PatientID": "", keyword: value})
    assert groups(*(tmp_path / name for name in "abc")) == ["01", "2"]


def test_an_anonymisers_constant_id_joins_only_the_series_of_a_study(tmp_path, log):
    for name, study in zip("abc", "112", strict=True):
        series(tmp_path / name, scan(0, ord(name)), PatientID="HOSPITAL", StudyInstanceUID=f"2.25.{study}")
    assert groups(*(tmp_path / name for name in "abc")) == ["01", "2"] and "one DICOM PatientID" in log.text


def test_without_a_repeated_patient_the_split_is_drawn_by_the_cases_names(tmp_path):
    rows = rows_of(tmp_path, [(patient, 0) for patient in range(10)], lambda p, v: {"patient": f"MRN{p}"})
    data = check_data(read_data_list(table(tmp_path, rows), modality="mri"), val_fraction=0.3, seed=5)
    order = sorted(map(str, range(10)), key=lambda name: derive_seed(5, "split", name))
    assert {case.name for case in data.validation} == set(order[:3])


@pytest.mark.parametrize("few_labels", [False, True])
@pytest.mark.parametrize(("num_seen", "num_held_out"), [(2, 3), (5, 1), (6, 3)])
def test_a_drawn_split_holds_out_nobody_whom_the_base_model_saw_if_it_can(few_labels, num_seen, num_held_out, tmp_path):
    rows = rows_of(tmp_path, list(np.ndindex(6, 2)), lambda p, v: {"patient": p})
    listed = read_data_list(table(tmp_path, rows), modality="mri")
    facts = check_data(listed).facts
    first_visits = {facts[str(2 * patient)].scan_digest for patient in range(num_seen)}
    for seed in range(3):
        options = {"val_fraction": 0.5, "seed": seed, "base_scans": first_visits}
        data = check_data(hold_out_labelled(listed, **options)) if few_labels else check_data(listed, **options)
        held_out = whose(data.validation)
        assert len(held_out) == num_held_out and (min(held_out) >= num_seen or num_seen == 6)


@pytest.fixture
def parted_by_fold(tmp_path):
    rows = rows_of(tmp_path, list(np.ndindex(3, 2)), lambda p, v: {"patient": f"MRN{p}", "fold": int(p == v == 1)})
    return read_data_list(table(tmp_path, rows), modality="mri")


@pytest.mark.parametrize("split", [check_data, hold_out_labelled])
def test_a_given_split_that_parts_a_patient_is_refused_by_name(split, parted_by_fold):
    with pytest.raises(UserError, match=r"parts 1 patient\(s\): MRN1 \(training: 2; held out: 3\)"):
        split(parted_by_fold, fold=1)


@pytest.mark.parametrize("fold", [None, 1])
def test_a_run_that_began_with_a_parted_patient_keeps_its_split_and_says_so(fold, parted_by_fold, tmp_path, log):
    run = tmp_path / "run"
    for folder in ("records", "checkpoints/autoencoder"):
        (run / folder).mkdir(parents=True)
    cases = {name: ["validation" if name == "3" else "train", "", {}] for name in "01234"}
    (run / "records/data.json").write_text(json.dumps({"cases": cases}))
    assert len(check_data(parted_by_fold, run_dir=run).validation) == 2 and "keeps" not in log.text

    (run / "checkpoints/autoencoder/step_000000001.pt").touch()
    for listed in (parted_by_fold, hold_out_labelled(parted_by_fold, fold=fold, run_dir=run)):
        log.text = ""
        assert [case.name for case in check_data(listed, fold=fold, run_dir=run).validation] == ["3"]
        assert "which parts 1 patient(s)" in log.text and "MRN1" in log.text


def test_a_run_shows_its_split_and_keeps_it_when_a_visit_is_added(tmp_path):
    cohort = Cohort(tmp_path)
    cohort.train(stages="autoencoder")
    split = read_json(cohort.run / "records/split.json")
    (held,) = split["validation"]
    assert sorted([*split["training"], held]) == [f"p{n}_scan" for n in range(4)]
    cohort.put(5, patient=f"patient {held[1]}")
    for name in ("split", "scans"):
        shutil.copy(cohort.list, cohort.run / f"records/{name}.json")
    cohort.train(stages="autoencoder", accept_changes=True, val_fraction=0.75)
    assert read_json(cohort.run / "records/split.json") == split | {"validation": [held, "p5_scan"]}
    assert (cohort.run / "superseded/edited/records/scans.json").read_bytes() == cohort.list.read_bytes()
    assert (cohort.run / "superseded/edited/records/split.json").read_bytes() == cohort.list.read_bytes()

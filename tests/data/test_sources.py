import json
from pathlib import Path

import numpy as np
import pytest
import yaml

from monai_gen.data import check_data, read_data_list
from monai_gen.data.cases import case_names
from monai_gen.errors import UserError
from tests.support import read_json, save_nifti, scan_pair, write_dataset

CLEAN_CSV = """image,label,patient
imagesTr/case0.nii.gz,labelsTr/case0.nii.gz,Ä1
imagesTr/case1.nii.gz,labelsTr/case1.nii.gz,B
"""
CSV_FORMS = {
    "bom": CLEAN_CSV.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "cp1252": CLEAN_CSV.encode("cp1252"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n").encode(),
    "semicolons": ("sep=;\n" + CLEAN_CSV.replace(",", ";")).encode(),
    "letter case": CLEAN_CSV.replace("image,label,patient", " Image ,LABEL,Patient").encode(),
    "blank rows": CLEAN_CSV.replace("\n", "\n,,\n\n").encode(),
    "title": ("Image list, 2024,\n\n" + CLEAN_CSV).encode(),
    "backslashes": CLEAN_CSV.replace("/", "\\").encode(),
}


@pytest.mark.parametrize("form", CSV_FORMS)
def test_a_spreadsheets_csv_gives_the_clean_result(form, tmp_path):
    write_dataset(tmp_path, 2)
    (tmp_path / "list.csv").write_bytes(CSV_FORMS[form])
    cases = read_data_list(tmp_path / "list.csv").cases
    assert [case.files for case in cases] == [case.files for case in read_data_list(tmp_path).cases]
    assert [case.fields for case in cases] == [{"patient": "Ä1"}, {"patient": "B"}]


def test_json_and_yaml_lists_and_bare_folders_agree(tmp_path):
    expected = read_data_list(write_dataset(tmp_path))
    assert expected.label_names[2] == "lesion" and expected.cases[0].modality == "mri"
    content = read_json(tmp_path / "dataset.json")
    (tmp_path / "list.yaml").write_text(yaml.safe_dump(content))
    (tmp_path / "list.json").write_text(
        json.dumps(content, indent=1).replace('"image"', '"Image"'), "utf-8-sig", newline="\r\n"
    )
    assert read_data_list(tmp_path / "list.yaml") == read_data_list(tmp_path / "list.json") == expected
    (tmp_path / "dataset.json").unlink()
    for hidden in ("._case0.nii.gz", ".DS_Store"):
        (tmp_path / "imagesTr" / hidden).write_text("not a volume")
    assert read_data_list(tmp_path, modality="MR").cases == expected.cases
    assert [case.label for case in read_data_list(tmp_path / "imagesTr").cases] == [None] * 4


def test_an_nnunet_folder(tmp_path, log):
    for channel in range(2):
        save_nifti(tmp_path / f"imagesTr/a_000{channel}.nii.gz", scan_pair(channel)[0])
    save_nifti(tmp_path / "labelsTr/a.nii.gz", scan_pair()[1])
    header = {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0, "organ": 1, "all": [1, 2]}}
    (tmp_path / "dataset.json").write_text(json.dumps(header | {"file_ending": ".nii.gz"}))
    data_list = read_data_list(tmp_path, channels=[1])
    assert "left out" not in log.text
    (case,) = data_list.cases
    assert (case.modality, case.label.name, data_list.label_names) == (
        "mri_adc",
        "a.nii.gz",
        {0: "background", 1: "organ"},
    )
    assert np.array_equal(case.read_image().array[0], scan_pair(1)[0])
    assert check_data(read_data_list(tmp_path, channels=[0, 1])).num_channels == 2
    assert read_data_list(tmp_path) == read_data_list(tmp_path, channels=[0, 1])


def test_case_names_are_short_distinct_and_safe():
    paths = [
        "/d/a/ct.nii.gz",
        "/d/b/ct.nii.gz",
        "/d/b/other.nii",
        "/d/X.nii",
        "/d/x.nii",
        "/d/x.nii.gz",
        "/d/..\\..\\up.nii",
    ]
    names = case_names([Path(path) for path in paths])
    assert names[:3] == ["a_ct", "b_ct", "other"]
    assert len({name.lower() for name in names}) == len(paths)
    assert not any(name.startswith(".") or set(name) & set("/\\") for name in names)
    with pytest.raises(UserError, match="2 times"):
        case_names([Path("/a.nii")] * 2)


def test_every_fault_is_listed_at_once(tmp_path):
    write_dataset(tmp_path, 7)
    image, label = scan_pair()
    (tmp_path / "imagesTr/case0.nii.gz").unlink()
    truncated = tmp_path / "imagesTr/case1.nii.gz"
    truncated.write_bytes(truncated.read_bytes()[:500])
    save_nifti(tmp_path / "labelsTr/case1.nii.gz", label * np.float32(0.6))
    save_nifti(tmp_path / "imagesTr/case2.nii.gz", image * 0)
    save_nifti(tmp_path / "imagesTr/case3.nii.gz", np.where(label, np.nan, image))
    save_nifti(tmp_path / "labelsTr/case4.nii.gz", label * np.int16(128))
    with pytest.raises(UserError) as caught:
        check_data(read_data_list(tmp_path), fold=3, roi_labels=["lesoin"])
    lines = str(caught.value).splitlines()
    for words in (
        ("case0", "not exist"),
        ("case1", "truncated"),
        ("case1", "0.6"),
        ("case2", "constant"),
        ("case3", "NaN"),
        ("case4", "256"),
        ("fold is 3",),
        ("Did you mean 'lesion'",),
    ):
        assert any(all(word in line for word in words) for line in lines), words
    assert len(lines) == 9


def test_scaled_ct_and_an_unstated_modality_are_named(tmp_path):
    path = save_nifti(tmp_path / "ct.nii", scan_pair()[0] / 300)
    with pytest.raises(UserError, match="ct.nii .* not in HU"):
        check_data(read_data_list(path, modality="ct"))
    with pytest.raises(UserError, match="--modality"):
        check_data(read_data_list(path))


def test_splits_by_group_and_fold_and_an_absent_roi(tmp_path, log):
    content = read_json(write_dataset(tmp_path, 8) / "dataset.json")
    for index, entry in enumerate(content["training"]):
        entry |= {"patient": index // 2, "fold": index // 2, "site": index % 2}
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    data_list = read_data_list(tmp_path)
    for seed in range(4):
        held_out = check_data(data_list, group_by="Patient", val_fraction=0.5, seed=seed).validation
        assert len(held_out) == 4 and len({case.fields["patient"] for case in held_out}) == 2
    data = check_data(data_list, fold=0, roi_labels=["Lesion", 9])
    assert [case.name for case in data.validation] == ["case0", "case1"] and data.roi_labels == [2, 9]
    assert "roi_labels has 9" in log.text
    with pytest.raises(UserError, match="own split parts"):
        check_data(data_list, fold=0, group_by="site")


def test_a_remembered_check_notices_a_changed_file(tmp_path):
    data_list, memory = read_data_list(write_dataset(tmp_path)), tmp_path / "memory.json"
    before = check_data(data_list, memory=memory).fingerprint()
    assert check_data(data_list, memory=memory).fingerprint() == before
    save_nifti(tmp_path / "imagesTr/case2.nii.gz", scan_pair(99)[0])
    after = check_data(data_list, memory=memory).fingerprint()
    assert [name for name in before if before[name] != after[name]] == ["case2"]

"""The check finds what a later stage would refuse."""

import shutil

import numpy as np
import pytest

from monai_gen.data import check_data, read_data_list
from monai_gen.data.training import survey
from monai_gen.errors import UserError
from monai_gen.networks.conditioners.fields import conditioners_for_fields
from tests.runner.cohort import Cohort
from tests.support import save_nifti


def with_column(folder, values):
    """The last case is held out."""
    cohort = Cohort(folder, 0)
    for number, value in enumerate(values, start=1):
        cohort.put(number, site=value, fold=int(number == len(values)))
    return cohort


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (["a", "b", "c"], "p3_scan has a value that training lacks. The covariate 'site' is 'c'"),
        (["1", "2", "NA"], "p3_scan .* expects a number"),
        (["1", "2", "NA", "3"], "mixes numbers with na"),
        (["1", "NA", "NA", "1"], "mixes numbers with na"),
    ],
)
def test_a_covariate_that_training_cannot_read(values, named, tmp_path):
    with pytest.raises(UserError, match=named):
        with_column(tmp_path, values).train("check", covariates="site", fold=1)


def test_numbers_can_be_declared_categories(tmp_path):
    cases = read_data_list(with_column(tmp_path, ["00", "1", "10", "1"]).list)
    (conditioner,) = conditioners_for_fields(check_data(cases, categorical=["Site"], fold=1))
    assert conditioner.categories == ["00", "1", "10"]
    assert [int(conditioner.features(value).argmax()) for value in ("0", "1.0", "10")] == [0, 1, 2]


@pytest.mark.parametrize(
    ("config", "settings", "named"),
    [
        ("check", {"contrastive_weight": 0.1}, "controlnet stage would stop.*Set roi_labels"),
        ("check", {"fold": 1}, "(?s)generate stage would stop.*p3/scan.nii is mri_flair"),
        ("pipeline", {"autoencoder_steps": 10**6, "lora_rank": 2}, "diffusion stage would stop.*lora_rank"),
    ],
)
def test_what_only_a_later_stage_can_judge(config, settings, named, tmp_path):
    cohort = with_column(tmp_path, "aaa")
    cohort.put(3, fold=1, modality="mri_flair")
    with pytest.raises(UserError, match=named):
        cohort.train(config, **settings)
    assert {path.name for path in cohort.run.iterdir()} <= {"cache", ".lock"}


def test_a_stopped_check_keeps_what_it_has_read(tmp_path, monkeypatch):
    cases, examine, read = read_data_list(Cohort(tmp_path, 6).list), survey._examine, []

    def counted(case, rule):
        read.append(case.name)
        if case.name == "p4_scan" and read.count("p4_scan") == 1:
            raise KeyboardInterrupt
        return examine(case, rule)

    monkeypatch.setattr(survey, "_examine", counted)
    with pytest.raises(KeyboardInterrupt):
        check_data(cases, memory=tmp_path / "checked.json")
    resumed = check_data(cases, memory=tmp_path / "checked.json")
    assert [read.count(f"p{number}_scan") for number in range(5)] == [1, 1, 1, 1, 2]
    assert resumed.facts == check_data(cases).facts and not list(tmp_path.glob("*.jsonl"))


def test_duplicates_unused_columns_and_wide_spacings_are_named(tmp_path, log):
    cohort = with_column(tmp_path, "abcd")
    check_data(read_data_list(cohort.list), fold=1, group_by="patient")
    assert "would use: site\n" in log.text and "duplicates" not in log.text and "target_spacing" not in log.text
    shutil.copy(tmp_path / "p1/scan.nii", tmp_path / "p4/scan.nii")
    for name in ("scan", "mask"):
        save_nifti(tmp_path / f"p2/{name}.nii", np.indices((8, 8, 8))[0].astype(np.int16), np.diag([1, 1, 5, 1]))
    with pytest.raises(UserError, match="own split parts"):
        check_data(read_data_list(cohort.list), fold=1)
    check_data(read_data_list(cohort.list))
    assert "p1_scan, p4_scan are duplicates of one scan" in log.text
    assert "from 1,1,1 to 1,1,5 mm" in log.text and "--target_spacing 1,1,1" in log.text


@pytest.mark.parametrize(
    ("change", "modality", "refused", "warned"),
    [
        (lambda ct: ct, "ct", False, None),
        (lambda ct: ct + 1024, "ct", True, None),
        (lambda ct: np.where(np.indices(ct.shape)[0] < 1, -2000, ct + 1024), "ct", True, None),
        (lambda ct: ct.clip(0), "ct", False, "no negative value"),
    ],
)
def test_scans_that_are_not_in_their_modalitys_units(change, modality, refused, warned, tmp_path, log):
    ct = np.full((12, 12, 6), -1000.0)
    ct[2:10, 2:10], ct[5:7, 5:7] = 40, 700
    cases = read_data_list(save_nifti(tmp_path / "a.nii", change(ct)), modality=modality)
    if refused:
        with pytest.raises(UserError, match="a.nii .* not in HU"):
            check_data(cases)
    else:
        check_data(cases)
        assert warned in log.text if warned else "marked as" not in log.text

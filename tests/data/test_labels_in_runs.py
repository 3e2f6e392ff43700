"""Labels and contrasts by name, through the check, training and generation."""

import numpy as np
import pytest

from monai_gen.data import check_data, read_data_list, read_label
from monai_gen.errors import UserError
from monai_gen.generation import plan_samples
from monai_gen.generation.scan_planning import scan_cases
from monai_gen.weights import ModelFolder
from tests.data.label_files import ct, in_ras, label_of, listed, nifti, organs, painted
from tests.support import QUICK, ROOT, run_config

MODEL = ROOT / "tests/fixtures/format_1/run/model"


def patient(folder, number, names=("liver", "spleen", "tumour")):
    for name, offset in (("T1", 0), ("T2", 50)):
        nifti(folder / f"p{number}/{name}.nii", ct(number + offset) + 1000)
    for name in names:
        nifti(folder / f"p{number}/seg/{name}.nii", organs()[name])
    return folder


def test_label_names_and_a_base_model_number_organs_by_name(tmp_path):
    data_list = read_data_list(patient(tmp_path, 0))
    data = check_data(data_list, label_names={7: "Liver", 1: "tumor"})
    assert data.label_names == {1: "tumor", 2: "spleen", 7: "Liver"}
    assert np.array_equal(label_of(data.train[0]), in_ras(painted({"liver": 7, "spleen": 2, "tumour": 1})))
    data = check_data(data_list, base_label_names={1: "aorta", 2: "spleen", 9: "liver"})
    assert np.array_equal(label_of(data.train[0]), in_ras(painted({"liver": 9, "spleen": 2, "tumour": 3})))


def test_nnunets_regions_and_ignore(tmp_path, log):
    for case in range(2):
        nifti(tmp_path / f"imagesTr/c{case}_0000.nii", ct(case))
        nifti(tmp_path / f"labelsTr/c{case}.nii", painted({"liver": 1, "spleen": 3 * case, "tumour": 2}))
    labels = {"background": 0, "whole liver": [1, 2], "tumor": [2], "ignore": 3}
    listed(tmp_path, {"channel_names": {"0": "CT"}, "labels": labels, "regions_class_order": [1, 2]}, "dataset.json")
    data_list = read_data_list(tmp_path)
    assert data_list.label_names == {0: "background", 2: "tumor", 3: "ignore"}
    assert data_list.regions == {"whole liver": (1, 2), "tumor": (2,)} and data_list.regions_class_order == [1, 2]
    assert check_data(data_list, roi_labels=["Whole_Liver"]).roi_labels == [1, 2]
    (line,) = [line for line in log.text.splitlines() if "nobody annotated" in line]
    assert "c1.nii" in line and "c0.nii" not in line and "3 (ignore)" in line


def test_generation_reads_masks_and_scans_by_the_models_names(tmp_path, log):
    model = ModelFolder.open(MODEL)
    ids = {name: label for label, name in model.manifest.labels.names.items()}
    nifti(tmp_path / "m.nii", painted({"liver": 1, "spleen": 2}))
    nifti(tmp_path / "ct.nii", ct())
    source = listed(tmp_path, {"labels": {1: "Liver", 2: "body"}, "training": [{"image": "ct.nii", "label": "m.nii"}]})
    expected = painted({"liver": ids["liver"], "spleen": ids["body"]})
    assert ids["liver"] != 1
    for settings in ({"masks": source}, {"mask_library": source, "output_size": (21, 17, 9), "spacing": (1.5, 2, 3)}):
        (request,) = plan_samples(model, **settings)
        assert np.array_equal(request.load().to_ras().array[0], in_ras(expected))
    assert np.array_equal(label_of(*scan_cases(model, source)), in_ras(expected))
    assert f"m.nii, labels are renumbered to match the model by name: 'Liver' from 1 to {ids['liver']}" in log.text
    with pytest.raises(UserError, match="m.nii has 'spleen', for which the model has no label"):
        plan_samples(model, masks=listed(tmp_path, {"labels": {1: "body", 2: "spleen"}, "training": ["m.nii"]}))
    with pytest.raises(UserError, match="spleen.nii has 'spleen', for which the model has no label"):
        plan_samples(model, masks=patient(tmp_path / "patients", 0))


def test_an_added_case_leaves_the_labels_ids_as_they_were(tmp_path):
    data = tmp_path / "data"
    for number in (1, 2):
        patient(data, number, ("spleen", "tumour"))
    settings = QUICK | {"data": data, "output_dir": tmp_path / "run", "roi_labels": "tumour", "max_steps": 2}
    run_config("pipeline", **settings, stages="autoencoder")
    patient(data, 0)
    assert read_data_list(data).label_names == {1: "liver", 2: "spleen", 3: "tumour"}
    run_config("pipeline", **settings, accept_changes=True, mask_split="all")
    model, samples = ModelFolder.open(tmp_path / "run"), read_data_list(tmp_path / "run/samples")
    assert model.manifest.labels.names == {1: "spleen", 2: "tumour", 3: "liver"}
    expected = painted({"liver": 3, "spleen": 1, "tumour": 2})
    assert np.array_equal(read_label(samples.cases[0].label).array[0], expected)
    assert [channel.name for channel in samples.channels] == ["T1", "T2"]
    assert len(samples.cases[0].read_image().array) == 2
    reordered = listed(data, "t2,t1\np0/T2.nii,p0/T1.nii", "list.csv")
    assert [path.name for path in scan_cases(model, reordered)[0].images] == ["T1.nii", "T2.nii"]

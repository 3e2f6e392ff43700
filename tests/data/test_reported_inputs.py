"""Inputs modelled on other tools' bug reports give their right values, or are refused with the true cause."""

import re

import nibabel as nib
import numpy as np
import pytest

from monai_gen.data import check_data, read_data_list, read_image, read_label
from monai_gen.errors import UserError
from monai_gen.generation import plan_samples
from monai_gen.weights import ModelFolder
from tests.data.reported_inputs import CASES


def read(spec, request):
    if "masks" in spec:
        return plan_samples(ModelFolder.open(request.getfixturevalue("quick_run")), masks=spec["masks"])
    if "data" in spec:
        return check_data(read_data_list(spec["data"], **spec.get("options", {})), **spec.get("check", {}))
    return read_label(spec["label"]) if "label" in spec else read_image(spec["image"], spec.get("channels"))


def canonical(array, affine):
    image = nib.as_closest_canonical(nib.Nifti1Image(np.asarray(array, float), affine))
    return image.get_fdata(), image.affine


@pytest.mark.parametrize("name", CASES)
def test_an_input_gives_its_right_result(name, tmp_path, log, request):
    spec = CASES[name](tmp_path)
    if "refuse" in spec:
        with pytest.raises(UserError) as refusal:
            read(spec, request)
        assert re.search(spec["refuse"], str(refusal.value).replace(str(tmp_path), ""))
        return
    found = read(spec, request)
    assert re.search(spec.get("warn", ""), log.text.replace(str(tmp_path), ""))
    if "array" in spec:
        pairs = zip(canonical(found.array[0], found.affine), canonical(spec["array"], spec["affine"]), strict=True)
        for own, wanted in pairs:
            np.testing.assert_allclose(own, wanted, rtol=1e-4, atol=1e-3)
    if "data" not in spec:
        return
    case = min(found.cases, key=lambda case: case.name)
    image = case.read_image()
    values = {
        "count": lambda: len(found.cases),
        "spacing": lambda: image.spacing,
        "mask": lambda: case.read_label(image.shape, image.affine).array[0],
        "scan": lambda: image.array[0],
        "input": lambda: found.network_input(case).array[0],
    }
    for key in values.keys() & spec.keys():
        np.testing.assert_allclose(values[key](), spec[key], atol=1e-5)
    assert spec.get("names", {}).items() <= found.label_names.items()

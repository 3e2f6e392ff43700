import nibabel as nib
import numpy as np
import pydicom
import pytest

import monai_gen
from monai_gen.data import read_image
from monai_gen.errors import UserError
from tests.support import read_json, run_config


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.dcm")}


def test_samples_come_as_dicom_from_the_config_and_from_python(quick_run, tmp_path):
    mask, out = min((quick_run / "samples/labelsTr").iterdir()), tmp_path / "out"
    settings = {"model_dir": quick_run / "model", "masks": mask, "output_dir": out, "num_steps": 2}
    run_config("generate", **settings, output_format="dicom")
    index = read_json(out / "dataset.json")
    (record,), written = index["training"], contents(out)
    series, nifti = read_image(out / record["dicom"]), nib.load(out / record["image"])
    assert np.array_equal(series.array[0], nifti.dataobj) and series.has_grid(nifti.shape, nifti.affine)
    segments = pydicom.dcmread(out / record["dicom"] / "segmentation.dcm").SegmentSequence
    assert [own.SegmentLabel for own in segments] == [index["labels"][n] for n in record["labels"] if int(n)]

    (out / record["dicom"] / "image/00002.dcm").unlink()
    run_config("generate", **settings, output_format="dicom")
    assert contents(out / "dicom").items() == {k.relative_to("dicom"): v for k, v in written.items()}.items()
    with pytest.raises(UserError, match="output_format"):
        run_config("generate", **settings)

    sample = monai_gen.load(quick_run / "model").generate(mask, num_steps=2)
    sample.save(tmp_path / "python", output_format="dicom")
    assert contents(tmp_path / "python") == written
    with pytest.raises(UserError, match="give a folder"):
        sample.save(tmp_path / "one.nii.gz", output_format="dicom")

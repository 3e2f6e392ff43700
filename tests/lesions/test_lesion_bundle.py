"""The inpainting bundle with learnt lesions and no network."""

import nibabel as nib
import numpy as np
import pytest

import monai_gen
from monai_gen.errors import UserError
from monai_gen.evaluation.lesions import conclusion
from monai_gen.metrics.intervals import Estimate
from tests.nnunet.rules import checked
from tests.support import read_json, run_config, save_nifti

LIVER, LESION = 2, 6
SETTINGS = {"num_phantoms": 6, "phantom_size": (32, 32, 24), "val_fraction": 0.3, "device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lesions")
    run_config("inpainting:pipeline", output_dir=folder, stages="lesions,generate,evaluate", max_steps=2, **SETTINGS)
    return folder


@pytest.fixture(scope="module")
def data(run):
    return next(run.glob("phantoms/*"))


def test_the_model_is_a_small_manifest_and_the_report_gives_a_verdict(run):
    (manifest,) = (path for path in (run / "model").iterdir() if path.is_file())
    assert manifest.stat().st_size < 8000 and "phantom" not in manifest.read_text()
    report = read_json(run / "report.json")
    assert "too weak to tell whether inserted lesions help" in report["verdict"][0]
    assert report["measures"]["lesions"]["figures"]["gain"]["value"]["count"] == 2


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        ((0.2, 0.1, 0.3), "helped"),
        ((-0.2, -0.3, -0.1), "did harm"),
        ((0.2, -0.1, 0.5), "no clear"),
        ((0.2, None, None), "no clear"),
    ],
)
def test_the_verdict_follows_the_interval(gain, words):
    assert words in conclusion(0.5, 0.5 + gain[0], Estimate(*gain, 5))


def test_a_data_set_gives_fresh_dark_lesions_in_the_training_patients_livers(run, data):
    scans = monai_gen.load(run).dataset(data, mask_split="training")
    training = read_json(run / "records/split.json")["training"]
    image, label = (nib.load(data / f"{kind}sTr/{training[0]}.nii.gz").get_fdata() for kind in ("image", "label"))
    first, second = scans[0], scans[0]
    assert len(scans) == len(training) == 4 and (first["label"] != second["label"]).any()
    for item in (first, second):
        new = item["label"][0].numpy() != label
        assert (label[new] == LIVER).all() and (item["image"][0].numpy() - image)[new].mean() < -80


def test_samples_are_exported_to_nnunet_and_train_in_the_held_out_fold(run, data, tmp_path):
    samples, export = tmp_path / "samples", tmp_path / "Dataset001_Lesions"
    run_config("inpainting:generate", model_dir=run, scans=data, mask_split="training", output_dir=samples)
    run_config("to_nnunet", data=data, samples=samples, model_dir=run, output_dir=export)
    checked(export)
    assert sum("synthetic" in name for name in read_json(export / "splits_final.json")[0]["train"]) == 4


def test_a_scan_in_which_no_lesion_shows_is_rejected(run, data, tmp_path):
    label = nib.load(data / "labelsTr/phantom_000.nii.gz")
    image = nib.load(data / "imagesTr/phantom_000.nii.gz").get_fdata()
    noise = np.random.default_rng(0).choice([-900, 900], image.shape) * (label.get_fdata() == LIVER)
    scan = save_nifti(tmp_path / "noisy.nii", image + noise, label.affine)
    with pytest.raises(UserError, match="rejected.*its lesion"):
        monai_gen.load(run).generate(scan, label=label.get_filename(), max_attempts=1)


def test_what_needs_a_network_or_learnt_lesions_is_refused(run, data, tmp_path):
    with pytest.raises(UserError, match="can only insert lesions"):
        run_config("inpainting:generate", model_dir=run, scans=data, edit="remove", output_dir=tmp_path / "a")
    unlabelled = {"data": data / "imagesTr", "modality": "ct", "stages": "lesions"}
    with pytest.raises(UserError, match="No training scan has a lesion"):
        run_config("inpainting:pipeline", output_dir=tmp_path / "b", **unlabelled)

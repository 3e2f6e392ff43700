import shutil

import nibabel as nib
import numpy as np
import pytest

from monai_gen.errors import UserError
from monai_gen.generation.synthesis import Synthesizer
from monai_gen.weights import ModelFolder
from monai_gen.weights.manifest import IntensityLimit
from tests.support import read_json, run_config, save_nifti


@pytest.fixture
def mask():
    array = np.zeros((13, 10, 7), np.uint8)
    array[1:-1, 1:-1], array[3:7, 3:8, 1:5] = 1, 2
    return array


@pytest.fixture
def generate(quick_run, tmp_path, mask):
    def run(folder="out", **settings):
        defaults = {
            "model_dir": quick_run / "model",
            "masks": save_nifti(tmp_path / "m.nii", mask),
            "num_steps": 2,
            "precision": "fp32",
        }
        run_config("generate", output_dir=tmp_path / folder, **defaults | settings)
        return tmp_path / folder

    return run


def test_a_sample_is_on_its_masks_grid_whatever_the_orientation(generate, mask, tmp_path, log):
    ras = nib.Nifti1Image(mask, np.diag([0.7, 0.7, 1.25, 1]))
    images = []
    for name, source in (("ras", ras), ("turned", ras.as_reoriented([[2, -1], [0, -1], [1, 1]]))):
        out = generate(
            f"{name}_out", masks=save_nifti(tmp_path / name / "m.nii", source.dataobj, source.affine), seed=4
        )
        image, label = (nib.load(out / kind / "m_000.nii.gz") for kind in ("imagesTr", "labelsTr"))
        assert np.array_equal(label.dataobj, source.dataobj) and image.shape == source.shape
        assert np.allclose(image.affine, source.affine) and np.allclose(label.affine, source.affine)
        assert b"synthetic" in image.header["descrip"].item()
        images.append(nib.as_closest_canonical(image).get_fdata())
    assert np.array_equal(*images) and (images[0][mask == 0] == -1000).all() and images[0][mask > 0].std() > 0
    assert {"seed": 4, "solver": "multistep", "num_steps": 2}.items() <= read_json(out / "dataset.json")["training"][
        0
    ].items()
    assert "field of view" in log.text


def test_finished_samples_are_skipped_and_never_mixed_with_other_settings(generate, mask, tmp_path):
    first = generate() / "imagesTr/m_000.nii.gz"
    written = first.stat().st_mtime_ns
    assert read_json(generate(num_samples=2) / "dataset.json")["numTraining"] == 2
    assert first.stat().st_mtime_ns == written and first.read_bytes() != first.with_name("m_001.nii.gz").read_bytes()
    with pytest.raises(UserError, match="seed was 0, and is now 1"):
        generate(seed=1)
    with pytest.raises(UserError, match="another mask"):
        generate(masks=save_nifti(tmp_path / "other/m.nii", mask[::-1]))
    save_nifti(tmp_path / "real/imagesTr/patient.nii", mask)
    with pytest.raises(UserError, match="did not generate"):
        generate("real")


def test_without_masks(generate):
    out = generate(masks=None, output_size="10,12,6", spacing=7, num_samples=2)
    assert [(nib.load(path).shape, nib.load(path).header.get_zooms()) for path in (out / "imagesTr").iterdir()] == [
        ((10, 12, 6), (7, 7, 7))
    ] * 2
    assert not (out / "labelsTr").exists()


def test_what_the_model_does_not_know_is_said(generate, mask, tmp_path, log):
    with pytest.raises(UserError, match="knows only: ct"):
        generate(modality="mri_t1")
    with pytest.raises(UserError, match="big.nii has 401"):
        generate(masks=save_nifti(tmp_path / "big.nii", np.where(mask == 2, 401, 1).astype(np.int16)))
    generate(masks=save_nifti(tmp_path / "odd.nii", mask * 50))
    assert "never saw the labels 50, 100" in log.text and "body label" in log.text


def test_lesions_are_varied_for_each_sample(generate, mask):
    out = generate(lesion_scale=(0.7, 0.8), lesion_shift_mm=1, num_samples=2)
    labels = [np.asarray(nib.load(path).dataobj) for path in (out / "labelsTr").iterdir()]
    assert all(0 < (label == 2).sum() < (mask == 2).sum() and np.array_equal(label > 0, mask > 0) for label in labels)


@pytest.mark.parametrize(
    ("failures", "check", "expected"), [(2, None, ("passed", 3)), (3, None, None), (3, "warn", ("failed", 1))]
)
def test_the_quality_check_retries_and_never_passes_a_failure(
    failures, check, expected, generate, quick_run, tmp_path, monkeypatch
):
    model = ModelFolder(shutil.copytree(quick_run / "model", tmp_path / "model"))
    limits = {"liver": IntensityLimit(labels=[2], low=0, high=100)}
    model.save(labels=model.manifest.labels.model_copy(update={"intensity_limits": limits}))
    synthesize, keys = Synthesizer.__call__, []

    def planted(self, mask, **options):
        image = synthesize(self, mask, **options)
        keys.append(options["noise"])
        image.array[mask.array == 2] = 500 if len(keys) <= failures else 50
        return image

    monkeypatch.setattr(Synthesizer, "__call__", planted)
    if expected is None:
        with pytest.raises(UserError, match="failed the quality check"):
            generate(model_dir=model.path)
        assert not list(tmp_path.glob("out/*Tr/*")) and len(set(keys)) == 3
        assert "liver has median 500" in read_json(tmp_path / "out/dataset.json")["rejected"][0]["quality_faults"][0]
    else:
        (record,) = read_json(generate(model_dir=model.path, quality_check=check) / "dataset.json")["training"]
        assert (record["quality"], record["attempts"]) == expected

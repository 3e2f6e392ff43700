"""One model of each format version, and what is refused in one that was tampered with."""

import json
import shutil

import nibabel as nib
import pytest

import monai_gen
from monai_gen import UserError
from tests.stored.commands import CPU
from tests.stored.compare import FIXTURES, SAME_MODEL, assert_same_samples, volumes
from tests.support import read_json, relative_error, run_config

RUN = FIXTURES / "format_1/run"
MASKS = RUN / "phantoms/3_of_16x16x16_seed_0/labelsTr"
SAMPLING = CPU | {"masks": MASKS / "phantom_002.nii.gz", "num_steps": 2}


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(RUN / "model", tmp_path / "model")


@pytest.mark.parametrize("folder", ["format_1/run/model", "format_2/bundle"])
def test_formats_1_and_2_give_their_sample(folder, tmp_path):
    run_config("generate", model_dir=FIXTURES / folder, output_dir=tmp_path, **SAMPLING)
    assert_same_samples(tmp_path, RUN / "samples")


def test_a_student_of_format_3_gives_its_sample(tmp_path):
    fixture = FIXTURES / "format_3"
    assert read_json(fixture / "model/manifest.json")["format_version"] == 3
    run_config("generate", model_dir=fixture / "model", masks=MASKS / "phantom_000.nii.gz", output_dir=tmp_path, **CPU)
    (image,) = volumes(tmp_path, "images")
    assert relative_error(image.get_fdata(), nib.load(fixture / "sample.nii.gz").get_fdata()) < SAME_MODEL


def unet(manifest):
    return manifest["networks"]["unet"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99, more=1), "Upgrade monai_gen"),
        (lambda manifest: unet(manifest).update(file="../outside.safetensors"), "points outside"),
        (lambda manifest: unet(manifest).update(sha256="0"), "checksum"),
        (lambda manifest: unet(manifest)["architecture"].update(name="os.mkdir"), "not a known network"),
        (lambda manifest: unet(manifest)["architecture"]["arguments"].update(num_res_blocks=2), "missing"),
        (lambda manifest: manifest.update(latent="none"), "latent"),
    ],
)
def test_a_changed_manifest_is_refused(model, change, message):
    manifest = read_json(model / "manifest.json")
    change(manifest)
    (model / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=message):
        monai_gen.load(model, **CPU).generate(SAMPLING["masks"])


def test_a_link_out_of_the_folder_is_refused(model):
    (path,) = model.glob("unet-*")
    path.symlink_to(path.rename(model.parent / path.name))
    with pytest.raises(UserError, match="points outside"):
        monai_gen.load(model, **CPU).generate(SAMPLING["masks"])

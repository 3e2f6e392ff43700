import json
import shutil

import nibabel as nib
import pytest
import torch
from safetensors.torch import load_file

from monai_gen.errors import UserError
from monai_gen.files import atomic_path
from monai_gen.weights import ModelFolder
from monai_gen.weights.checkpoints import CheckpointFolder
from tests.fixtures.make import continue_run, control_kernels, sample_student
from tests.support import ROOT, read_json, relative_error, run_config

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(FIXTURES / "format_1/run/model", tmp_path / "model")


@pytest.mark.parametrize("version", ["format_1"])
def test_every_released_format_still_gives_its_output(version, tmp_path, log):
    run = shutil.copytree(FIXTURES / version / "run", tmp_path / "run")
    (expected,) = run.glob("samples/imagesTr/*")
    mask = run.glob(f"phantoms/*/labelsTr/{expected.name.removesuffix('_000.nii.gz')}.nii.gz")
    run_config(
        "generate",
        model_dir=run / "model",
        masks=next(mask),
        output_dir=tmp_path / "out",
        num_steps=2,
        precision="fp32",
        device="cpu",
    )
    assert (
        relative_error(nib.load(tmp_path / "out/imagesTr" / expected.name).get_fdata(), nib.load(expected).get_fdata())
        < 1e-4
    )
    continued, before = load_file(FIXTURES / version / "continued.safetensors")["kernels"], control_kernels(run)
    assert relative_error(continue_run(run), continued) < 0.05 * relative_error(before, continued)
    assert "3 of 3 are already done" in log.text and "Resuming at step 4" in log.text


def test_a_packaged_bundle_of_format_2_still_runs_by_its_own_config(tmp_path):
    (expected,) = FIXTURES.glob("format_1/run/samples/imagesTr/*")
    mask = next(FIXTURES.glob(f"format_1/run/phantoms/*/labelsTr/{expected.name.replace('_000.', '.')}"))
    config = FIXTURES / "format_2/bundle/configs/inference.json"
    run_config(config, masks=mask, output_dir=tmp_path, num_steps=2, precision="fp32", device="cpu")
    assert relative_error(*(nib.load(p).get_fdata() for p in (tmp_path / "imagesTr" / expected.name, expected))) < 1e-4


def test_a_student_of_format_3_still_gives_its_sample(tmp_path):
    fixture = FIXTURES / "format_3"
    assert read_json(fixture / "model/manifest.json")["format_version"] == 3
    paths = sample_student(fixture / "model", tmp_path), fixture / "sample.nii.gz"
    assert relative_error(*(nib.load(path).get_fdata() for path in paths)) < 1e-4


def test_a_model_that_needs_nothing_new_is_written_as_format_1(quick_run):
    released, today = (read_json(run / "model/manifest.json") for run in (FIXTURES / "format_1/run", quick_run))
    assert today["format_version"] == 1 and set(today) - set(released) <= {"token_grid"}


def edit(model, change):
    manifest = read_json(model / "manifest.json")
    change(manifest)
    (model / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99, more=1), "Upgrade monai_gen"),
        (lambda manifest: manifest["networks"]["unet"].update(file="../outside.safetensors"), "points outside"),
        (lambda manifest: manifest["networks"]["unet"].update(sha256="0"), "checksum"),
        (lambda manifest: manifest["networks"]["unet"]["architecture"].update(name="os.mkdir"), "not a known network"),
        (
            lambda manifest: manifest["networks"]["unet"]["architecture"]["arguments"].update(num_res_blocks=2),
            "missing",
        ),
        (lambda manifest: manifest.update(latent="none"), "latent"),
    ],
)
def test_a_changed_manifest_is_refused(model, change, message):
    edit(model, change)
    with pytest.raises(UserError, match=message):
        ModelFolder(model).denoiser()


def test_a_link_out_of_the_folder_is_refused(model):
    (path,) = model.glob("unet-*")
    path.symlink_to(path.rename(model.parent / path.name))
    with pytest.raises(UserError, match="points outside"):
        ModelFolder(model).network("unet")


def test_the_manifest_names_no_case(quick_run):
    assert "phantom" not in (quick_run / "model/manifest.json").read_text()
    assert len(ModelFolder.open(quick_run).manifest.training_cases.hashes) == 5


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:3000] + b"\1" + data[3001:]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, tmp_path, log):
    folder = CheckpointFolder(tmp_path)
    for step in (1, 2, 10):
        path = folder.save(step, {"weights": torch.zeros(2000), "step": step})
    assert len(folder.files()) == 2
    path.write_bytes(damage(path.read_bytes()))
    assert folder.read(folder.newest_sound_file())["step"] == 2 and f"{path} is damaged" in log.text
    folder.files()[0].write_bytes(b"")
    with pytest.raises(UserError, match="Every checkpoint"):
        folder.newest_sound_file()


def test_a_newer_checkpoint_is_refused(tmp_path):
    torch.save({"format_version": 99}, tmp_path / "step_1.pt")
    with pytest.raises(UserError, match="Upgrade monai_gen"):
        CheckpointFolder.read(tmp_path / "step_1.pt")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError), atomic_path(tmp_path / "file") as partial:
        partial.write_text("half")
        raise OSError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

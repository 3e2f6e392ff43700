"""What a network was trained with changes only with that network, and no listed sample is stale."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from monai_gen.data import Volume
from monai_gen.errors import UserError
from monai_gen.generation import Synthesizer
from monai_gen.weights import ModelFolder
from tests.runner.cohort import Cohort
from tests.support import config_path, read_json, run_config


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    cohort = Cohort(tmp_path_factory.mktemp("cohort"))
    cohort.train(group_by="patient")
    return cohort.run


@pytest.fixture
def cohort(trained, tmp_path):
    cohort = Cohort(tmp_path)
    shutil.copytree(trained, cohort.run)
    return cohort


def manifest(cohort):
    return read_json(cohort.run / "model/manifest.json")


def listed(folder):
    return {row["name"]: row for row in read_json(folder / "dataset.json")["training"]}


def test_added_cases_leave_finished_networks_as_they_were_trained(cohort, log):
    before, same = manifest(cohort), {"group_by": "patient", "stages": "autoencoder,diffusion,controlnet"}
    for number in (7, 8, 9):
        cohort.put(number, modality="mri_t2")
    cohort.train(**same, accept_changes=True)
    assert manifest(cohort) == before and "diffusion finished before the data or settings changed" in log.text
    cohort.train(**same, diffusion_steps=3)
    after = manifest(cohort)
    assert after["latent"] == before["latent"] and set(after["scans"]["modalities"]) == {"mri_t1", "mri_t2"}


def test_deleting_checkpoints_lifts_no_protection(cohort):
    before, same = manifest(cohort), {"group_by": "patient", "stages": "encode"}
    shutil.rmtree(cohort.run / "checkpoints")
    for change in ({"mr_percentiles": [5, 90]}, {"target_spacing": 2}):
        with pytest.raises(UserError, match=f"(?s)even accept_changes.*{next(iter(change))} was"):
            cohort.train(**same, **change, accept_changes=True)
    cohort.put(9)
    with pytest.raises(UserError, match="new: p9_scan"):
        cohort.train(**same)
    cohort.train(**same, accept_changes=True)
    assert manifest(cohort) == before


def test_what_was_built_on_a_replaced_network_leaves_with_it(cohort):
    before = manifest(cohort)
    cohort.train(group_by="patient", stages="autoencoder", autoencoder_steps=3)
    assert list(manifest(cohort)["networks"]) == ["autoencoder"] and manifest(cohort)["latent"] is None
    assert not (cohort.run / "samples").exists() and list(cohort.run.glob("superseded/generate-*/samples/imagesTr/*"))
    (kept,) = cohort.run.glob("superseded/model-*")
    assert read_json(kept / "manifest.json") == before and ModelFolder(kept).network("controlnet")


def test_swapped_label_names_are_a_change(cohort):
    same = {"group_by": "patient", "stages": "encode"}
    cohort.train(**same, label_names={1: "left", 2: "right"})
    assert ModelFolder.open(cohort.run).manifest.labels.names == {1: "left", 2: "right"}
    with pytest.raises(UserError, match="label 1 was 'left', and is now 'right'"):
        cohort.train(**same, label_names={1: "right", 2: "left"})


@pytest.mark.parametrize(
    ("overlays", "settings", "named"),
    [
        (["overlays/ddpm"], {}, "scheduler is Discrete"),
        ([], {"scheduler::loc": 1.0}, "scheduler is Flow"),
        ([], {"ct_window": [-200, 300]}, r"ct_window is \[-200.0, 300.0\], and base_model's is \[-1000.0, 1000.0\]"),
    ],
)
def test_a_setting_that_the_base_model_overrules_is_refused(overlays, settings, named, trained, tmp_path):
    with pytest.raises(UserError, match=named):
        Cohort(tmp_path).train(
            "pipeline", *(Path(config_path(name)) for name in overlays), base_model=trained, **settings
        )


def test_settings_that_nothing_uses_are_named(trained, tmp_path, log):
    Cohort(tmp_path).train(base_model=trained, stages="encode", kl_weight=0.5)
    assert "kl_weight" in next(line for line in log.text.splitlines() if "stages that do not run" in line)
    Cohort(tmp_path).train("check", base_model=trained, stages="diffusion", unet_res_blocks=3)
    assert "unet_res_blocks" in next(line for line in log.text.splitlines() if "The unet is base_model's" in line)


@pytest.fixture
def generate(trained, tmp_path):
    def run(masks, **settings):
        settings = {"output_dir": tmp_path / "out", "num_steps": 1, "precision": "fp32"} | settings
        run_config("generate", model_dir=trained, masks=masks, **settings)
        return listed(settings["output_dir"])

    return run


def test_a_case_keeps_its_name_and_no_orphan_is_listed(generate, tmp_path):
    cohort = Cohort(tmp_path, 1)
    assert list(generate(tmp_path / "p0/mask.nii")) == ["mask_000"]
    first = (tmp_path / "out/imagesTr/mask_000.nii.gz").stat().st_mtime_ns
    cohort.put(1)
    assert list(generate(cohort.list)) == ["mask_000", "p1_mask_000"]
    assert (tmp_path / "out/imagesTr/mask_000.nii.gz").stat().st_mtime_ns == first
    cohort.remove(0)
    assert list(generate(cohort.list)) == ["p1_mask_000"]
    assert [path.name for path in (tmp_path / "out/imagesTr").iterdir()] == ["p1_mask_000.nii.gz"]
    # Another source's samples join the folder.
    assert list(generate(shutil.copy(tmp_path / "p0/mask.nii", tmp_path / "other.nii"))) == ["other_000", "p1_mask_000"]


def test_accepted_changes_replace_samples(generate, tmp_path):
    cohort = Cohort(tmp_path, 2)
    generate(cohort.list, num_samples=2)
    before = (saved := tmp_path / "out/labelsTr/p1_mask_000.nii.gz").read_bytes()
    cohort.put(1, version=1)
    after = generate(cohort.list, accept_changes=True)
    assert list(after) == ["p0_mask_000", "p0_mask_001", "p1_mask_000"]
    assert saved.read_bytes() != before
    assert {row["seed"] for row in generate(cohort.list, seed=5, accept_changes=True).values()} == {5}


def test_a_row_gets_its_modality_or_is_refused(generate, tmp_path):
    cohort = Cohort(tmp_path, 3)
    cohort.put(1, modality="mri_t2")
    cohort.put(2, modality="MR")
    with pytest.raises(UserError, match=r"knows only mri_t1.*\n.*p1/mask.nii is mri_t2.$"):
        generate(cohort.list)
    assert len(generate(cohort.list, modality="mri_t1")) == 3


@pytest.mark.parametrize(("kind", "kept"), [("images", 0.5), ("labels", 0.9), ("images", 0)])
def test_a_truncated_sample_is_made_again(kind, kept, generate, tmp_path, log):
    masks = Cohort(tmp_path, 1).list
    generate(masks)
    path = tmp_path / f"out/{kind}Tr/mask_000.nii.gz"
    whole = path.read_bytes()
    path.write_bytes(whole[: int(kept * len(whole))])
    assert list(generate(masks)) == ["mask_000"] and path.read_bytes() == whole and "are damaged" in log.text


def test_a_constant_sample_is_warned_of(generate, tmp_path, monkeypatch, log):
    generate(masks := Cohort(tmp_path, 1).list)
    assert "is constant" not in log.text
    monkeypatch.setattr(Synthesizer, "__call__", lambda _, mask, **__: Volume(mask.array * np.float32(0), mask.affine))
    generate(masks, num_samples=2)
    assert "mask_001 is constant" in log.text


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"num_samples": 1e9}, "num_samples is"),
        ({"spacing": "inf"}, "spacing is"),
        ({"spacing": "nan"}, "spacing is"),
        ({"mask_guidance": "inf"}, "mask_guidance is"),
        ({"output_size": 5000}, "1024\\^3"),
        ({"output_size": "16,16,1"}, "at least 2 voxels"),
    ],
)
def test_limits_are_refused_at_once(settings, named, generate, tmp_path):
    with pytest.raises(UserError, match=named):
        generate(None, **settings)
    assert not list(tmp_path.glob("out/*Tr"))


def test_a_setting_picks_the_split_and_samples_do_not_tell_it(cohort, generate):
    roles = {name: role for name, (role, *_) in read_json(cohort.run / "records/data.json")["cases"].items()}
    train = {name for name, role in roles.items() if role == "train"}
    (row,) = listed(cohort.run / "samples").values()
    assert roles[row["case"]] == "validation" and not {"split", "patient"} & row.keys()
    cohort.train(group_by="patient", stages="generate", mask_split="training")
    for rows in (listed(cohort.run / "samples"), generate(cohort.list, mask_split="training")):
        assert {row["case"] for row in rows.values()} == train
    for name in train:
        saved = nib.load(cohort.run / f"samples/labelsTr/{name}_000.nii.gz").get_fdata()
        assert np.array_equal(saved, nib.load(cohort.folder / name[:2] / "mask.nii").get_fdata())


@pytest.mark.parametrize("split", [None, "training"])
def test_masks_are_refused_once_the_controlnet_has_left(cohort, tmp_path, split):
    cohort.train(group_by="patient", stages="diffusion", diffusion_steps=3)
    with pytest.raises(UserError, match="has no controlnet"):
        run_config(
            "generate", model_dir=cohort.run / "model", masks=cohort.list, mask_split=split, output_dir=tmp_path / "out"
        )

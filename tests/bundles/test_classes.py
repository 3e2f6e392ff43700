"""Balanced sets, rare classes and counterfactuals, after a few steps of training."""

import json
import pickle
from collections import Counter

import nibabel as nib
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import monai_gen
from monai_gen import UserError
from monai_gen.data.training.covariates import rare_class_repeats
from monai_gen.data.training.loaders import pad_collate
from monai_gen.generation import plan_samples
from monai_gen.networks.conditioners.fields import TextEncoder
from monai_gen.runner import Workflow
from monai_gen.weights import ModelFolder
from tests.families import UNET
from tests.support import (
    command,
    config_path,
    read_json,
    results,
    run_config,
    run_process,
    save_nifti,
    scan_pair,
    write_dataset,
)

FAST = {"num_steps": 2, "precision": "fp32", "device": "cpu", "withhold_copies": False}
TRAINING = UNET | {"max_steps": 3, "covariates": "finding,age", "val_fraction": 0, "checkpoint_interval": None}
TRAINING |= {"adversarial_weight": 0, "learning_rate": 0.03}
WITH_MASKS = TRAINING | {"mask_embedding_channels": 4, "stages": "autoencoder,diffusion,controlnet"}
BOTH = {"finding": ["clear", "mass"]}
OWN = {"finding": "clear", "age": 50}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Five of 17 cases have a mass."""
    folder = write_dataset(tmp_path_factory.mktemp("classes"), 17)
    content = read_json(folder / "dataset.json")
    for number, row in enumerate(content["training"]):
        row |= {"finding": "mass" if number < 5 else "clear", "age": 30 + number}
    (folder / "dataset.json").write_text(json.dumps(content))
    (folder / "two.json").write_text(json.dumps(content | {"training": content["training"][4:6]}))
    return folder


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    run_config("pipeline", data=data, output_dir=(folder := tmp_path_factory.mktemp("run")), **WITH_MASKS)
    return folder


@pytest.fixture(scope="module")
def model(run):
    return monai_gen.load(run, **FAST)


@pytest.fixture
def scan(tmp_path):
    """Stored as LPS with swapped axes, of a size that the networks do not divide, and in large units."""
    affine = np.array([[0, -1, 0, 5], [-1, 0, 0, 7], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    return save_nifti(tmp_path / "scan.nii.gz", 1000 + 50 * scan_pair(9, (11, 9, 7))[0], affine)


def generate(run, folder, **settings):
    run_config("generate", model_dir=run, output_dir=folder, **FAST | settings)
    return read_json(folder / "dataset.json")["training"]


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def wanted(run, values, **settings):
    requests = plan_samples(ModelFolder.open(run), covariate_values=values, **settings)
    return [(request.name, *request.fields.values()) for request in requests]


def test_lists_combine_and_each_mask_gets_every_row(run, data):
    rows = [("clear", "40"), ("clear", "60"), ("mass", "40"), ("mass", "60")] * 2
    expected = [(f"sample_{number:03d}", *row) for number, row in enumerate(rows)]
    assert wanted(run, BOTH | {"age": np.array([40, 60])}, num_samples=2) == expected
    assert wanted(run, BOTH | {"age": (40, 60)}, num_samples=2, first_index=5) == expected[5:]
    assert wanted(run, BOTH, masks=data / "two.json") == [
        (f"case{n}_00{place}", finding, f"3{n}") for n in (4, 5) for place, finding in enumerate(BOTH["finding"])
    ]
    from_library = plan_samples(ModelFolder.open(run), mask_library=data, covariate_values=BOTH, num_samples=4)
    assert Counter(request.fields["finding"] for request in from_library) == {"clear": 4, "mass": 4}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", "\ufeffFinding;Age\r\nmass;61\r\nclear;\r\n"),
        ("rows.tsv", "age\tfinding\n61\tmass\n\tclear\n"),
        ("rows.json", '[{"finding": "mass", "age": 61}, {"finding": "clear", "age": null}]'),
        ("rows.yaml", "- {finding: mass, age: 61}\n- finding: clear\n"),
    ],
)
def test_a_table_has_the_wanted_rows(run, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert wanted(run, tmp_path / name) == [("sample_000", "mass", "61"), ("sample_001", "clear", "")]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"finding": ["clear", "mas", "cyst"]}, "(?s)is 'mas'. Did you mean 'mass'.*is 'cyst'"),
        ({"findng": ["mass"]}, "no column 'findng'. Did you mean 'finding'"),
        ({"age": [40, "old"]}, "'old', and the model expects a number"),
        ({"age": []}, "empty list for 'age'"),
        ({"age": range(10**6), **BOTH}, "2,000,000 samples"),
        (["mass"], "Give a dictionary"),
        ("findng\nmass\n", "rows.csv(?s:.*)no column 'findng'"),
        ("finding,age\n", "has no rows"),
        ("finding,age\nmass,4,5\n", "line 2, has more cells"),
    ],
)
def test_what_the_model_cannot_read_is_refused_by_name(run, model, tmp_path, values, message):
    if isinstance(values, str):
        (tmp_path / "rows.csv").write_text(values)
        values = tmp_path / "rows.csv"
    for call in (lambda: wanted(run, values), lambda: model.dataset(covariate_values=values, length=1)):
        with pytest.raises(UserError, match=message):
            call()


def test_a_balanced_set_grows_notices_another_table_and_equals_pythons(run, model, tmp_path):
    table, folder = tmp_path / "secret_rows.csv", tmp_path / "out"
    table.write_text("finding,age\nclear,\nmass,61\n")
    generate(run, folder, covariate_values=str(table))
    rows = generate(run, folder, covariate_values=str(table), num_samples=2)
    assert [row["fields"]["finding"] for row in rows] == ["clear", "mass"] * 2
    assert not any(b"secret" in file.read_bytes() for file in folder.rglob("*.json"))
    dataset = pickle.loads(pickle.dumps(model.dataset(covariate_values=table, length=4)))
    batch = next(iter(DataLoader(dataset, batch_size=4)))
    assert np.array_equal(batch["image"][:, 0], [voxels(folder / row["image"]) for row in rows])
    assert (
        model.categories == BOTH and batch["finding"].tolist() == [0, 1, 0, 1] and batch["finding"].dtype == torch.long
    )
    assert np.array_equal(batch["age"], [np.nan, 61] * 2, equal_nan=True) and batch["age"].dtype == torch.float32
    alone = model.generate(index=3, covariate_values={"finding": "mass", "age": 61})
    assert torch.equal(alone.image, batch["image"][3])
    table.write_text("finding,age\nclear,\nclear,61\n")
    with pytest.raises(UserError, match="sample_001, sample_003 from another"):
        generate(run, folder, covariate_values=str(table), num_samples=2)


def test_a_dataset_has_each_mask_with_each_row(model, data):
    items = list(model.dataset(data / "two.json", covariate_values=BOTH))
    assert [(int(item["finding"]), float(item["age"])) for item in items] == [(0, 34), (1, 34), (0, 35), (1, 35)]
    assert all("label" in item for item in items) and model.dataset(length=1)[0]["finding"] == -1


def test_only_a_rare_class_of_several_patients_is_repeated():
    def repeats(counts, patients=None, **options):
        values = {f"{value}/{n}": value for value, count in counts.items() for n in range(count)}
        found = rare_class_repeats(
            values, dict.fromkeys(values, patients) if patients else {}, max_repeats=10, **options
        )
        return {values[name]: count for name, count in found.items() if count}

    assert repeats({"a": 80, "b": 5, "c": 40, "d": 4, "": 5}) == {"b": 3}
    assert repeats({"0": 5000, "1": 3, "1.0": 2}) == {"1": 9, "1.0": 9}
    assert not repeats({"a": 80, "b": 5}, patients="one")
    ages = {"60": 20} | {str(age): 5 for age in range(10)}
    assert not repeats(ages) and len(repeats(ages, categorical=True)) == 10


def test_training_repeats_a_rare_class_and_leaves_it_out_at_its_true_share(run, data):
    workflow = Workflow(config_path("pipeline"), data=data, output_dir=run, **WITH_MASKS)
    workflow.initialize()
    patches, denoiser = (workflow.parser.get_parsed_content(f"diffusion_{key}") for key in ("patches", "denoiser"))
    batch = pad_collate([patches[index] for index in range(len(patches))])
    findings = np.array(batch["fields"]["finding"])
    assert Counter(findings) == {"clear": 12, "mass": 10} and len(batch["image"].unique(dim=0)) == 22
    inputs = denoiser.inputs(batch, {f"covariate_{name}": [True] * 22 for name in ("finding", "age")})
    is_null = ~inputs["tokens.covariate_finding"].flatten(1).any(1).numpy()
    assert Counter(findings[is_null]) == {"clear": 12, "mass": 5} and not inputs["tokens.covariate_age"].any()


def test_counterfactuals_are_patient_data_with_a_difference_and_resume(run, data, tmp_path):
    settings = {"scans": data / "two.json", "edit": "counterfactual", "covariate_values": BOTH, "withhold_copies": True}
    rows = generate(run, tmp_path, **settings)
    assert [(row["scan_fields"]["finding"], row["fields"]["finding"]) for row in rows] == [
        (before, after) for before in ("mass", "clear") for after in BOTH["finding"]
    ]
    for row in rows:
        real, difference = voxels(data / f"imagesTr/{row['case']}.nii.gz"), voxels(tmp_path / row["difference"])
        assert np.allclose(voxels(tmp_path / row["image"]) - real, difference, atol=1e-4)
        assert difference.any() == (row["fields"] != row["scan_fields"])
        assert row["from_patient"] == "scan" and not row.keys() & {"copy_check", "label"}
        assert b"patient" in nib.load(tmp_path / row["difference"]).header["descrip"].item()
    before = {path: path.read_bytes() for path in tmp_path.glob("*Tr/*")}
    (tmp_path / rows[0]["difference"]).unlink()
    assert generate(run, tmp_path, **settings) == rows and all(path.read_bytes() == before[path] for path in before)
    with pytest.raises(UserError, match="from another"):
        generate(run, tmp_path, scan_values={"age": 70}, **settings)


def test_a_counterfactual_from_python_is_on_the_scans_grid(model, scan, tmp_path):
    options = {"edit": "counterfactual", "scan_values": OWN, "covariate_guidance": 2}
    same, other = model.dataset([scan], covariate_values=BOTH, **options)
    assert np.array_equal(same["image"][0], voxels(scan)) and other["difference"].any()
    assert np.allclose(other["difference"].affine, nib.load(scan).affine)
    sample = model.generate(scan, index=1, covariate_values={"finding": "mass"}, **options)
    sample.save(tmp_path / "mass.nii.gz")
    assert np.array_equal(voxels(tmp_path / "mass_difference.nii.gz"), other["difference"][0])
    label = save_nifti(tmp_path / "label.nii.gz", scan_pair(9, (11, 9, 7))[1], nib.load(scan).affine)
    kept = model.generate(scan, index=1, label=label, keep_mask=True, covariate_values={"finding": "mass"}, **options)
    assert np.array_equal(kept.label[0], voxels(label)) and not torch.equal(kept.image, sample.image)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scan_values": {"age": 50}}, "scan: its own finding is not known"),
        ({"scan_values": {"finding": "cyst"}}, "scan_values(?s:.*)'cyst'"),
        ({"scan_values": BOTH}, "scan_values has several rows"),
        ({"keep_mask": True}, "no label map to follow"),
        ({"scans": None}, "needs --scans"),
        ({"spacing": [1, 1, 1]}, "Unset spacing"),
        ({"edit_options": {"kind": "insert"}}, "edit is not counterfactual. Unset scan_values"),
    ],
)
def test_a_counterfactual_that_cannot_be_made_is_refused(run, scan, settings, message):
    usual = {"scans": scan, "scan_values": OWN, "edit_options": {"kind": "counterfactual"}}
    with pytest.raises(UserError, match=message):
        wanted(run, BOTH, **usual | settings)


def test_a_model_without_covariates_has_no_counterfactuals(quick_run, scan):
    with pytest.raises(UserError, match="reads no covariate and no text"):
        wanted(quick_run, None, scans=scan, edit_options={"kind": "counterfactual"})


OTHER_MODELS = {
    "ddpm on a coarser grid": {"overlays": "ddpm", "target_spacing": [2, 1.5, 1]},
    "2d with autoguidance": {"spatial_dims": 2, "early_share": 0.5},
    "voxels": {"latent_space": "voxels", "autoencoder_channels": None},
    "inpainting": {"config": "inpainting"},
    "code": {"config": "diffusion_autoencoder"},
    "text": {"overlays": "text", "text_column": "finding", "covariates": "age"},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", OTHER_MODELS)
def test_other_models_make_counterfactuals(data, scan, tmp_path, kind):
    settings = TRAINING | {"data": data, "stages": "autoencoder,diffusion"} | OTHER_MODELS[kind]
    if kind == "text":
        try:
            TextEncoder().signature()
        except UserError as error:
            pytest.skip(str(error))
    model = monai_gen.train(output_dir=tmp_path / "run", **{k: v for k, v in settings.items() if v is not None})
    for finding in BOTH["finding"]:
        asked = {"text": finding} if kind == "text" else {"covariate_values": {"finding": finding}}
        own = {"text": "clear"} if kind == "text" else OWN
        sample = model.generate(scan, edit="counterfactual", scan_values=own, **asked, **FAST)
        assert np.array_equal(sample.image[0], voxels(scan)) == (finding == "clear")
        assert np.allclose(sample.image[0] - sample.difference[0], voxels(scan))


@pytest.mark.slow
def test_two_ranks_write_the_same_balanced_set(run, tmp_path):
    settings = {"covariate_values": BOTH | {"age": [40, 60]}, "num_samples": 2}
    generate(run, tmp_path / "one/samples", **settings)
    run_process(command("generate", ranks=2, model_dir=run, output_dir=tmp_path / "two/samples", **FAST | settings))
    assert results(tmp_path / "one") == results(tmp_path / "two")

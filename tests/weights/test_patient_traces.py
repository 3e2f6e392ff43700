"""What a model may tell of the patients who trained it, and what only its run knows."""

import json
import shutil

import numpy as np
import pytest
from scipy import stats

from monai_gen.data.training.covariates import Covariate
from monai_gen.errors import UserError
from monai_gen.exchange.models import export_model, restore_model
from monai_gen.sharing.bundle import package_model, upgrade_bundle
from monai_gen.weights import ModelFolder
from monai_gen.weights.adapter_file import merge_adapter
from monai_gen.weights.families.student import StudentModel
from monai_gen.weights.organ_sizes import SizeDistribution
from monai_gen.weights.run_model import RunModel
from tests.support import QUICK, ROOT, read_json, run_config

OLD_MODEL = ROOT / "tests/fixtures/format_1/run/model"
ROWS = [[0.123, -1.0], [0.377, 0.251], [0.619, -1.0], [0.881, 0.749]]


def files_with(words, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if any(word.encode() in path.read_bytes() for word in words)]


@pytest.fixture
def old_model(tmp_path):
    """A model of format 1 with hashes and a mask model's rows, and the words that give them away."""
    folder = shutil.copytree(OLD_MODEL, tmp_path / "old/model")
    manifest = read_json(folder / "manifest.json")
    grid = {"shape": [16, 16, 16], "spacing": [1, 1, 1], "channel_labels": [0, 2, 6]}
    masks = {"process": manifest["process"], "latent": {}, "size_labels": [2, 6], "size_examples": ROWS, **grid}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"mask_model": masks}))
    cases = manifest["training_cases"]
    return folder, [cases["salt"], *cases["hashes"], "size_examples", "0.377,", "0.619,"]


def test_only_the_run_knows_which_scans_trained_its_model(quick_run, tmp_path):
    model = ModelFolder.open(quick_run)
    cases = model.training_cases
    assert len(cases.hashes) == model.manifest.num_training_scans == 5
    assert not files_with([cases.salt, *cases.hashes], model.path)
    shutil.copytree(model.path, tmp_path / "model")
    assert ModelFolder.open(tmp_path).training_cases is None and ModelFolder.open(tmp_path).manifest.trained_here
    shutil.copytree(quick_run / "records", tmp_path / "records")
    assert ModelFolder.open(tmp_path).training_cases == cases
    ModelFolder(OLD_MODEL).copy_to(tmp_path / "other")
    assert ModelFolder(tmp_path / "other").training_cases is None


def test_an_old_model_is_shared_without_its_hashes_and_rows(old_model, tmp_path):
    folder, private = old_model
    assert ModelFolder(folder).training_cases.hashes == private[1:3]
    export_model(folder, tmp_path / "shared/arrays")
    restore_model(tmp_path / "shared/arrays", tmp_path / "shared/restored")
    package_model(folder, tmp_path / "shared/bundle")
    assert not files_with(private, tmp_path / "shared")
    assert "| Scans | 2 |" in (tmp_path / "shared/bundle/README.md").read_text()
    assert ModelFolder.open(tmp_path / "shared/bundle").manifest.mask_model.sizes.absent == [0, 0.5]


@pytest.mark.parametrize("upgrade", [upgrade_bundle, lambda folder: RunModel(folder.parent).begin()])
def test_an_old_models_hashes_move_to_its_run(upgrade, old_model):
    folder, private = old_model
    before, cases = ModelFolder(folder).manifest, ModelFolder(folder).training_cases
    upgrade(folder)
    assert not files_with(private, folder) and read_json(folder / "manifest.json")["format_version"] == 4
    assert (ModelFolder(folder).manifest, ModelFolder(folder).training_cases) == (before, cases)


def test_upgrading_a_model_outside_a_run_writes_no_records_beside_it(tmp_path):
    upgrade_bundle(shutil.copytree(OLD_MODEL, tmp_path / "liver"))
    assert {path.name for path in tmp_path.iterdir()} == {"liver", "liver_superseded"}


def test_fine_tuning_carries_the_knowledge_on_and_a_merged_adapter_writes_only_its_folder(old_model, tmp_path):
    base, private = old_model
    run, merged = tmp_path / "run", tmp_path / "elsewhere/model"
    run.mkdir()
    (run / "adapter.safetensors").write_text("mine")
    settings = QUICK | {"num_phantoms": 3, "phantom_size": 20, "max_steps": 1, "num_previews": 0, "stages": "diffusion"}
    run_config("pipeline", "overlays/lora", base_model=base, output_dir=run, lora_rank=1, **settings)
    merge_adapter(base, run / "adapter.safetensors", merged)
    cases = ModelFolder.open(run).training_cases
    assert set(private[1:3]) < set(cases.hashes) and list(merged.parent.iterdir()) == [merged]
    merge_adapter(base, run / "adapter.safetensors", run / "merged")
    assert ModelFolder(run / "merged").training_cases == cases
    private += cases.hashes
    assert not files_with(private, merged) and not files_with(private, run / "model")
    assert "adapter.safetensors" not in files_with(private, run)
    assert files_with(["mine"], run / "superseded/edited") == ["adapter.safetensors"]


def test_a_student_knows_its_teachers_scans(tmp_path):
    student, cases = StudentModel(tmp_path, base_model=OLD_MODEL), ModelFolder(OLD_MODEL).training_cases
    student.save_light_decoder(student.start_light_decoder([4]))
    assert student.training_cases == cases and not files_with(cases.hashes, student.path)


@pytest.mark.parametrize(("column", "values"), [("patient_id", "aabb"), ("accession", "abcde")])
def test_ids_do_not_become_a_covariates_categories(column, values):
    assert Covariate.fit("site", "aabcd").categories == list("abcd")
    with pytest.raises(UserError, match="tells patients apart"):
        Covariate.fit(column, list(values))


def test_drawn_sizes_follow_the_cohort_and_are_nobodys_own():
    rng = np.random.default_rng(0)
    volumes = rng.normal(size=(300, 1)) * [1, 1, 0] + rng.normal(size=(300, 3)) * [0.5, 0.5, 1]
    rows = (stats.rankdata(volumes, axis=0) / 301).round(3)
    rows[:, 2] = np.where(rows[:, 2] < 0.3, -1, (rows[:, 2] - 0.3) / 0.7)
    sizes = SizeDistribution.fit(rows)
    drawn = np.array([sizes.draw(rng) for _ in range(2000)])
    assert np.abs(stats.spearmanr(drawn).statistic - stats.spearmanr(rows).statistic).max() < 0.08
    assert (drawn[:, 2] == -1).mean() == pytest.approx(0.3, abs=0.04)
    assert all(stats.kstest(column[column >= 0], "uniform").statistic < 0.05 for column in drawn.T)
    assert not set(map(tuple, drawn)) & set(map(tuple, rows))


def test_a_few_cases_leave_only_how_often_each_label_is_absent():
    assert SizeDistribution.fit(ROWS).model_dump() == {"absent": [0, 0.5], "loadings": [[], []]}
    assert 0 <= SizeDistribution.fit([[0.5]]).draw(np.random.default_rng(0))[0] <= 1

"""Models, adapters, arrays, bundles and samples that the releases stored give the releases' own images."""

import shutil

import pytest

import monai_gen
from monai_gen.__main__ import main
from tests.stored.commands import BASE, CPU, FROM_MASK, MASK, RELEASES, RUNS, SAMPLING, SECOND, upgraded
from tests.stored.compare import SAME_MODEL, assert_same_samples, assert_same_weights, stamps, volumes
from tests.support import read_json, relative_error, run_config

pytestmark = pytest.mark.usefixtures("study")
each_release = pytest.mark.parametrize("release", RELEASES)
MODELS = [(release, name) for name, run in RUNS.items() for release in run.releases if not run.earlier]


@pytest.mark.parametrize(("release", "name"), MODELS)
def test_a_model_gives_the_same_image(name):
    run = RUNS[name]
    run_config(run.generate, model_dir=f"finished/{name}/model", output_dir="today", **upgraded(run.sampling))
    assert_same_samples("today", f"images/{name}")


@pytest.mark.parametrize(("release", "folder"), [*((release, BASE) for release in RELEASES), (SECOND, "bundle")])
def test_load_opens_a_run_or_a_packaged_bundle_as_it_is(folder):
    before = stamps(folder, "**/*")
    sample = monai_gen.load(folder, **CPU).generate(MASK, seed=SAMPLING["seed"], num_steps=SAMPLING["num_steps"])
    (expected,) = volumes("images/masks", "images")
    assert relative_error(sample.image[0], expected.get_fdata()) < SAME_MODEL
    assert stamps(folder, "**/*") == before


@pytest.mark.parametrize("release", [SECOND])
def test_a_packaged_bundle_runs_by_its_own_config_once_upgraded(tmp_path):
    main(["upgrade", "bundle"])
    run_config(tmp_path / "study/bundle/configs/inference.json", output_dir="today", **FROM_MASK)
    assert_same_samples("today", "images/masks")


@each_release
def test_an_adapter_merges_into_the_model_that_it_came_from():
    adapter = shutil.copy("finished/lora/adapter.safetensors", ".")
    run_config("merge_adapter", base_model=BASE, adapter=adapter, model_dir="merged")
    assert_same_weights("merged", "finished/lora/model", 1e-6)
    run_config("generate", model_dir="merged", output_dir="today", **FROM_MASK)
    assert_same_samples("today", "images/lora")


@each_release
def test_arrays_restore_to_the_model_that_they_came_from():
    run_config("restore", weights_dir="arrays", model_dir="restored")
    assert_same_weights("restored", f"{BASE}/model", 0)
    run_config("generate", model_dir="restored", output_dir="today", **FROM_MASK)
    assert_same_samples("today", "images/masks")


@each_release
def test_a_sample_folder_is_extended_and_keeps_its_samples():
    before = stamps("images/masks", "*Tr/*")
    run_config("generate", model_dir=BASE, output_dir="images/masks", num_samples=2, **FROM_MASK)
    assert before and before.items() < stamps("images/masks", "*Tr/*").items()
    assert_same_samples("images/masks", "extended")
    assert len(read_json("images/masks/dataset.json")["training"]) == 2

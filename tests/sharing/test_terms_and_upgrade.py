"""The licence that a bundle inherits, gated repositories, and bundles of earlier releases."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import yaml
from monai.transforms import LoadImage

import monai_gen
from monai_gen.__main__ import main
from monai_gen.errors import UserError
from monai_gen.sharing.bundle import package_model
from monai_gen.sharing.hub import download_model
from monai_gen.weights import ModelFolder
from monai_gen.weights.maisi.importing import import_maisi
from tests.support import ROOT, read_json, run_config
from tests.weights.published import narrow_the_variants, write_published

FIXTURES = ROOT / "tests/fixtures"
CLAUSES = "A clause that stands in for the real wording.\n" * 30
TEXTS = {
    "rflow-mr": f"NVIDIA License\nUse it non-commercially.\n{CLAUSES}",
    "rflow-ct": f"NVIDIA Open Model License\n{CLAUSES}",
}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    def convert(variant, text):
        narrow_the_variants(monkeypatch)
        write_published(tmp_path / "hub", variant)
        (tmp_path / "hub/LICENSE").write_text(text)
        return import_maisi(variant, tmp_path / "model", weights_dir=tmp_path / "hub").model.path

    return convert


def hub_header(bundle):
    return yaml.safe_load((bundle / "README.md").read_text().split("---\n")[1])


@pytest.mark.parametrize(
    ("variant", "allowed", "refused"), [("rflow-mr", "cc-by-nc-4.0", "cc-by-4.0"), ("rflow-ct", "mit", "cc0-1.0")]
)
def test_nvidias_text_goes_with_its_weights(variant, allowed, refused, imported, tmp_path):
    model = imported(variant, TEXTS[variant])
    with pytest.raises(UserError, match="derives from weights under NVIDIA"):
        package_model(model, tmp_path / "first", licence=refused)
    package_model(model, tmp_path / "first", licence=allowed)
    package_model(tmp_path / "first", tmp_path / "second")
    for bundle in (tmp_path / "first", tmp_path / "second"):
        text = (bundle / "LICENSE").read_text()
        assert text.count(TEXTS[variant]) == 1 and allowed in text and hub_header(bundle)["license"] == "other"
        assert (bundle / "Notice").exists() == (variant == "rflow-ct")


def test_without_nvidias_text_the_user_must_give_it(imported, tmp_path):
    model = imported("rflow-mr", f"Apache License, Copyright NVIDIA\n{CLAUSES}")
    with pytest.raises(UserError, match="--licence_file"):
        package_model(model, tmp_path / "bundle")
    with pytest.raises(UserError, match="must be non-commercial"):
        package_model(model, tmp_path / "bundle", licence_file=tmp_path / "hub/LICENSE")
    (tmp_path / "terms.txt").write_text(TEXTS["rflow-mr"])
    package_model(model, tmp_path / "bundle", licence_file=tmp_path / "terms.txt")
    assert TEXTS["rflow-mr"] in (tmp_path / "bundle/LICENSE").read_text()


def test_a_packaged_models_own_terms_bind_what_derives_from_it(tmp_path):
    package_model(FIXTURES / "format_1/run", tmp_path / "base", licence="cc-by-nc-4.0")
    assert hub_header(tmp_path / "base")["license"] == "cc-by-nc-4.0"
    with pytest.raises(UserError, match="must be non-commercial"):
        package_model(tmp_path / "base", tmp_path / "derived", licence="mit")


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_repository_says_what_to_do(status, tmp_path, monkeypatch):
    def denied(*_, **__):
        error = OSError(f"{status} Client Error.")
        error.response = SimpleNamespace(status_code=status)
        # The library reports a 403 as the cause of a file that it cannot find.
        raise error if status == 401 else FileNotFoundError("Not in the local cache.") from error

    for function in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(f"huggingface_hub.{function}", denied)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_: tmp_path)
    with pytest.raises(UserError, match="Accept its terms at https://huggingface.co/lab/ct, then run `hf auth login`"):
        download_model("lab/ct")
    with pytest.raises(UserError, match="Accept its terms at https://huggingface.co/nvidia/NV-Generate-MR,"):
        import_maisi("rflow-mr", tmp_path / "model")


def test_an_old_bundle_loads_as_it_is_and_runs_once_upgraded(tmp_path):
    bundle = shutil.copytree(FIXTURES / "format_2/bundle", tmp_path / "bundle")
    config = bundle / "configs/inference.json"
    config.write_text(edited := json.dumps(read_json(config) | {"initialize": ["$1 / 0"], "model": "$1 / 0"}))
    settings = {"num_steps": 2, "seed": 3, "precision": "fp32", "device": "cpu"}
    before = monai_gen.load(bundle).generate(**settings).image
    for _ in range(2):
        main(["upgrade", str(bundle)])
    assert [path.read_text() for path in tmp_path.glob("bundle_superseded/configs/*inference.json")] == [edited]
    assert set(re.findall(r"monai_gen[\w.]*", config.read_text())) == {"monai_gen.sharing.PackagedModel"}
    assert ModelFolder.open(bundle).manifest == ModelFolder.open(FIXTURES / "format_2/bundle").manifest
    run_config(config, output_dir=tmp_path / "out", **settings)
    (path,) = tmp_path.glob("out/imagesTr/*")
    assert torch.allclose(LoadImage()(path), before[0], atol=0.01)
    with pytest.raises(UserError, match="num_steps"):
        run_config(config, output_dir=tmp_path / "out", num_stepz=2)
    with pytest.raises(SystemExit, match="is not a model folder"):
        main(["upgrade", str(tmp_path / "out")])

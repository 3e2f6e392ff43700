"""The two promises. The release's own code, from its archive, says what it offers and stores a run of every family."""

import pkgutil
import re
import shutil
import sys

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_gen.runner.messages import short_message
from monai_gen.weights import ModelFolder
from scripts.refresh import EARLIER_RUNS, shipped_digests
from tests.release import record
from tests.support import ROOT, environment, read_json, relative_error, run_config, run_process

TODAY = ROOT / "bundles"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(ROOT / "tests/fixtures/release_0.1.0.tar.gz", folder)
    shutil.copytree(folder / "bundles", folder / "monai_gen/bundles")
    run_process([sys.executable, record.__file__, folder], env=environment() | {"PYTHONPATH": str(folder)}, cwd=folder)
    assert read_json(folder / "offered.json")["package"].startswith(str(folder))
    return folder


@pytest.fixture(params=["today's bundles", "a copy of the release's"])
def bundles(request, stored):
    return TODAY if request.param == "today's bundles" else stored / "bundles"


def same_default(before, now):
    """A record, such as a section of the manifest, may have gained fields at its end."""
    return before == now or re.fullmatch(rf"{re.escape(before[:-1])}(, \w+=[^,]+)+\)", now)


def broken_calls(before, now):
    """How calls that suited the parameters ``before`` would fail, or change their meaning."""
    if before is None:
        return []
    if before and before[0][0] == "self":
        before, now = before[1:], now[1:]
    new = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}
    faults = [f"{name} is required" for name, kind, default in now if default == "required" and "VAR" not in kind]
    faults = [fault for fault in faults if [fault.split()[0], "required"] not in [item[::2] for item in before]]
    for place, (name, kind, default) in enumerate(before):
        if name not in new:
            faults.append(f"{name} is gone")
        elif kind == "POSITIONAL_OR_KEYWORD" and new[name][:2] != (place, kind):
            faults.append(f"{name} has moved")
        elif default != "required" and not same_default(default, new[name][2]):
            faults.append(f"{name} was {default} by default")
    return faults


def test_every_name_still_takes_its_arguments(stored):
    names = read_json(stored / "offered.json")["names"]
    assert len(names) > 900
    faults = {name: broken_calls(old, record.parameters(pkgutil.resolve_name(name))) for name, old in names.items()}
    assert not {name: found for name, found in faults.items() if found}


def test_every_config_still_has_its_keys_and_arguments(stored):
    offered = read_json(stored / "offered.json")
    assert len(offered["files"]) > 40 and all((TODAY / file).is_file() for file in offered["files"])
    lost = {file: set(keys) - set(record.config_keys(TODAY, file)) for file, keys in offered["keys"].items()}
    assert not {file: keys for file, keys in lost.items() if keys}


def voxels(folder):
    arrays = {str(path.relative_to(folder)): nib.load(path).get_fdata() for path in folder.glob("*Tr/*")}
    assert any(array.std() > 0 for name, array in arrays.items() if name.startswith("images"))
    return arrays


@pytest.mark.parametrize(("family", "precision"), [*((name, "fp32") for name in record.FAMILIES), ("masks", "bf16")])
def test_a_stored_model_gives_the_same_images(family, precision, bundles, stored, tmp_path):
    record.generate(bundles, family, stored, tmp_path, precision)
    now, before = voxels(tmp_path), voxels(stored / family / precision)
    assert now.keys() == before.keys()
    assert max(np.abs(now[name] - before[name]).max() for name in now) < 0.002  # In HU: float32's rounding.


def weights(run):
    model = ModelFolder.open(run)
    tensors = [tensor for part in sorted(model.manifest.networks) for _, tensor in sorted(model.tensors(part).items())]
    return torch.cat([tensor.flatten() for tensor in tensors if tensor.ndim > 1])


@pytest.mark.parametrize("family", record.FAMILIES)
def test_an_interrupted_run_continues_to_the_releases_weights(family, bundles, stored, tmp_path, log):
    run = shutil.copytree(stored / family / "stopped", tmp_path / "run")
    record.train(bundles, family, stored, run)
    assert "Resuming at step 2" in log.text and "with a change" not in log.text and "starts again" not in log.text
    assert relative_error(weights(run), weights(stored / family / "whole")) < 1e-3


def test_a_run_keeps_its_preset_and_sees_a_changed_component_after_an_upgrade(stored, tmp_path, log):
    bundles, run = (
        shutil.copytree(TODAY, tmp_path / "bundles"),
        shutil.copytree(stored / "masks/stopped", tmp_path / "run"),
    )

    def edit(name, old, new):
        path = bundles / "latent_diffusion/configs" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    edit("controlnet.yaml", "labelled: true", "labelled: $True")
    with pytest.raises(RuntimeError) as caught:
        record.train(bundles, "masks", stored, run)
    assert "controlnet_patches was" in short_message(caught.value)
    edit("controlnet.yaml", "labelled: $True", "labelled: true")
    edit("shared/presets.yaml", "controlnet_learning_rate: {tiny: 0.003", "controlnet_learning_rate: {tiny: 0.03")
    edit("shared/presets.yaml", "latent_channels: {tiny: 4", "latent_channels: {tiny: 8")
    for _ in range(2):  # The second time, the records are today's.
        record.train(bundles, "masks", stored, run)
        assert relative_error(weights(run), weights(stored / "masks/whole")) < 1e-3
    assert log.text.count("latent_channels stays 4") == 2
    with pytest.raises(RuntimeError) as caught:
        record.train(bundles, "masks", stored, run, preset="small", unet_norm_groups=4)
    assert "was 1.0, and is now 20.0" in short_message(caught.value)


def test_every_shipped_component_is_declared_equivalent_to_the_releases():
    declared = set(read_json(EARLIER_RUNS)["equivalent_definitions"].split())
    assert shipped_digests() <= declared, "See 'Changing a bundle' in docs/architecture.md."


def test_a_finished_run_is_left_as_it_is(bundles, stored, tmp_path):
    run = shutil.copytree(stored / "masks/whole", tmp_path / "run")
    record.train(bundles, "masks", stored, run)
    assert torch.equal(weights(run), weights(stored / "masks/whole")) and not (run / "superseded").exists()
    np.testing.assert_equal(voxels(run / "samples"), voxels(stored / "masks/whole/samples"))


def test_stored_adapters_and_arrays_open_whole(stored, tmp_path):
    adapter = stored / "lora/whole/adapter.safetensors"
    run_config("merge_adapter", base_model=stored / "masks/whole", adapter=adapter, model_dir=tmp_path / "merged")
    assert relative_error(weights(tmp_path / "merged"), weights(stored / "lora/whole")) < 1e-6
    run_config("restore", weights_dir=stored / "arrays", model_dir=tmp_path / "restored")
    assert torch.equal(weights(tmp_path / "restored"), weights(stored / "masks/whole"))

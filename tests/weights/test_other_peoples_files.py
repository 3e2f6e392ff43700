"""Models from somebody else are data, and no writer loses a file that is not its own."""

import errno
import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.transforms import Orientationd, Spacingd
from safetensors.torch import save_file

from monai_gen.errors import UserError
from monai_gen.exchange import load_arrays, save_c_source
from monai_gen.exchange.models import export_model, restore_model
from monai_gen.sharing.bundle import package_model
from monai_gen.utils import files
from monai_gen.weights import ModelFolder, load_adapter
from monai_gen.weights.checkpoints import CheckpointFolder
from monai_gen.weights.maisi.exporting import export_maisi
from monai_gen.weights.maisi.importing import import_maisi
from monai_gen.weights.maisi.state import read_published
from monai_gen.weights.maisi.variants import VARIANTS
from tests.support import ROOT, read_json

MODEL = ROOT / "tests/fixtures/format_1/run/model"


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "run/model")


def edit(path, change):
    change(content := read_json(path))
    path.write_text(json.dumps(content))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["../outside", "{tmp}/outside", "a/b", "..", r"..\outside", "C:outside", 'a"\n', ""])
def test_a_networks_name_is_no_path(name, model, tmp_path):
    def rename(manifest):
        manifest["networks"][name.format(tmp=tmp_path)] = manifest["networks"]["unet"]

    edit(model / "manifest.json", rename)
    shutil.copyfile(model / "manifest.json", model / "model.json")
    for command in (export_model, restore_model):
        with pytest.raises(UserError, match="a network's name"):
            command(model, tmp_path / "out")
    assert os.listdir(tmp_path) == ["run"]


def test_a_target_among_the_arguments_is_refused(model):
    nested = {"channels": [{"_target_": "builtins.dict"}]}
    edit(model / "manifest.json", lambda m: m["networks"]["unet"]["architecture"]["arguments"].update(nested))
    with pytest.raises(UserError, match="cannot hold a _target_"):
        ModelFolder(model).has("unet")


@pytest.mark.parametrize("text", ["$import not_a_module", "%missing.json::key", "@missing", "a @::::::::b"])
def test_text_in_a_manifest_stays_text_in_a_bundle(text, model, tmp_path):
    def plant(manifest):
        manifest["scans"]["modalities"].insert(0, text)
        manifest["labels"]["names"]["2"] = text
        manifest["networks"]["autoencoder"]["architecture"]["arguments"]["use_checkpoint"] = text

    edit(model / "manifest.json", plant)
    package_model(model, tmp_path / "bundle", authors=text)
    parser = ConfigParser()
    parser.read_config(tmp_path / "bundle/configs/inference.json")
    parser.read_meta(tmp_path / "bundle/configs/metadata.json")
    parser["bundle_root"] = str(tmp_path / "bundle")
    assert parser.get_parsed_content("_meta_")["authors"].replace(" ", "") == text.replace(" ", "")
    assert parser.get_parsed_content("network_def")["autoencoder"].use_checkpoint == text
    if text[0] in "$@%":
        with pytest.raises(UserError, match="cannot go into a config"):
            export_maisi(model, tmp_path / "maisi")


@pytest.mark.parametrize("depth", [50, 100_000])
def test_deep_nesting_is_refused_in_words(depth, model, tmp_path):
    edit(model / "manifest.json", lambda m: m["networks"]["unet"]["architecture"]["arguments"].update(x="DEEP"))
    text = (model / "manifest.json").read_text().replace('"DEEP"', "[" * depth + "]" * depth)
    (model / "manifest.json").write_text(text)
    adapter = f'{{"format_version": 1, "base": "", "rank": 1, "manifest": {text}}}'
    save_file({}, tmp_path / "adapter", metadata={"adapter": adapter})
    with pytest.raises(UserError, match="nested too deeply"):
        ModelFolder(model).has("unet")
    with pytest.raises(UserError, match="nested too deeply"):
        load_adapter(ModelFolder(MODEL), tmp_path / "adapter")
    with pytest.raises(UserError, match="is not valid|nested too deeply"):
        load_arrays(model)


def test_a_model_folder_keeps_edited_and_foreign_weights(model):
    folder = ModelFolder(model)
    networks = {part: folder.network(part) for part in ("unet", "autoencoder")}
    networks["unet"].conv_in.conv.bias.data += 1
    for part in networks:
        (model / folder.stored(part).file).write_text(f"my {part}")
    folder.save(networks)
    assert {b"my unet", b"my autoencoder"} <= set(contents(model).values()) and folder.codec() and folder.denoiser()
    replaced = model / folder.stored("unet").file
    folder.save(without=["unet"])
    assert not replaced.exists()


def test_a_checkpoint_that_the_user_has_renamed_is_not_pruned(tmp_path):
    for name in ("step_0.pt", "step_000000001 copy.pt", "step_best.pt"):
        (tmp_path / name).write_text("mine")
    before, folder = contents(tmp_path), CheckpointFolder(tmp_path, keep=1)
    newest = [folder.save(step, {}) for step in (1, 2)][-1]
    assert before.items() <= contents(tmp_path).items() and folder.newest_sound_file() == newest


@pytest.mark.parametrize("name", ["exchange", "restore", "package", "maisi export", "maisi import", "c source"])
@pytest.mark.parametrize("whose", ["foreign", "edited"])
def test_no_writer_loses_a_file(name, whose, imported, narrow, tmp_path):
    hub = imported[1][0].path.with_name("hub")
    if name == "restore":
        export_model(MODEL, tmp_path / "arrays")
    command = {
        "exchange": lambda out: export_model(MODEL, out),
        "restore": lambda out: restore_model(tmp_path / "arrays", out),
        "package": lambda out: package_model(MODEL, out),
        "maisi export": lambda out: export_maisi(MODEL, out),
        "maisi import": lambda out: import_maisi("rflow-ct", out, weights_dir=hub),
        "c source": lambda out: save_c_source(torch.nn.Linear(1, 1), out / "net"),
    }[name]
    command(out := tmp_path / "out")
    if whose == "foreign":
        shutil.rmtree(out / ".monai_gen", ignore_errors=True)
    mine = {path: b"mine" for path in contents(out) if ".monai_gen" not in path.parts}
    for path in mine:
        path.write_bytes(b"mine")
    with pytest.raises(UserError):
        command(out)
    assert mine.items() <= contents(out).items()


def test_a_maisi_export_keeps_edited_definitions_and_stands_beside_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    export_maisi(MODEL, tmp_path)
    (tmp_path / "label_dict.json").write_text("mine")
    (tmp_path / "models/unet.pt").unlink()
    with pytest.raises(UserError, match="label_dict.json"):
        export_maisi(MODEL, tmp_path)
    assert list(contents(tmp_path).values()).count(b"mine") == 2


def test_packaging_that_is_stopped_or_fills_the_disk_leaves_no_weights(tmp_path, monkeypatch):
    class Full:
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

        def flush(self):
            pass

    save = torch.save
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda tensors, _: save(tensors, Full()))
        with pytest.raises(UserError, match="The disk is full"):
            package_model(MODEL, tmp_path / "bundle")
        patch.setattr(
            torch, "save", lambda *args: (save(*args), signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None))
        )
        with pytest.raises(SystemExit):
            package_model(MODEL, tmp_path / "bundle")
        assert not os.listdir(tmp_path) and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        patch.setattr(files, "_remove", lambda _: None)  # As after SIGKILL.
        with pytest.raises(SystemExit):
            package_model(MODEL, tmp_path / "bundle")
    assert list(tmp_path.glob(".partial-*/models/model.pt"))
    package_model(MODEL, tmp_path / "bundle")
    assert os.listdir(tmp_path) == ["bundle"]


def test_a_scale_factor_that_went_through_transforms_is_read(imported, narrow, tmp_path):
    latent = MetaTensor(torch.rand(1, 4, 4, 4), affine=np.diag([-1.0, 2, 1, 1]), meta={"dim": np.int16([3, 4, 4, 4])})
    latent.meta["scl_slope"] = np.float32(1)
    scale = 1 / Spacingd("image", 1.5)(Orientationd("image", "RAS")({"image": latent}))["image"].std()
    network = VARIANTS["rflow-ct"].networks["unet"]
    content = {"unet_state_dict": imported[1][1]["unet"].state_dict(), "scale_factor": scale}
    torch.save(content, tmp_path / "unet.pt")
    assert read_published(tmp_path / "unet.pt", network)[1] == scale.item()
    torch.save(content | {"other": np.array([{}])}, tmp_path / "unet.pt")
    with pytest.raises(UserError, match="is refused"):
        read_published(tmp_path / "unet.pt", network)

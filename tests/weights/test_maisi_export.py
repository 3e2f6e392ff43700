"""Files for NVIDIA's scripts and the zoo's bundle, and commands that are cut short."""

import errno
import json
import os
import pydoc
import shutil
import zipfile

import pytest
import torch
from monai.bundle import ConfigParser, ConfigWorkflow

from monai_gen.engines import MAISIControlNetTrainer
from monai_gen.errors import UserError
from monai_gen.exchange.models import export_model, restore_model
from monai_gen.networks import Architecture
from monai_gen.utils import files
from monai_gen.utils.files import atomic_folder
from monai_gen.weights import ModelFolder
from monai_gen.weights.maisi.exporting import export_maisi
from monai_gen.weights.maisi.importing import import_maisi
from monai_gen.weights.maisi.variants import VARIANTS
from tests.support import QUICK, ROOT, read_json, relative_error, run_config
from tests.weights.published import stock_networks, write_published

PARTS = {
    "autoencoder_def": "autoencoder",
    "diffusion_unet_def": "unet",
    "controlnet_def": "controlnet",
    "mask_generation_autoencoder_def": "mask_autoencoder",
    "mask_generation_diffusion_def": "mask_unet",
}


def state_in(path):
    content = torch.load(path, weights_only=True)
    return content.get("unet_state_dict", content.get("controlnet_state_dict", content))


@pytest.mark.parametrize(("version", "scheduler"), [(1, "DDPMScheduler"), (2, "RFlowScheduler")])
def test_an_export_has_nvidias_keys_and_file_names(version, scheduler, imported, narrow, tmp_path):
    model, networks = imported[version]
    export_maisi(model.path, tmp_path)
    assert set(os.listdir(tmp_path / "models")) == set(os.listdir(model.path.with_name("hub") / "models"))
    config = read_json(tmp_path / "networks.json")
    parser = ConfigParser(config)
    for key, part in PARTS.items():
        if version == 2 and part == "mask_unet":
            assert config[key]["_target_"] == "scripts.adagn_unet.DiffusionModelUNetMaisiAdaGN"
            key = "mask_unet::network"
        network = parser.get_parsed_content(key)
        network.load_state_dict(state_in(tmp_path / config[part]["file"]))
        torch.testing.assert_close(network.state_dict(), networks[part].state_dict(), rtol=0, atol=0)
    flow = parser.get_parsed_content("noise_scheduler")
    flow.set_timesteps(2, input_img_size_numel=64**3)
    assert flow.timesteps.tolist() == pytest.approx([1000, 2000 / 3], rel=1e-3)
    assert type(parser.get_parsed_content("mask_generation_noise_scheduler")).__name__ == scheduler
    assert (config["latent_channels"], config["mask_generation_latent_shape"]) == (4, [4, 8, 8, 8])


def test_the_maisi_preset_exports_what_nvidias_configs_build(tmp_path):
    narrowed = {"autoencoder_channels": [4, 8, 16], "unet_channels": [4, 8, 16, 32]}
    narrowed |= {"autoencoder_norm_groups": 2, "unet_norm_groups": 2, "unet_network::num_head_channels": 2}
    brief = {"max_steps": 1, "num_phantoms": 2, "phantom_size": 32, "num_workers": 0, "num_previews": 0}
    run_config(
        "pipeline", output_dir=tmp_path, preset="maisi", stages="autoencoder,diffusion,controlnet", val_fraction=0,
        adversarial_weight=0, warmup_steps=0, precision="fp32", **narrowed, **brief,
    )  # fmt: skip
    export_maisi(tmp_path, tmp_path / "exported")
    stock = stock_networks("rflow-ct")
    for part, network in stock.items():
        network.load_state_dict(state_in(tmp_path / f"exported/models/{part}.pt"))
    latent = torch.randn(1, 4, 4, 4, 4)
    assert relative_error(stock["autoencoder"].decode(latent), ModelFolder.open(tmp_path).codec().decode(latent)) < 1e-4


@pytest.mark.parametrize("name", ["FoldedAutoencoder", "ByAxisControlNet"])
def test_the_class_paths_in_earlier_exports_still_resolve(name):
    assert pydoc.locate(f"monai_gen.networks.by_axis.{name}") is Architecture(name=name).network_class


def test_a_run_from_before_the_preset_built_maisis_autoencoder_keeps_its_own(tmp_path):
    settings = QUICK | {"preset": "maisi", "autoencoder_norm_groups": 2, "num_workers": 0, "num_previews": 0}
    settings = {key: value for key, value in settings.items() if not key.startswith(("unet", "mask"))}
    run_config("autoencoder", output_dir=tmp_path, maisi_autoencoder=False, **settings | {"max_steps": 1})
    record = read_json(path := tmp_path / "records/autoencoder.json")
    del record["settings"]["maisi_autoencoder"]
    path.write_text(json.dumps(record))
    (tmp_path / "records/recipe.json").unlink()
    for steps in (2, 3):
        run_config("autoencoder", output_dir=tmp_path, **settings | {"max_steps": steps})
        assert ModelFolder.open(tmp_path).stored("autoencoder").architecture.name == "AutoencoderKL"


def test_the_overlay_lets_the_zoos_config_load_its_files(tmp_path):
    stock = write_published(tmp_path, "ddpm-ct")
    fresh = stock_networks("ddpm-ct")
    unet, control = (
        torch.load(tmp_path / f"models/{name}_3d_ddpm-ct.pt", weights_only=False)
        for name in ("diff_unet", "controlnet")
    )
    # The keys of the zoo's train.json that the overlay meets.
    zoo = {
        "load_diffusion": "$@diffusion_unet.load_state_dict(@checkpoint_diffusion_unet['unet_state_dict'])",
        "copy_controlnet_state": "$monai.networks.utils.copy_model_state(@controlnet, @diffusion_unet.state_dict())",
        "load_controlnet": "$@controlnet.load_state_dict(@checkpoint_controlnet['controlnet_state_dict'])",
        "train": {
            "trainer": {
                "_target_": "scripts.trainer.MAISIControlNetTrainer",
                "_requires_": ["@load_diffusion", "@copy_controlnet_state", "@load_controlnet"],
                "train_data_loader": [0],
                "loss_function": "$torch.nn.L1Loss()",
                "inferer": None,
                "device": "cpu",
                "max_epochs": 1,
                "diffusion_unet": "@diffusion_unet",
                "controlnet": "@controlnet",
                "optimizer": "$torch.optim.SGD(@controlnet.parameters())",
                "noise_scheduler": {"_target_": "monai.networks.schedulers.DDPMScheduler"},
            }
        },
    }
    (tmp_path / "train.json").write_text(json.dumps(zoo))
    given = {"diffusion_unet": fresh["unet"], "controlnet": fresh["controlnet"]}
    given |= {"checkpoint_diffusion_unet": unet, "checkpoint_controlnet": control}
    overlay = ROOT / "bundles/maisi/configs/overlays/zoo_trainer.yaml"
    workflow = ConfigWorkflow(
        [str(tmp_path / "train.json"), str(overlay)], logging_file=False, workflow_type=None, **given
    )
    trainer = workflow.parser.get_parsed_content("train::trainer")
    assert isinstance(trainer, MAISIControlNetTrainer)
    torch.testing.assert_close(trainer.diffusion_unet.state_dict(), stock["unet"].state_dict())
    torch.testing.assert_close(trainer.controlnet.state_dict(), stock["controlnet"].state_dict())


class Killed(BaseException):
    pass


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".monai_gen" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture
def commands(imported, narrow, unet_run, tmp_path):
    hub = shutil.copytree(imported[1][0].path.with_name("hub"), tmp_path / "hub")
    (hub / "datasets").mkdir()
    with zipfile.ZipFile(hub / "datasets/all_masks_flexible_size_and_spacing_4000.zip", "w") as archive:
        archive.writestr("mask.txt", "a mask")
    for name in (VARIANTS["rflow-ct"].library_index, "all_anatomy_size_conditions.json"):
        (hub / "datasets" / name).write_text("[]")

    def restore(folder):
        if not (tmp_path / "arrays").exists():
            export_model(unet_run, tmp_path / "arrays")
        restore_model(tmp_path / "arrays", folder)

    return {
        "export": lambda folder: export_maisi(unet_run, folder),
        "import": lambda folder: import_maisi("rflow-ct", folder, weights_dir=hub, library=True),
        "exchange": lambda folder: export_model(unet_run, folder),
        "restore": restore,
    }


@pytest.mark.parametrize("name", ["export", "import", "exchange", pytest.param("restore", marks=pytest.mark.slow)])
def test_the_same_command_finishes_what_a_kill_or_a_full_disk_cut_short(name, commands, tmp_path, monkeypatch):
    commands[name](tmp_path / "whole/result")
    rename = os.replace
    for place, (count, fault) in enumerate([(2, Killed()), (5, Killed()), (2, OSError(errno.ENOSPC, "Disk full"))]):
        result, calls = tmp_path / f"cut{place}/result", []

        def failing(*paths, calls=calls, count=count, fault=fault):
            calls.append(paths)
            if len(calls) == count:
                raise fault
            rename(*paths)

        with (
            monkeypatch.context() as patch,
            pytest.raises(Killed if isinstance(fault, Killed) else (OSError, UserError), match="full|^$"),
        ):
            patch.setattr(os, "replace", failing)
            if isinstance(fault, Killed):  # A killed process tidies nothing.
                patch.setattr(files, "_remove", lambda _: None)
            commands[name](result)
        assert bool(list(result.parent.rglob(".partial-*"))) == isinstance(fault, Killed)
        commands[name](result)
        assert contents(result.parent) == contents(tmp_path / "whole") and not list(result.parent.rglob(".partial-*"))


def test_an_unfinished_export_of_another_model_is_not_completed(imported, tmp_path):
    export_maisi(imported[1][0].path, tmp_path)
    (tmp_path / "networks.json").unlink()
    with pytest.raises(UserError, match="never overwrites"):
        export_maisi(imported[2][0].path, tmp_path)


def test_a_folder_that_is_still_being_written_is_spared(tmp_path):
    with atomic_folder(tmp_path / "result") as first:
        (first / "kept").touch()
        with pytest.raises(Killed), atomic_folder(tmp_path / "result"):
            raise Killed
    assert os.listdir(tmp_path) == ["result"] and os.listdir(tmp_path / "result") == ["kept"]

"""Each part of controlnet.yaml can be swapped with one overlay."""

import json
import shutil

import pytest
import yaml
from monai.networks.nets import ControlNet

from monai_gen import UserError
from monai_gen.data import write_phantoms
from monai_gen.engines import ControlNetTrainer
from monai_gen.inferers import Sampler
from tests.support import read_json, run_config

CALLS = []


class CountingSampler(Sampler):
    def __call__(self, *arguments, **options):
        CALLS.append("inferer")
        return super().__call__(*arguments, **options)


class CountingTrainer(ControlNetTrainer):
    def sample_noise(self, *arguments):
        CALLS.append("trainer")
        return super().sample_noise(*arguments)


@pytest.fixture
def swapped(request, tmp_path):
    """Trains a new ControlNet on a short run's denoiser with this overlay, and returns the trainer."""
    shutil.copytree(
        request.getfixturevalue(getattr(request, "param", "quick_run")) / "model", base := tmp_path / "base"
    )
    manifest = read_json(base / "manifest.json")
    del manifest["networks"]["controlnet"], manifest["mask_conditioner"]
    (base / "manifest.json").write_text(json.dumps(manifest))
    CALLS.clear()

    def run(overlay, **settings):
        (tmp_path / "swap.yaml").write_text(yaml.safe_dump(overlay))
        few = {"max_steps": 2, "num_phantoms": 3, "phantom_size": 16, "num_steps": 1, "num_previews": 0} | settings
        pipeline = run_config("controlnet", tmp_path / "swap.yaml", base_model=base, output_dir=tmp_path / "run", **few)
        return pipeline.parser.get_parsed_content("controlnet_trainer")

    return run


def test_the_data(swapped, tmp_path):
    source = str(write_phantoms(tmp_path / "others", count=5, shape=(16, 16, 16)))
    trainer = swapped({"data_list": {"_target_": "monai_gen.data.read_data_list", "source": source}})
    assert len(trainer.data_loader.dataset) == 4 and not (tmp_path / "run/phantoms").exists()


def test_monais_controlnet_is_refused_for_the_lean_backbone(swapped):
    with pytest.raises(UserError, match="ControlNet does not fit LeanUNet.*--backbone unet"):
        swapped({"controlnet_network::_target_": "monai.networks.nets.ControlNet"})


@pytest.mark.parametrize("swapped", ["unet_run"], indirect=True)
def test_the_network(swapped, tmp_path):
    trainer = swapped({"controlnet_network::_target_": "monai.networks.nets.ControlNet"})
    stored = read_json(tmp_path / "run/model/manifest.json")["networks"]["controlnet"]
    assert type(trainer.network.controlnet) is ControlNet and stored["architecture"]["name"] == "ControlNet"


def test_the_scheduler_but_not_for_one_with_another_target(swapped):
    with pytest.raises(UserError, match="scheduler"):
        swapped({"scheduler": {"_target_": "monai.networks.schedulers.DDPMScheduler"}})
    uniform = {"_target_": "monai.networks.schedulers.RFlowScheduler", "use_discrete_timesteps": False}
    assert swapped({"scheduler": uniform}).process.logit_normal is None


def test_the_inferer(swapped):
    swapped({"inferer::_target_": "tests.runner.test_swaps.CountingSampler"}, num_previews=1)
    assert set(CALLS) == {"inferer"}


def test_the_handlers(swapped, tmp_path):
    saver = {"_target_": "CheckpointSaver", "save_dir": str(tmp_path / "mine"), "save_dict": {"net": "@controlnet"}}
    swapped({"controlnet_trainer::train_handlers": [saver | {"save_final": True}]})
    assert list(tmp_path.glob("mine/*.pt")) and not (tmp_path / "run/checkpoints").exists()


def test_the_trainer(swapped):
    swapped({"controlnet_trainer::_target_": "tests.runner.test_swaps.CountingTrainer"})
    assert CALLS == ["trainer"] * 2

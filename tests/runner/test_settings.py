import errno
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from monai.bundle import ConfigParser

from monai_gen.errors import UserError
from monai_gen.runner import pipeline, resolve
from monai_gen.runner.flags import flag_texts
from monai_gen.runner.merging import read_config
from monai_gen.runner.messages import short_message
from monai_gen.runner.recipe import DECIDING, RECIPE_VALUES
from monai_gen.runner.references import recipe_reads
from monai_gen.runner.settings import SETTINGS
from tests.support import QUICK, ROOT, command, config_path, run_config, run_process


def test_a_mistyped_flag_ends_in_a_short_message_before_any_work(tmp_path):
    result = run_process(command("pipeline", learning_rat=1e-3), check=False, cwd=tmp_path)
    assert result.returncode == 1 and "Traceback" not in result.stdout and not list(tmp_path.iterdir())
    assert result.stdout.splitlines()[-1].endswith("Did you mean 'learning_rate'?")


def test_flags_arrive_as_they_were_typed():
    flags = {"output_dir": "2024_01", "scratch_dir": "a#b", "compile": "false", "max_grad_norm": "None", "fold": "null"}
    flags |= {"autoencoder_patch_size": "8,8,16", "image_pattern": "{patient}", "augmentation::lazy": "false"}
    words = [word for name, text in flags.items() for word in (f"--{name}", text)]
    parser = ConfigParser(resolve(config_path("pipeline"), flags=flag_texts(words)))
    found = [parser.get_parsed_content(f"recipe::{name}" if name in RECIPE_VALUES else name) for name in flags]
    assert found == [Path("2024_01"), Path("a#b"), False, None, None, [8, 8, 16], "{patient}", False]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("learning_rate", "1e-4", 1e-4),
        ("roi_labels", "liver,3", ["liver", "3"]),
        ("roi_labels", "null", []),
        ("channels", "0,2", [0, 2]),
        ("channels", ["1", "FLAIR"], [1, "FLAIR"]),
    ],
)
def test_conversions(name, value, expected):
    assert SETTINGS[name].read(value) == expected


def test_every_wrong_value_is_listed(tmp_path):
    wrong = {
        "max_steps": "many",
        "precision": "fp8",
        "seed": True,
        "output_size": (1, 2),
        "modality": "xray",
        "val_fraction": 2,
    }
    with pytest.raises(UserError) as caught:
        run_config("pipeline", output_dir=tmp_path, **wrong)
    assert all(name in str(caught.value) for name in wrong) and not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="Did you mean 'small'"):
        run_config("pipeline", preset="smal")
    with pytest.raises(UserError, match="'model_dir' is not a setting"):
        run_config("pipeline", model_dir=tmp_path)
    with pytest.raises(UserError, match="device 'cuda:99'"):
        run_config("pipeline", device="cuda:99")


def test_every_setting_is_in_a_shipped_config_and_every_value_of_the_recipe_is_read():
    configs = [read_config(path) for path in ROOT.glob("bundles/*/configs/*.yaml")]
    shipped = {name for name, setting in SETTINGS.items() if setting.section and "default" in setting.model_fields_set}
    assert {name for name in shipped if not name.startswith("site")} <= {key for config in configs for key in config}
    assert recipe_reads(configs) == RECIPE_VALUES.keys() - {*DECIDING}


def test_two_runs_cannot_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_LOCK_WAIT_SECONDS", 0.1)
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="Another run"):
        run_config("pipeline", output_dir=tmp_path, **QUICK)


def test_running_out_of_memory_or_disk_names_a_setting():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert "batch_size" in short_message(caught.value)
    assert "output_dir" in short_message(OSError(errno.ENOSPC, "full"))
    assert short_message(KeyError("a bug")) is None

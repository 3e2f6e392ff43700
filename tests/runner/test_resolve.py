"""Overrides, the flat config, the check before the first stage, and MONAI's own view of our configs."""

import copy
import json
import sys
from pathlib import Path

import pytest
from monai.bundle import ConfigParser, create_workflow

from monai_gen import UserError
from monai_gen.__main__ import main
from monai_gen.data import write_phantoms
from monai_gen.runner import Workflow, resolve
from monai_gen.runner.merging import read_config
from monai_gen.runner.references import referenced_ids
from monai_gen.runner.resolution import flat_config
from monai_gen.runner.stages import STAGES
from tests.support import QUICK, ROOT, command, config_path, read_json, results, run_config, run_process

CONFIGS = sorted(ROOT.glob("bundles/*/configs/*.yaml"))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: f"{path.parents[1].name}/{path.stem}")
def test_a_shipped_config_is_complete_for_a_plain_parser(path):
    parser = ConfigParser()
    parser.read_config(path)
    stock = {key: value for key, value in parser.get().items() if key != "_meta_"}
    assert stock == read_config(path) and list(stock)[-1] == "run"
    assert all(name in parser for name in referenced_ids(stock))
    assert resolve(path).keys() - {"_meta_"} == stock.keys()


def test_a_plain_parser_builds_and_runs_each_stage(tmp_path):
    data = str(write_phantoms(tmp_path / "data", count=3, shape=(16, 16, 16)))
    few = {"data": data, "output_dir": str(tmp_path), "max_steps": 2, "num_previews": 0, "num_steps": 1}
    few |= {"recipe::autoencoder_channels": [2, 2], "recipe::unet_channels": [4, 4], "measures": ["intensity"]}
    for stage in ("autoencoder", "encode", "diffusion", "controlnet", "generate", "evaluate"):
        parser = ConfigParser()
        parser.read_config(config_path("pipeline"))
        parser.update(few)
        parser.get_parsed_content(STAGES[stage].engine).run()
    stored = read_json(tmp_path / "model/manifest.json")["networks"]
    assert stored["autoencoder"]["architecture"]["arguments"]["channels"] == [2, 2] and "controlnet" in stored
    assert read_json(tmp_path / "samples/dataset.json")["numTraining"] == 1 and (tmp_path / "report.html").exists()


def test_overlays_merge_as_monai_merges_them(tmp_path):
    overlay = {
        "+stages": ["site"],
        "inferer::solver": "euler",
        "augmentation#transforms#0#prob": 1,
        "+dropout": {"a": 1},
    }
    (mine := tmp_path / "mine.json").write_text(json.dumps(overlay))
    files = [config_path("pipeline"), str(mine)]
    ours, stock = resolve(files), ConfigParser.load_config_files(files)
    assert all(ours[key] == stock[key] for key in ("stages", "inferer", "augmentation", "dropout"))


def test_resolving_is_pure_and_its_result_resolves_to_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overlay = {"+train_handlers": [{"_target_": "StatsHandler", "name": "@unet_res_blocks"}]}
    overrides = {"data": "missing", "dropout::mask": 0, "unet_channels": "4,8", "unet_res_blocks": 2, "text": "$1"}
    before = copy.deepcopy([overlay, overrides])
    config = resolve([config_path("pipeline"), overlay], overrides)
    assert [overlay, overrides] == before and not list(tmp_path.iterdir())
    assert config["dropout"]["mask"] == 0 and config["device"] == "auto" and resolve(config) == config
    assert config["recipe"]["unet_channels"] == [4, 8] and config["unet_res_blocks"] == 2
    for wrong, message in (({"decodr::precision": 1}, "no place"), ({"+seed": [1]}, r"Drop the \+")):
        with pytest.raises(UserError, match=message):
            resolve(config, wrong)


def test_a_key_that_an_override_orphans_is_no_typo_but_one_in_a_copied_config_is(tmp_path):
    assert resolve(config_path("pipeline"), {"masks": tmp_path, "copy_guard": None})["masks"] == tmp_path
    (mine := tmp_path / "mine.yaml").write_text("learning_rat: 0.1\n" + Path(config_path("diffusion")).read_text())
    with pytest.raises(UserError, match="Did you mean 'learning_rate'"):
        resolve(mine)
    for config, name in (("generate", "time_budget"), ("generate", "unet_channels"), ("exchange", "output_dir")):
        with pytest.raises(UserError, match=f"'{name}' is not a setting"):
            resolve(config_path(config), {name: "1"})


@pytest.mark.parametrize(
    "text",
    [
        "a: &a [*a]",
        "\n".join(["a0: &a0 [1, 1]", *(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(40))]),
    ],
    ids=["itself", "doubling"],
)
def test_an_endless_overlay_is_refused(text, tmp_path):
    (mine := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match="anchors and aliases"):
        resolve([config_path("generate"), mine])


def test_the_flat_config_trains_the_same_model_and_still_refuses_a_wrong_flag(quick_run, tmp_path):
    flags = [word for key, value in QUICK.items() for word in (f"--{key}", str(value))]
    main(["resolve", "pipeline", "--to", str(tmp_path / "flat.json"), *flags, "--output_dir", f"{tmp_path}/a#@b"])
    run_config(tmp_path / "flat.json")
    assert results(tmp_path / "a#@b") == results(quick_run)
    with pytest.raises(UserError, match="Did you mean 'learning_rate'"):
        run_config(tmp_path / "flat.json", learning_rat=1)


def test_the_command_lists_settings_without_loading_pytorch():
    code = "import sys, monai_gen.__main__ as m; m.main(['settings', 'controlnet'])"
    code += "; m.main(['resolve', 'generate', '--seed', '3'])"
    lines = run_process([sys.executable, "-c", code + "; print('torch' in sys.modules)"]).stdout.splitlines()
    assert [line.split()[0] for line in lines[2:5]] == ["--data", "--output_dir", "--preset"]
    assert "controlnet_steps" in str(lines) and "seed: 3" in lines and lines[-1] == "False"


def test_help_lists_the_settings_and_runs_nothing(tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        run_config("generate", help=True, output_dir=tmp_path / "out")
    assert (
        stop.value.code == 0 and "--model_dir output/model" in capsys.readouterr().out and not list(tmp_path.iterdir())
    )


@pytest.mark.parametrize("text", ["$6*7", "@seed", "%50 stenosis", "lesion #2", "a::b 'c' \\x23"])
def test_text_from_python_stays_text(text):
    given = {"text": text, "covariate_values": {"site": text}, "save_labels": [text], "output_dir": text}
    parser = ConfigParser(json.loads(json.dumps(flat_config(resolve(config_path("generate"), given)))))
    found = {key: parser.get_parsed_content(key) for key in given}
    assert found | {"output_dir": str(found["output_dir"])} == given


FAULTS = {
    "controlnet_trainer::_target_": ("monai_gen.engines.Missing", "controlnet_trainer: its _target_.* is not found"),
    "controlnet_trainer::time_shif": (2, "no argument 'time_shif'. Did you mean 'time_shift'"),
    "diffusion_handlers": ([{"_target_": "CheckpointSaver"}], "diffusion_handlers::0: .* the argument 'save_dir'"),
    "controlnet_loader::seed": ("@sead", "@sead is not in the config. Did you mean 'seed'"),
    "controlnet_length": ("$monai_gen.engine.x", "there is no monai_gen.engine"),
    "controlnet_loader::batch_size": ("$@recipe.batch", "The recipe has no value 'batch'"),
    "diffusion_length": ("$max_steps + (", "is not Python"),
    "diffusion_optimizer::schedule": ("$monai_gen.engines.WarmupDecay(9, warmup=1)", "no argument 'warmup'"),
    "frozen_unet": ("$@controlnet", "refer to each other"),
    "unet_channels": ([8], "diffusion stage would stop.*cannot be built"),
    "scheduler::sample_method": ("even", "diffusion stage would stop.*even"),
    "inferer::solver": ("heun", "solver is 'heun'"),
    "augmentation::transforms::0": (
        {"_target_": "RandAffined", "keys": "image", "mode": ["bilinear", "nearest"]},
        "autoencoder stage would stop.*length 1",
    ),
    "generate_masks": (True, "generate_masks needs a mask model"),
    "diffusion_optimizer": ({"ema_decay": 0}, "write `diffusion_optimizer::ARGUMENT"),
    "initialize": (["$setattr(@encoder, 'precision', 'fp32')"], "initialize uses @encoder"),
    "measures": ("intensty", "Did you mean 'intensity'"),
    "stages": ("autoencoder,difusion", "Did you mean 'diffusion'"),
    "train::trainer::max_epochs": (3, "stages count steps"),
}


@pytest.mark.parametrize("key", FAULTS)
def test_a_later_stages_fault_shows_before_the_first_trains(key, tmp_path):
    with pytest.raises(UserError, match=FAULTS[key][1]):
        run_config("pipeline", output_dir=tmp_path, **QUICK | {"max_steps": 100, key: FAULTS[key][0]})
    assert not (tmp_path / "checkpoints").exists()


def test_a_changed_component_is_named_on_resuming(tmp_path):
    settings = QUICK | {"output_dir": tmp_path, "stages": "autoencoder"}
    run_config("pipeline", **settings)
    with pytest.raises(UserError, match="augmentation::transforms was .*0.5.* and is now .*0.9"):
        run_config("pipeline", **settings, **{"augmentation::transforms::0::prob": 0.9})


@pytest.mark.parametrize("name", ["pipeline", "diffusion", "inpainting:pipeline", "autoregressive:pipeline"])
def test_training_configs_have_monais_properties(name, tmp_path):
    data = {"num_phantoms": 3, "phantom_size": [16] * 3}
    workflow = create_workflow(config_file=config_path(name), workflow_type="train", output_dir=tmp_path, **data)
    assert workflow.check_properties() == [] and len(workflow.train_dataset.cases) == 3


def test_an_application_can_drive_generation_by_monais_properties(quick_run, tmp_path):
    workflow = Workflow(
        config_path("generate"), workflow_type="infer", model_dir=quick_run, output_dir=tmp_path, num_steps=1
    )
    workflow.dataset_dir = str(next(quick_run.glob("phantoms/*")))
    workflow.initialize()
    assert workflow.check_properties() == [] and len(workflow.dataset) == 6 and "unet" in workflow.network_def
    workflow.evaluator.run()
    assert read_json(tmp_path / "dataset.json")["numTraining"] == 6


def test_flags_add_to_lists_and_reach_arguments_beside_your_own_tracking(tmp_path):
    saver = {"_target_": "CheckpointSaver", "save_dir": "saved", "save_dict": {"a": "@current_trainer"}}
    ids = {"trainer": {"id": "train#trainer", "handlers": "train#handlers"}}
    tracking = {"handlers_id": ids, "configs": {"trainer": saver | {"save_final": True}}}
    (tmp_path / "track.json").write_text(json.dumps(tracking))
    (tmp_path / "first.yaml").write_text("stages: [autoencoder]")
    flags = {"+stages": "encode", "autoencoder_loader::batch_size": 2, "latent_augmentation::mirror": "false"}
    flags |= {"max_steps": 1, "num_phantoms": 3, "phantom_size": 16, "output_dir": "$out#1", "tracking": "track.json"}
    run_process(command(["pipeline", tmp_path / "first.yaml"], **flags), cwd=tmp_path)
    config = read_json(tmp_path / "$out#1/records/config.json")
    assert config["stages"] == ["autoencoder", "encode"] and config["latent_augmentation"]["mirror"] is False
    assert config["autoencoder_loader"]["batch_size"] == 2 and list(tmp_path.glob("saved/*.pt"))

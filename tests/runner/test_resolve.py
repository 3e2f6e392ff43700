"""Overrides, the flat config, the check before the first stage, and MONAI's own view of our configs."""

import copy
import json
import warnings

import pytest
from monai.bundle import ConfigParser, ConfigWorkflow, ReferenceResolver, create_workflow

from monai_gen import UserError
from monai_gen.__main__ import main
from monai_gen.runner import Workflow, flat_config, resolve
from tests.support import QUICK, ROOT, command, config_path, read_json, results, run_config, run_process

CONFIGS = sorted(ROOT.glob("bundles/*/configs/*.yaml"))


def places(value, place=""):
    """The id of every argument of every component."""
    if isinstance(value, dict | list):
        for key, inner, item in ReferenceResolver.iter_subconfigs(place, value):
            if isinstance(value, dict) and "_target_" in value and not isinstance(item, dict | list):
                yield inner
            yield from places(item, inner) if key != "_meta_" else ()


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: f"{path.parents[1].name}/{path.stem}")
def test_the_stock_runner_can_override_any_argument_and_keeps_the_rest(path):
    expected = ConfigParser(resolve(path))
    assert "<preset>" not in str({key: x for key, x in expected.get().items() if key != "presets"})
    ids = list(places(expected.get()))
    for overridden in (ids[::2], ids[1::2]):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stock = ConfigWorkflow(str(path), logging_file=False, **dict.fromkeys(overridden, "mine")).parser.get()
        # What the replaced arguments referred to is still declared.
        found = ConfigParser(resolve(stock, folder=path.parent, run_ids=list(stock)))
        assert {key: found[key] for key in ids} == {key: "mine" if key in overridden else expected[key] for key in ids}


def test_resolving_is_pure_and_its_result_resolves_to_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overlay, overrides = {"+train_handlers": [{"_target_": "StatsHandler"}]}, {"data": "missing", "dropout::mask": 0}
    before = copy.deepcopy([overlay, overrides])
    config = resolve([config_path("pipeline"), overlay], overrides)
    assert [overlay, overrides] == before and not list(tmp_path.iterdir())
    assert config["dropout"]["mask"] == 0 and config["device"] == "auto" and resolve(config) == config
    for wrong, message in (({"decodr::precision": 1}, "no place"), ({"+seed": [1]}, r"Drop the \+")):
        with pytest.raises(UserError, match=message):
            resolve(config, wrong)


def test_the_flat_config_trains_the_same_model_and_still_refuses_a_wrong_flag(quick_run, tmp_path):
    flags = [word for key, value in QUICK.items() for word in (f"--{key}", str(value))]
    main(
        [
            "resolve",
            config_path("pipeline"),
            "--to",
            str(tmp_path / "flat.json"),
            *flags,
            "--output_dir",
            f"{tmp_path}/a#@b",
        ]
    )
    assert "include" not in read_json(tmp_path / "flat.json")
    run_config(tmp_path / "flat.json")
    assert results(tmp_path / "a#@b") == results(quick_run)
    with pytest.raises(UserError, match="Did you mean 'learning_rate'"):
        run_config(tmp_path / "flat.json", learning_rat=1)


@pytest.mark.parametrize("text", ["$6*7", "@seed", "%50 stenosis", "lesion #2", "a::b 'c' \\x23"])
def test_text_from_python_stays_text(text):
    config = resolve(config_path("generate"), {"text": text, "covariate_values": {"site": text}, "output_dir": text})
    parser = ConfigParser(json.loads(json.dumps(flat_config(config))))
    found = [parser.get_parsed_content(key) for key in ("text", "covariate_values", "output_dir")]
    assert found[:2] == [text, {"site": text}] and str(found[2]) == text


def test_the_released_name_of_a_table_still_replaces_it():
    config = resolve(config_path("autoencoder"), {"light": {"autoencoder_channels": [2, 2]}})
    assert ConfigParser(config).get_parsed_content("autoencoder_channels") == [2, 2]


FAULTS = {
    "controlnet_trainer::_target_": ("monai_gen.engines.Missing", "controlnet_trainer: its _target_.* is not found"),
    "controlnet_trainer::time_shif": (2, "no argument 'time_shif'. Did you mean 'time_shift'"),
    "diffusion_handlers": (
        [{"_target_": "CheckpointSaver"}],
        "diffusion_handlers::0: .* needs the argument 'save_dir'",
    ),
    "controlnet_loader::seed": ("@sead", "@sead is not in the config. Did you mean 'seed'"),
    "controlnet_length": ("$monai_gen.engine.x", "there is no monai_gen.engine"),
    "diffusion_length": ("$max_steps + (", "is not Python"),
    "diffusion_optimizer::schedule": ("$monai_gen.engines.WarmupDecay(9, warmup=1)", "no argument 'warmup'"),
    "frozen_unet": ("$@controlnet", "refer to each other"),
    "unet_channels": ([6, 8], "unet_network: .*cannot be built"),
    "scheduler::sample_method": ("even", "scheduler: "),
    "inferer::solver": ("heun", "inferer: solver is 'heun'"),
    "measures": ("intensty", "Did you mean 'intensity'"),
    "stages": ("autoencoder,difusion", "Did you mean 'diffusion'"),
    "train::trainer::max_epochs": (3, "stages count steps"),
}


@pytest.mark.parametrize("key", FAULTS)
def test_a_later_stages_fault_shows_before_the_first_trains(key, tmp_path):
    with pytest.raises(UserError, match=FAULTS[key][1]):
        run_config("pipeline", output_dir=tmp_path, **QUICK | {key: FAULTS[key][0]})
    assert not (tmp_path / "checkpoints").exists()


def test_a_changed_component_is_named_on_resuming(tmp_path):
    settings = QUICK | {"output_dir": tmp_path, "stages": "autoencoder"}
    run_config("pipeline", **settings)
    with pytest.raises(UserError, match="augmentation::transforms was .*0.5.* and is now .*0.9"):
        run_config("pipeline", **settings, **{"augmentation::transforms::0::prob": 0.9})


@pytest.mark.parametrize("name", ["pipeline", "diffusion", "inpainting:pipeline", "autoregressive:pipeline"])
def test_training_configs_have_monais_properties(name, tmp_path):
    data = {"num_phantoms": 3, "phantom_size": 16}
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


def test_a_config_without_placeholders_runs_as_a_workflow_with_your_own_tracking(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "include: [latent_diffusion/configs/autoencoder.yaml]\n"
        "initialize: [$import monai_gen, $monai_gen.runner.prepare()]"
    )
    handler = {
        "_target_": "CheckpointSaver",
        "save_dir": "saved",
        "save_dict": {"a": "@current_trainer"},
        "save_final": True,
    }
    ids = {"trainer": {"id": "train#trainer", "handlers": "train#handlers"}}
    (tmp_path / "track.json").write_text(json.dumps({"handlers_id": ids, "configs": {"trainer": handler}}))
    flags = {"autoencoder_loader::batch_size": 2, "max_steps": 1, "num_phantoms": 3, "phantom_size": 16}
    words = command(tmp_path / "mine.yaml", tracking="track.json", output_dir="$out#1", **flags)
    run_process([*words[:3], "run_workflow", "monai_gen.runner.Workflow", *words[4:]], cwd=tmp_path)
    assert read_json(tmp_path / "$out#1/records/autoencoder.json")["settings"]["autoencoder_loader"]["batch_size"] == 2
    assert list(tmp_path.glob("saved/*.pt"))

"""Completes and checks a config before anything in it is built.

MONAI's runner has no includes that work from any directory, and ignores unknown flags. ``prepare`` finds the running
``ConfigWorkflow`` and supplies both; nothing else in the package reaches into the runner.
"""

import inspect
import json
import logging
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow, ReferenceResolver

from monai_gen import bundles_dir, distributed
from monai_gen.devices import free_memory_gb, resolve_device, resolve_precision
from monai_gen.errors import UserError, raise_problems, suggestion
from monai_gen.runner.messages import install_messages
from monai_gen.runner.settings import ENGINES, SETTING_TYPES, read_setting

_RUNNER_KEYS = {"_meta_", "imports", "include", "without", "initialize", "run", "finalize", "bundle_root"}
_FROM_PRESET = "<preset>"

logger = logging.getLogger(__name__)


def running_workflow() -> ConfigWorkflow:
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
        frame = frame.f_back
    raise RuntimeError("This function must be called from a config that MONAI's bundle runner is running.")


def prepare() -> None:
    """Call it first in a config's ``initialize``. It merges the ``include`` files, refuses unknown keys, fills in the
    preset, converts and checks each setting, chooses the device and precision, and joins the other ranks."""
    install_messages()
    workflow = running_workflow()
    config = workflow.parser.get()
    if not config["_meta_"].get("prepared"):
        inherited = _included(config, workflow.config_root_path)
        for key, value in inherited.items():
            config[key] = _merged(key, value, config[key]) if key in config else value
        _refuse_unknown_keys(config, {*inherited, workflow.run_id, workflow.init_id, workflow.final_id})
        config["_meta_"]["prepared"] = True
    _read_settings(config)
    if "device" in config:
        _choose_hardware(config)
    workflow.parser.parse(reset=True)


def _included(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The keys of a config's ``include`` files, of which the first wins, less those in ``without``."""
    merged: dict[str, Any] = {}
    for name in config.get("include", ()):
        path = next((path for path in (folder / name, bundles_dir() / name) if path.is_file()), None)
        if path is None:
            raise UserError(
                f"The config includes {name}, which is not in {folder}. `monai-gen copy` copies a whole bundle."
            )
        content = ConfigParser.load_config_file(path)
        inherited = _included(content, path.parent)
        own = {
            key: _merged(key, inherited.get(key), value) for key, value in content.items() if key not in _RUNNER_KEYS
        }
        merged = inherited | own | merged
    return {key: value for key, value in merged.items() if key not in config.get("without", ())}


def _merged(key: str, inherited: Any, own: Any) -> Any:
    """Presets, and arguments without a ``_target_``, update what is inherited. Anything else replaces it."""
    if (
        isinstance(inherited, dict)
        and isinstance(own, dict)
        and (key == "presets" or "_target_" in inherited.keys() - own.keys())
    ):
        return inherited | own
    return own


def references(value: Any) -> Iterator[str]:
    """The top-level keys that a raw config value refers to."""
    if isinstance(value, str):
        yield from (name.split("::")[0] for name in ReferenceResolver.match_refs_pattern(value))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from references(item)


def _refuse_unknown_keys(config: Mapping[str, Any], declared: set[str]) -> None:
    """A key is unknown if no included file declares it and nothing refers to it."""
    known = {*declared, *_RUNNER_KEYS, *ENGINES.values(), "samples_dir", *references(config)}
    candidates = sorted((known & set(config)) - _RUNNER_KEYS)
    unknown = [
        key
        for key, value in config.items()
        if key not in known and "$import " not in str(value) and "$from " not in str(value)
    ]
    raise_problems(
        "Unknown settings:",
        [f"'{key}' is not a setting of this config.{suggestion(key, candidates)}" for key in unknown],
    )


def _typed_flags() -> dict[str, str]:
    """Each flag's text as typed, since the command-line parser drops ``None`` and reads ``2024_01`` as a number."""
    if not sys.argv[0].endswith(str(Path("monai", "bundle", "__main__.py"))):
        return {}
    flags = {}
    for word, following in zip(sys.argv[1:], [*sys.argv[2:], "--"], strict=True):
        name, equals, text = word.partition("=")
        if word.startswith("--") and (equals or not following.startswith("--")):
            flags[name[2:].replace("-", "_")] = text if equals else following
    return flags


def _read_settings(config: dict[str, Any]) -> None:
    typed, problems = _typed_flags(), []
    for key in sorted(set(config) & set(SETTING_TYPES), key=lambda key: (key != "preset", key)):
        value = config[key]
        if isinstance(value, str) and value == _FROM_PRESET:
            value = config["presets"][key][config["preset"]]
        try:
            config[key] = read_setting(key, value, typed.get(key))
        except UserError as error:
            problems.append(str(error))
        if key == "preset" and config[key] not in (names := next(iter(config["presets"].values()))):
            raise UserError(
                f"preset is '{config[key]}'.{suggestion(str(config[key]), names)} Use one of: {', '.join(names)}."
            )
    raise_problems("Invalid settings:", problems)


def _choose_hardware(config: dict[str, Any]) -> None:
    device = resolve_device(config["device"])
    config["device"], config["precision"] = str(device), resolve_precision(config["precision"], device)
    distributed.start(device)
    if not distributed.is_main():
        for name in ("monai_gen", "monai.bundle.scripts"):
            logging.getLogger(name).setLevel(logging.ERROR)
    if config.get("memory_limit_gb", 0) is None:
        config["memory_limit_gb"] = distributed.on_main(lambda: _memory_limit(config["output_dir"]))


def _memory_limit(output_dir: Path) -> float:
    """The limit that this run had before, if that much is still free, or else half of the free memory."""
    free = free_memory_gb()
    try:
        recorded = float(json.loads((output_dir / "records" / "config.json").read_bytes())["memory_limit_gb"])
    except (OSError, ValueError, KeyError, TypeError):
        return free / 2
    return recorded if recorded <= free else free / 2


@cache
def shipped_values() -> dict[str, list[Any]]:
    """Every value that the shipped configs give each key, to tell a user's own components from ours."""
    values: dict[str, list[Any]] = {}
    for path in bundles_dir().glob("*/configs/*.yaml"):
        content = ConfigParser.load_config_file(path)
        inherited = _included(content, path.parent)
        for key, value in (
            inherited | {key: _merged(key, inherited.get(key), own) for key, own in content.items()}
        ).items():
            values.setdefault(key, []).append(value)
    return values

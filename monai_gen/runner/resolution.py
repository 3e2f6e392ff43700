"""From config files and overrides to one flat config that a plain ``ConfigParser`` reads."""

import ast
import importlib
import logging
from collections.abc import Collection, Mapping, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any

from fire.parser import DefaultParseValue
from monai.bundle import ConfigExpression

from monai_gen import bundles_dir
from monai_gen.errors import UserError, collected, raise_problems, suggestion
from monai_gen.extensions import load_extensions
from monai_gen.runner import monai_names
from monai_gen.runner.expressions import HANDLER_ARGUMENTS, behind, mapped, python_literal, quoted, references, strings
from monai_gen.runner.includes import included, is_placeholder, layered, read_config
from monai_gen.runner.settings import SETTINGS, Setting
from monai_gen.runner.stages import ENGINES

logger = logging.getLogger(__name__)

Source = Path | str | Mapping[str, Any]

# A pipeline gives these their values as each stage runs.
CURRENT = ("current_stage", "current_settings", "current_trainer")
LATE_HANDLERS = "late_handlers"
_UNREFERENCED = "also_declared"
_RUNNER_KEYS = {"_meta_", "imports", "initialize", "run", "finalize", "bundle_root", LATE_HANDLERS, _UNREFERENCED}
_OTHER_NAMES = ("dataset_dir", "light")
_FROM_PRESET, _OTHER_PRESETS = "<preset>", "other"


def resolve(
    files: Source | Sequence[Source],
    overrides: Mapping[str, Any] | None = None,
    *,
    folder: Path | None = None,
    flags: Mapping[str, str] | None = None,
    run_ids: Collection[str] = (),
) -> dict[str, Any]:
    """Merge includes, overlays and overrides, fill in the preset, and convert and check every setting.

    It reads the config files and imports what they import. It builds nothing and changes none of its arguments, and
    resolving its result again gives the same.

    Args:
        files: a config and its overlays, as paths or dictionaries.
        overrides: settings, components, ``name::argument`` and ``+name``.
        folder: where includes start from; by default, the first file's.
        flags: each command-line flag's text as it was typed.
        run_ids: further keys that the runner evaluates.
    """
    sources: Sequence[Source] = [files] if isinstance(files, Path | str | Mapping) else files
    layers = [dict(item) if isinstance(item, Mapping) else read_config(Path(item)) for item in sources]
    layers.append(dict(overrides or {}))
    folder = folder or next((Path(item).parent for item in sources if not isinstance(item, Mapping)), Path())
    config, declared = _merged(layers, folder)
    _import_modules(config)
    _follow_other_names(config)
    monai_names.adapt_tracking(config)
    _attach_late(config)
    _refuse_unknown_keys(config, {*declared, *run_ids})
    _read_settings(config, overrides or {}, flags or {})
    return config


def _merged(layers: Sequence[Mapping[str, Any]], folder: Path) -> tuple[dict[str, Any], set[str]]:
    """The layers on top of what they include, and the keys that were there before any layer."""

    def is_directive(key: str) -> bool:
        return key.removeprefix("+") in ("include", "without")

    directives: dict[str, Any] = reduce(
        layered, [{k: v for k, v in layer.items() if is_directive(k)} for layer in layers], {}
    )
    shipped = included(directives, folder)
    base = monai_names.properties({*shipped, *layers[0]}) | shipped
    own = [{key: value for key, value in layer.items() if not is_directive(key)} for layer in layers]
    config: dict[str, Any] = {"_meta_": {}} | reduce(layered, own, base)
    # These are the user's choice even where they equal the default.
    if restated := {key for layer in own for key in layer if key in shipped and not is_placeholder(layer[key])}:
        config["_meta_"] = config["_meta_"] | {"restated": sorted(restated)}
    return config, set(base)


def _import_modules(config: Mapping[str, Any]) -> None:
    """They may register stages and settings, which are checked next."""
    load_extensions()
    for text in filter(ConfigExpression.is_import_statement, strings(config.get("imports"))):
        statement: Any = ast.parse(text[1:]).body[0]
        name = getattr(statement, "module", None) or statement.names[0].name
        try:
            importlib.import_module(name)
        except ImportError as error:
            logger.warning("The config imports %s, which fails: %s", name, error)


def _follow_other_names(config: dict[str, Any]) -> None:
    """``dataset_dir`` is MONAI's name for the data, and ``light`` the released one of ``by_scan_size``."""
    setting = monai_names.data_setting(config)
    if "evaluator" in config and setting in config and "dataset_dir" not in references(config):
        if config.get("dataset_dir") not in (None, f"@{setting}"):
            config[setting] = config["dataset_dir"]
        config["dataset_dir"] = f"@{setting}"
    if "by_scan_size" in config:
        config["by_scan_size"] = config.get("light", config["by_scan_size"])
        config["light"] = mapped(config["by_scan_size"])


def _attach_late(config: dict[str, Any]) -> None:
    """Handlers that refer to their own engine cannot be built before it. A pipeline attaches them after."""
    if "stages" in config:
        config |= dict.fromkeys(CURRENT)
    for key in (key for key in ENGINES.values() if isinstance(config.get(key), dict)):
        for argument in (name for name in HANDLER_ARGUMENTS if name in config[key]):
            if {key, "current_trainer"} & set(behind(config, references(config[key][argument]))):
                config.setdefault(LATE_HANDLERS, {})[key], config[key][argument] = config[key][argument], None


def _refuse_unknown_keys(config: dict[str, Any], declared: set[str]) -> None:
    """A key is unknown if no included file declares it and nothing refers to it."""
    referenced = set(references(config))
    for name in referenced & set(SETTINGS) - set(config):
        if "default" in SETTINGS[name].model_fields_set:
            config[name] = SETTINGS[name].default
    special = {*_RUNNER_KEYS, *ENGINES.values(), *CURRENT, *monai_names.TRACKING_KEYS, "samples_dir", *_OTHER_NAMES}
    known = special | declared | referenced
    candidates = sorted((known & set(config)) - _RUNNER_KEYS)
    unknown = [key for key in config if key not in known and not any(map(_is_import, strings(config[key])))]
    raise_problems(
        "Unknown settings:",
        [f"'{key}' is not a setting of this config.{suggestion(key, candidates)}" for key in unknown],
    )
    # The result has no includes, so it must itself refer to all that they declared.
    if unreferenced := sorted(declared & set(config) - referenced - special):
        config[_UNREFERENCED] = [*config.get(_UNREFERENCED, ()), *(f"@{key}" for key in unreferenced)]


def _is_import(text: str) -> bool:
    return text.startswith(("$import ", "$from "))


def _read_settings(config: dict[str, Any], overrides: Mapping[str, Any], flags: Mapping[str, str]) -> None:
    problems: list[str] = []
    from_preset = config["_meta_"].get("from_preset", {})
    for key in sorted(set(config) & set(SETTINGS), key=lambda key: (key != "preset", key)):
        setting, value = SETTINGS[key], config[key]
        if flags.get(key) == "None" or (key in flags and setting.text):
            value = _typed_value(setting, flags[key])
        by_preset = isinstance(value, str) and value == _FROM_PRESET
        plain_text = setting.text and not any(text.startswith(("$", "@", "%")) for text in strings(value))
        literal = (setting.literal or plain_text) and (key in flags or key in overrides)
        with collected(problems):
            value = setting.read(preset_value(config, key) if by_preset else value, literal=literal)
            config[key] = quoted(value) if literal else value
        if by_preset:
            from_preset = from_preset | {key: mapped(config[key])}
        if key == "preset" and config[key] not in (names := _preset_names(config)):
            raise UserError(
                f"preset is '{config[key]}'.{suggestion(str(config[key]), names)} Use one of: {', '.join(names)}."
            )
    raise_problems("Invalid settings:", problems)
    config["_meta_"]["from_preset"] = {key: value for key, value in from_preset.items() if config.get(key) == value}


def _typed_value(setting: Setting, typed: str) -> Any:
    """A flag's own text, unless it spells a list, table or number that the setting takes."""
    parsed = DefaultParseValue(typed)
    # The parser takes `#` for the start of a comment, which inside brackets would leave them open.
    whole = "#" not in typed or typed.startswith(("[", "{", "("))
    structured = isinstance(parsed, dict | list | tuple | int) and whole and setting.takes(parsed)
    return parsed if structured else None if typed in ("null", "None") else typed


def _preset_names(config: Mapping[str, Any]) -> list[str]:
    return list(next(row for row in config["presets"].values() if _OTHER_PRESETS not in row))


def preset_value(config: Mapping[str, Any], key: str) -> Any:
    """The entry of ``presets`` for a setting, whether or not the config leaves it to the preset."""
    row, name = config.get("presets", {}).get(key, {}), config.get("preset")
    for column in (f"{name}_2d" if str(config.get("spatial_dims")) == "2" else name, name, _OTHER_PRESETS):
        if column in row:
            return row[column]
    raise UserError(f"{key} is {_FROM_PRESET}, but presets has no value of it for this preset.")


def flat_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A resolved config in plain values, to write as JSON or YAML. Its paths become expressions."""

    def written(value: Any) -> Any:
        if isinstance(value, Path):
            return f"$pathlib.Path({python_literal(str(value))})"
        return list(value) if isinstance(value, tuple) else value

    flat = {key: mapped(value, written) for key, value in config.items() if key not in ("_meta_", "light")}
    if config.get("planned_recipe") or config.get("time_budget"):
        # Planners replace only what was left to the preset.
        flat["_meta_"] = {key: mapped(config["_meta_"].get(key, ()), written) for key in ("from_preset", "restated")}
    return flat | {"imports": [*dict.fromkeys([*config.get("imports", ()), "$import pathlib"])]}


@cache
def shipped_values() -> dict[str, list[Any]]:
    """Every value that the shipped configs give each key, with their includes merged."""
    values: dict[str, list[Any]] = {}
    for path in sorted(bundles_dir().glob("*/configs/*.yaml")):
        content = read_config(path)
        for key, value in layered(included(content, path.parent), content).items():
            values.setdefault(key, []).append(value)
    return values

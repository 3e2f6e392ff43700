"""From config files and overrides to one config whose settings are checked and in their types."""

import ast
import importlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_gen.errors import UserError, brief, collected, raise_problems, suggestion
from monai_gen.runner.flags import flag_value
from monai_gen.runner.merging import apply_overlay, read_config, refuse_endless
from monai_gen.runner.recipe import RECIPE_VALUES
from monai_gen.runner.references import (
    dependencies,
    is_import,
    map_leaves,
    python_literal,
    quoted,
    recipe_reads,
    references,
    strings,
)
from monai_gen.runner.settings import SETTINGS, Setting
from monai_gen.runner.stages import STAGES
from monai_gen.runner.tracking import TRACKING_KEYS, adapt_tracking
from monai_gen.utils.extensions import load_extensions

logger = logging.getLogger(__name__)

Source = Path | str | Mapping[str, Any]

# A pipeline gives these their values as each stage runs.
CURRENT = ("current_stage", "current_settings", "current_trainer")
# MONAI's tools and the pipeline read these by name.
READ_BY_NAME = {
    *("_meta_", "imports", "initialize", "run", "finalize", "bundle_root", "dataset_dir", "dataset", "network_def"),
    *("train", "evaluator", "inferer", "save_execute_config", "gpu_memory_gb", "gpu_precision", "cohort_requirements"),
}
# The runner itself reads these settings, if a config has them.
RUN_SETTINGS = {"stages", "output_dir", "device", "precision", "accept_changes", "time_budget", "rounds"}


def resolve(
    files: Source | Sequence[Source],
    overrides: Mapping[str, Any] | None = None,
    *,
    flags: Mapping[str, str] | None = None,
    run_ids: Collection[str] = (),
) -> dict[str, Any]:
    """Merge a config with its overlays and overrides, refuse unknown keys, and convert and check every setting.

    It builds nothing and changes none of its arguments, and resolving its result again gives the same.

    Args:
        files: a config and its overlays, as paths or dictionaries.
        overrides: settings, values of the recipe, components, ``name::argument`` and ``+name``.
        flags: further overrides from the command line, each as the text that was typed.
        run_ids: further keys that the runner evaluates.

    Example::

        config = resolve(["bundles/latent_diffusion/configs/pipeline.yaml", "mine.yaml"], {"preset": "small"})
    """
    sources: Sequence[Source] = [files] if isinstance(files, Path | str | Mapping) else files
    config: dict[str, Any] = {"_meta_": {}}
    for layer in (*sources, overrides or {}):
        if isinstance(layer, Mapping):
            refuse_endless(dict(layer), "An overlay")
        apply_overlay(config, layer if isinstance(layer, Mapping) else read_config(Path(layer)))
    flags = flags or {}
    _import_modules([config.get("imports"), *(flag_value(flags.get(key, "null")) for key in ("imports", "+imports"))])
    apply_overlay(config, {key: _typed_value(key, text) for key, text in flags.items()})
    given = {*(overrides or ()), *flags}
    _follow_dataset_dir(config, given)
    adapt_tracking(config)
    _move_into_recipe(config, given)
    _read_settings(config, given)
    _declare_referenced(config)
    _refuse_circular_values(config)
    _refuse_unknown_keys(config, run_ids)
    return config


def setting_named(name: str) -> Setting | None:
    return SETTINGS.get(name) or RECIPE_VALUES.get(name)


def _import_modules(imports: list[Any]) -> None:
    """They may register stages and settings, which are checked next."""
    load_extensions()
    for text in filter(is_import, strings(imports)):
        try:
            statement: Any = ast.parse(text[1:]).body[0]
            importlib.import_module(getattr(statement, "module", None) or statement.names[0].name)
        except SyntaxError as error:
            raise UserError(f"`{text}` in imports fails: {error}.") from None
        except ImportError as error:
            logger.warning("`%s` in imports fails: %s", text, error)


def _typed_value(key: str, text: str) -> Any:
    """A text setting's flag stays text, unless it spells a list, table or number that the setting takes."""
    value, setting = flag_value(text), setting_named("data" if key == "dataset_dir" else key.removeprefix("+"))
    if setting and key.startswith("+") and not isinstance(value, list | dict):
        return setting.read(value, literal=setting.text)
    if setting is None or not setting.text or text in ("null", "None"):
        return list(value) if isinstance(value, tuple) else value
    is_structured = isinstance(value, dict | list | tuple | int) and setting.takes(value)
    return value if is_structured else text


def _follow_dataset_dir(config: dict[str, Any], given: set[str]) -> None:
    """``dataset_dir`` is MONAI's name for the data, or in generation for the masks or scans."""
    folder = config.get("dataset_dir")
    if folder is not None and not any(references(folder)) and "dataset_dir" not in references(config):
        setting = next((key for key in ("masks", "scans") if key in config and "data_list" not in config), "data")
        config[setting], config["dataset_dir"] = folder, f"@{setting}"
        given |= {setting} if "dataset_dir" in given else set()


def _declare_referenced(config: dict[str, Any]) -> None:
    """An overlay may refer to a registered setting, or to a value of the recipe, that the config does not declare."""
    for name in set(references(config)) - config.keys():
        if name in CURRENT:
            config[name] = None
        elif name in RECIPE_VALUES and "recipe" in config:
            config[name] = f"$@recipe.{name}"
        elif name in SETTINGS and "default" in SETTINGS[name].model_fields_set:
            config[name] = map_leaves(SETTINGS[name].default)


def _refuse_unknown_keys(config: Mapping[str, Any], run_ids: Collection[str]) -> None:
    """A key that nothing reads is a mistake, unless the config itself declares it and an override has orphaned it.

    A config ends with ``run``, so its own keys are those before that one.
    """
    keys = list(config)
    own = keys[: keys.index("run")] if "run" in config else []
    known = {*READ_BY_NAME, *TRACKING_KEYS, *run_ids, *references(config), *(s.engine for s in STAGES.values())}
    known |= {key for key in own if key in SETTINGS or not _is_plain(config[key])}
    known |= {key for key in keys if any(map(is_import, strings(config[key])))}
    if isinstance(config.get("recipe"), dict):
        # One set of flags serves each stage's config in turn. The run names those that it does not read.
        shared = {name for name, setting in SETTINGS.items() if setting.section in ("The run", "Training")}
        known |= {*RECIPE_VALUES, *shared - RUN_SETTINGS, "num_steps", "solver", "text_encoder", "train_handlers"}
    candidates = sorted(known & {*keys, *recipe_reads(config)})

    def hint(key: str) -> str:
        places = [place for place in _arguments(config) if place.replace("::", "_").endswith(f"_{key}")]
        return f" To set the argument of that name, use {brief(places, 4)}." if places else suggestion(key, candidates)

    raise_problems(
        "Unknown settings. `monai-gen settings` lists a config's own, and CHANGELOG.md those that are gone:",
        [f"'{key}' is not a setting of this config.{hint(key)}" for key in keys if key not in known],
    )


def _arguments(owner: Mapping[str, Any], place: str = "") -> Iterator[str]:
    """Every ``name::argument`` of a config."""
    for key, value in owner.items():
        yield from [f"{place}{key}"] if place else []
        yield from _arguments(value, f"{place}{key}::") if isinstance(value, dict) else []


def _is_plain(value: Any) -> bool:
    return not isinstance(value, dict | list) and value is not None and not str(value).startswith(("$", "@"))


def _move_into_recipe(config: dict[str, Any], given: Collection[str]) -> None:
    """A value of the recipe that stands at the top becomes its argument, so that what depends on it follows."""
    if not isinstance(recipe := config.get("recipe"), dict):
        return
    referenced = set(references(config))
    for key in [key for key in config if key in RECIPE_VALUES]:
        if config[key] == f"$@recipe.{key}" or (key in SETTINGS and config[key] is None):
            continue
        if f"recipe::{key}" in given:
            config[key] = f"$@recipe.{key}"
        else:
            recipe[key] = f"@{key}" if key in referenced else config.pop(key)


def _refuse_circular_values(config: Mapping[str, Any]) -> None:
    recipe = config["recipe"] if isinstance(config.get("recipe"), dict) else {}
    for key in recipe:
        if key in RECIPE_VALUES and "recipe" in dependencies(config, references(recipe[key])):
            raise UserError(
                f"{key} is worked out from the recipe that it is a value of. Give the values that it reads."
            )


def _read_settings(config: dict[str, Any], given: Collection[str]) -> None:
    recipe = config["recipe"] if isinstance(config.get("recipe"), dict) else {}
    problems: list[str] = []
    for owner in (config, recipe):
        for key in sorted(owner):
            if setting := setting_named(key):
                with collected(problems):
                    owner[key] = _read(setting, owner[key], is_given=key in given and owner is config)
    raise_problems("Invalid settings:", problems)


def _read(setting: Setting, value: Any, *, is_given: bool) -> Any:
    """In a file, text that starts with ``$`` or ``@`` is MONAI's to evaluate, unless it is an item of a list."""
    literal = setting.text and (is_given or not str(value).startswith(("$", "@", "%")))
    if setting.component and not isinstance(value, str | Path):
        literal = False
    elif literal and not is_given and any(text.startswith("@") for text in strings(value)):
        return value
    value = setting.read(value, literal=literal)
    return quoted(value) if literal else value


def evaluated_settings(config: Mapping[str, Any], evaluate: Callable[[str], Any]) -> dict[str, Any]:
    """The checked value of each setting that is an expression, unless it is made from components.

    Each stage would otherwise evaluate it anew, and an ``output_dir`` with the time in it would differ between them.
    """
    values = {}
    for key in (key for key in config if key in SETTINGS and str(config[key]).startswith(("$", "@"))):
        setting, sources = SETTINGS[key], dependencies(config, [key])
        if setting.type is Any or setting.component or any(isinstance(config[name], dict) for name in sources):
            continue
        if not set(CURRENT) & set(sources):
            value = evaluate(key)
            is_data = isinstance(value, str | int | float) or setting.takes(value)
            values[key] = _read(setting, value, is_given=True) if is_data else config[key]
    return values


def require_files(config: Mapping[str, Any]) -> None:
    inputs = {key: config[key] for key in sorted(config.keys() & SETTINGS.keys()) if SETTINGS[key].must_exist}
    missing = [(key, path) for key, path in inputs.items() if isinstance(path, Path) and not path.exists()]
    raise_problems("Invalid settings:", [f"{key} is {path}, which does not exist." for key, path in missing])


def flat_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A resolved config in plain values, to write as JSON or YAML."""

    def written(value: Any) -> Any:
        if isinstance(value, Path):
            return str(value) if quoted(str(value)) == str(value) else f"$Path({python_literal(str(value))})"
        return list(value) if isinstance(value, tuple) else value

    flat = {key: map_leaves(value, written) for key, value in config.items() if key not in ("_meta_", "run")}
    return flat | {key: config[key] for key in ("run",) if key in config}

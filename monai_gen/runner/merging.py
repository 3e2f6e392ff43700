"""Reads config files and applies overlays by MONAI's rules. It is apart from MONAI, which takes seconds to import."""

import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from monai_gen import bundles_dir
from monai_gen.errors import UserError, suggestion
from monai_gen.runner.recipe import RECIPE_VALUES
from monai_gen.runner.references import map_leaves

_MOST_VALUES, _MOST_LEVELS = 1_000_000, 50


def config_file(name: str | os.PathLike) -> Path:
    """A file, or a shipped config: ``generate`` of the main bundle, ``maisi/generate``, or a bundle's pipeline."""
    shipped = {f"{path.parents[1].name}/{path.stem}": path for path in bundles_dir().glob("*/configs/*.yaml")}
    short = {key.removeprefix("latent_diffusion/"): path for key, path in shipped.items()}
    return _find(name, shipped | short | {key.removesuffix("/pipeline"): x for key, x in shipped.items()}, "config")


def overlay_file(name: str | os.PathLike, config: Path) -> Path:
    """A file, or an overlay that is shipped with the main bundle or beside ``config``."""
    folders = (bundles_dir() / "latent_diffusion/configs", config.parent)
    return _find(name, {path.stem: path for folder in folders for path in folder.glob("overlays/*.yaml")}, "overlay")


def _find(name: str | os.PathLike, named: Mapping[str, Path], kind: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if (key := str(name).removesuffix(".yaml")) not in named:
        raise UserError(f"The {kind} '{name}' is no file and no shipped one.{suggestion(key, named)}")
    return named[key]


def read_config(path: Path) -> dict[str, Any]:
    try:
        text = path.read_bytes()
        content = json.loads(text) if path.suffix == ".json" else yaml.load(text, yaml.CSafeLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read as a YAML or JSON config: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a config. Give it `key: value` lines.")
    refuse_endless(content, str(path))
    return content


@cache
def shipped_configs() -> list[Mapping[str, Any]]:
    return [read_config(path) for path in bundles_dir().glob("*/configs/*.yaml")]


@cache
def shipped_pipeline() -> Mapping[str, Any]:
    return read_config(config_file("latent_diffusion/pipeline"))


def refuse_endless(content: Mapping[str, Any], name: str) -> None:
    """A few YAML aliases can make a config that contains itself, or one with billions of values."""
    waiting: list[tuple[Any, int]] = [(content, 0)]
    count = 0
    while waiting:
        value, level = waiting.pop()
        if type(value) in (dict, list):
            count += len(value)
            waiting += ((item, level + 1) for item in (value.values() if isinstance(value, dict) else value))
        if level > _MOST_LEVELS or count > _MOST_VALUES:
            raise UserError(
                f"{name} contains itself, or has over {_MOST_LEVELS} levels or {_MOST_VALUES:,} values. Check its "
                "YAML anchors and aliases."
            )


def apply_overlay(config: dict[str, Any], overlay: Mapping[str, Any]) -> None:
    """Put an overlay's keys into ``config``. A key may be MONAI's ``name::argument`` or ``+name``."""
    for key, value in overlay.items():
        *path, last = str(key).removeprefix("+").replace("#", "::").split("::")
        owner: Any = config
        try:
            for step in path:
                owner = owner[int(step) if isinstance(owner, list) else step]
            place = int(last) if isinstance(owner, list) else last
            before = owner.get(place) if isinstance(owner, dict) else owner[int(place)]
        except (KeyError, IndexError, ValueError, TypeError):
            raise UserError(f"'{key}' is no place in this config. Look its name up in the config's file.") from None
        value = map_leaves(value)
        if str(key).startswith("+") and before is None and (last in RECIPE_VALUES or last in owner):
            raise UserError(
                f"'{key}' has no list to add to, since {key[1:]} is not set. Drop the +, and give it whole."
            )
        if str(key).startswith("+") and before is not None:
            if type(before) not in (list, dict) or type(before) is not type(value):
                raise UserError(f"'{key}' adds to a list or a table, but {key[1:]} is {before!r}. Drop the +.")
            value = before | value if isinstance(value, dict) else before + value
        owner[place] = value

"""``include``, ``without`` and ``...``: how config files build on each other. ``docs/configs.md`` explains them."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser

from monai_gen import bundles_dir
from monai_gen.errors import UserError
from monai_gen.runner.expressions import mapped

# In YAML, `name: {..., argument: 1}`. It stands for what the included files say at that place.
REST = "..."
_NOT_INHERITED = ("_meta_", "include", "without", "initialize", "bundle_root")


@lru_cache(64)
def _parsed(path: Path, _content: bytes) -> Any:
    """A pipeline includes some files many times."""
    return ConfigParser.load_config_file(path)


def read_config(path: Path) -> dict[str, Any]:
    try:
        content = mapped(_parsed(path, path.read_bytes()))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read as a YAML or JSON config: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a config. Give it `key: value` lines.")
    return content


def included(config: Mapping[str, Any], folder: Path, chain: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The keys of a config's ``include`` files, of which the first wins, less those in ``without``."""
    keys: dict[str, Any] = {}
    entries = config.get("include") or ()
    for entry in [entries] if isinstance(entries, str) else entries:
        words = dict(entry) if isinstance(entry, Mapping) else {"file": entry}
        path = _located(words.pop("file"), folder)
        if path in chain:
            raise UserError(f"{path} includes itself. Remove that include.")
        content = _filled(read_config(path), words)
        own = {key: value for key, value in content.items() if key not in _NOT_INHERITED}
        whole = layered(included(content, path.parent, (*chain, path)), own)
        keys = whole | keys | {"imports": [*dict.fromkeys([*keys.get("imports", ()), *whole.get("imports", ())])]}
    return {key: value for key, value in keys.items() if key not in config.get("without", ())}


def _located(name: str, folder: Path) -> Path:
    for path in (folder / name, bundles_dir() / name):
        if path.is_file():
            return path.resolve()
    raise UserError(f"The config includes {name}, which is not in {folder}. `monai-gen copy` copies a whole bundle.")


def _filled(template: dict[str, Any], words: Mapping[str, str]) -> dict[str, Any]:
    """With each word replaced, in top-level keys and in all text."""

    def fill(text: Any) -> Any:
        for word, replacement in words.items() if isinstance(text, str) else ():
            text = text.replace(word, replacement)
        return text

    return {fill(key): mapped(value, fill) for key, value in template.items()}


def layered(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """``base`` with a file's or the flags' keys on top, which may be MONAI's ``name::argument`` and ``+name``."""
    parser = ConfigParser(mapped(dict(base)), globals=False)
    config = parser.get()
    for key, value in layer.items():
        value, name = mapped(value), key.removeprefix("+")
        if name != key and name in parser:
            if type(parser[name]) not in (list, dict) or type(parser[name]) is not type(value):
                raise UserError(f"'{key}' adds to a list or a table, but {name} is {parser[name]!r}. Drop the +.")
            parser[name] = parser[name] | value if isinstance(value, dict) else parser[name] + value
        elif "::" in name or "#" in name:
            try:
                parser[name] = value
            except (KeyError, IndexError, ValueError, TypeError):
                raise UserError(f"'{name}' is no place in this config. `monai-gen resolve` shows them all.") from None
        elif name == "imports" and isinstance(value, list):
            config[name] = [*dict.fromkeys([*config.get(name, ()), *value])]
        elif name in config or not is_placeholder(value):
            config[name] = _updated(name, config.get(name), value)
    return config


def _updated(key: str, inherited: Any, own: Any) -> Any:
    """Presets, and arguments without a ``_target_``, update what is inherited even without ``...``."""
    both = isinstance(inherited, dict) and isinstance(own, dict)
    if both and (key == "presets" or "_target_" in inherited.keys() - own.keys()):
        own = {REST: None, **own}
    return _with_rest(inherited, own)


def _with_rest(inherited: Any, own: Any) -> Any:
    if is_placeholder(own):
        return inherited
    if isinstance(own, dict) and REST in own:
        base = inherited if isinstance(inherited, dict) else {}
        given = {name: value for name, value in own.items() if name != REST and not is_placeholder(value)}
        return base | {name: _with_rest(base.get(name), value) for name, value in given.items()}
    if isinstance(own, list) and isinstance(inherited, list):
        return [_with_rest(inherited[place] if place < len(inherited) else None, x) for place, x in enumerate(own)]
    return own


def is_placeholder(value: Any) -> bool:
    if isinstance(value, dict):
        return REST in value and all(name == REST or is_placeholder(item) for name, item in value.items())
    return isinstance(value, list) and bool(value) and all(map(is_placeholder, value))

"""MONAI's ``@`` references and ``$`` expressions in raw configs."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from monai.bundle import ReferenceResolver

# The arguments in which engines take their handlers.
HANDLER_ARGUMENTS = ("train_handlers", "val_handlers", "handlers")


def mapped(value: Any, leaf: Any = lambda value: value) -> Any:
    """A copy of nested dictionaries and lists, with ``leaf`` applied to all else."""
    if type(value) is dict:
        return {key: mapped(item, leaf) for key, item in value.items()}
    return [mapped(item, leaf) for item in value] if type(value) is list else leaf(value)


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


def referenced_ids(value: Any) -> Iterator[str]:
    for text in strings(value):
        yield from ReferenceResolver.match_refs_pattern(text)


def references(value: Any) -> Iterator[str]:
    """The top-level keys that a raw config value refers to."""
    return (name.split("::")[0] for name in referenced_ids(value))


def without_handlers(value: Any) -> Any:
    if isinstance(value, dict) and "_target_" in value:
        return {name: argument for name, argument in value.items() if name not in HANDLER_ARGUMENTS}
    return value


def behind(
    config: Mapping[str, Any], roots: Iterable[str], *, stop_at: Container[str] = (), handlers: bool = True
) -> list[str]:
    """The ``roots`` and every key that they are built from, short of those in ``stop_at``."""
    found, waiting = dict[str, None](), list(roots)
    while waiting:
        if (key := waiting.pop()) not in found and key in config:
            found[key] = None
            own = references(config[key] if handlers else without_handlers(config[key]))
            waiting += (name for name in own if name not in stop_at)
    return list(found)


def quoted(value: Any) -> Any:
    """Plain data, as an expression if some of its text would otherwise be evaluated or rewritten."""
    keys = [key for key in value if isinstance(key, str)] if isinstance(value, dict) else []
    special = any(re.search("^[$@%]|#|^(null|none)$", text, re.IGNORECASE) for text in strings(value))
    return f"${python_literal(value)}" if special or any(re.search(r"^_|\W", key) for key in keys) else value


def python_literal(value: Any) -> str:
    """Source text for plain data, without a character that MONAI acts on."""
    return re.sub("[#@%]", lambda match: rf"\x{ord(match[0]):x}", repr(value))

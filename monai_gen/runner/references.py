"""MONAI's ``@`` references and ``$`` expressions in raw configs, read without importing MONAI."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

# The arguments in which engines take their handlers.
HANDLER_ARGUMENTS = ("train_handlers", "val_handlers", "handlers")
REFERENCE = re.compile(r"@(\w*(?:::\w*)*)")


def map_leaves(value: Any, change: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """A copy of nested dictionaries and lists, with ``change`` applied to all else."""
    if type(value) is dict:
        return {key: map_leaves(item, change) for key, item in value.items()}
    return [map_leaves(item, change) for item in value] if type(value) is list else change(value)


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


def is_import(text: str) -> bool:
    return text.startswith(("$import ", "$from "))


def referenced_ids(value: Any) -> Iterator[str]:
    for text in (text.replace("#", "::") for text in strings(value)):
        if text.startswith("$") or REFERENCE.fullmatch(text):
            yield from REFERENCE.findall(text)


def references(value: Any) -> Iterator[str]:
    """The top-level keys that a raw config value refers to."""
    return (name.split("::")[0] for name in referenced_ids(value))


def recipe_reads(value: Any) -> set[str]:
    """Each NAME of ``@recipe.NAME`` in a raw config value."""
    names = {name for text in strings(value) for name in re.findall(r"@recipe\.(\w+)", text)}
    return {"default_num_steps" if name == "num_steps_for" else name for name in names}


def without_handlers(value: Any) -> Any:
    if isinstance(value, dict) and "_target_" in value:
        return {name: argument for name, argument in value.items() if name not in HANDLER_ARGUMENTS}
    return value


def dependencies(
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
    special = any(re.search("^[$@%]|#|::|^(null|none)$", text, re.IGNORECASE) for text in strings(value))
    return f"${python_literal(value)}" if special or any(re.search(r"^_|\W", key) for key in keys) else value


def python_literal(value: Any) -> str:
    """Source text for plain data, without a character that MONAI acts on."""
    return re.sub("[#@%]|:(?=:)", lambda match: rf"\x{ord(match[0]):x}", repr(value))

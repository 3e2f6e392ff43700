"""Whether a function or class takes a config's arguments, found without calling it."""

import ast
import inspect
import textwrap
from collections.abc import Collection
from functools import cache
from typing import Any

from monai_gen.errors import suggestion


def argument_faults(target: Any, given: Collection[str], *, complete: bool) -> list[str]:
    """The keywords that ``target`` does not take, and if they should be ``complete``, those that it lacks."""
    try:
        own = inspect.signature(target).parameters.values()
        accepted = _accepted(target)
    except (TypeError, ValueError, OSError):
        return []  # It is built in, or its source is out of reach.
    name = getattr(target, "__name__", "It")
    faults = [
        f"{name} has no argument '{word}'.{suggestion(word, accepted)}"
        for word in given
        if accepted is not None and word not in accepted
    ]
    named = (item for item in own if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL))
    missing = [item.name for item in named if complete and item.default is item.empty and item.name not in given]
    return faults + [f"{name} needs the argument '{word}'." for word in missing]


def _accepted(target: Any) -> set[str] | None:
    """None if it may take any keyword. A constructor that only passes its ``**options`` on takes its parent's."""
    parameters = inspect.signature(target).parameters.values()
    if all(item.kind is not item.VAR_KEYWORD for item in parameters):
        return {item.name for item in parameters}
    names = set[str]()
    for constructor in (vars(base)["__init__"] for base in getattr(target, "__mro__", ()) if "__init__" in vars(base)):
        parameters = inspect.signature(constructor).parameters.values()
        names |= {item.name for item in parameters if item.kind is not item.VAR_KEYWORD}
        rest = next((item.name for item in parameters if item.kind is item.VAR_KEYWORD), None)
        if rest is None:
            return names - {"self"}
        if not _only_passes_on(constructor, rest):
            break
    return None


@cache
def _only_passes_on(constructor: Any, name: str) -> bool:
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor)))))
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "super().__init__"]
    passed = [keyword.value for call in calls for keyword in call.keywords if keyword.arg is None]
    return bool(uses) and all(use in passed for use in uses)

"""Names that a package imports on first use, so that the command line starts without PyTorch."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any


def lazy_names(package: str, **names_by_module: Sequence[str]) -> Callable[[str], Any]:
    homes = {name: module for module, names in names_by_module.items() for name in names}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find

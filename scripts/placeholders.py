"""The last lines of each shipped config. MONAI applies ``name::argument`` before any include is read, and only to
names that the first file has."""

from pathlib import Path
from typing import Any

import yaml

from monai_gen.runner.includes import included
from monai_gen.runner.monai_names import properties

_HEADING = "\n# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.\n"


def _placeholder(value: Any) -> str | None:
    """None for a value with no dictionary in it."""
    if isinstance(value, dict):
        inner = [f"{name}: {text}" for name, item in value.items() if (text := _placeholder(item))]
        return "{" + ", ".join(["...", *inner]) + "}"
    texts = [_placeholder(item) for item in value] if isinstance(value, list) else []
    return "[" + ", ".join(text or "{...}" for text in texts) + "]" if any(texts) else None


def with_placeholders(path: Path) -> str:
    text = path.read_text().partition(_HEADING)[0].rstrip() + "\n"
    own = yaml.safe_load(text)
    inherited = included(own, path.parent)
    inherited |= {key: value for key, value in properties({*inherited, *own}).items() if key not in inherited}
    lines = [
        f"{key}: {placeholder}\n"
        for key, value in sorted(inherited.items())
        if key not in (*own, "presets") and (placeholder := _placeholder(value))
    ]
    return text + _HEADING + "".join(lines) if lines else text

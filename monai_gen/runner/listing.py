"""What ``monai-gen settings`` and ``--help`` print."""

import json
import textwrap
from collections.abc import Mapping
from typing import Any

from monai_gen.runner.recipe import DECIDING, RECIPE_VALUES
from monai_gen.runner.references import recipe_reads
from monai_gen.runner.settings import SETTINGS


def shown(value: Any) -> str:
    """A value as it would be written in a config."""
    text = json.dumps(value, default=str).replace('"', "")
    return "" if text.startswith(("$", "@")) or value in (None, [], {}) else text


def settings_text(config: Mapping[str, Any]) -> str:
    """A resolved config's settings in its own order, which has the usual ones first."""
    flags = {f"--{name} {shown(config[name])}": SETTINGS[name].help for name in config if name in SETTINGS}
    lines = [
        "The settings of this config, with the usual ones first. Each is a flag, an overlay's key and a keyword.\n"
    ]
    lines += [
        f"  {flag:<32}  {text}" if len(flag) <= 32 else f"  {flag}\n{'':<36}{text}" for flag, text in flags.items()
    ]
    if names := [name for name in RECIPE_VALUES if name in {*DECIDING, *recipe_reads(config)} and "recipe" in config]:
        lines += ["\nThe recipe chooses these from the scans and the device. Give one in the same way to fix it.\n"]
        lines += textwrap.wrap(", ".join(names), 118, initial_indent="  ", subsequent_indent="  ")
    return "\n".join(
        [*lines, "\nAny argument of a component in the config can be set too: --COMPONENT::ARGUMENT VALUE."]
    )

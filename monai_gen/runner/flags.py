"""Command-line flags as they were typed. MONAI's runner drops ``None``, and reads ``2024_01`` as a number."""

import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_OF_THE_RUNNER = {
    *("config_file", "meta_file", "logging_file", "args_file", "init_id", "run_id", "final_id", "tracking"),
    *("workflow_name", "workflow_type", "properties_path"),
}


def is_command_line() -> bool:
    return sys.argv[0].endswith(str(Path("monai", "bundle", "__main__.py")))


def typed_flags() -> dict[str, str]:
    """Those of ``python -m monai.bundle`` for the config, and not those for MONAI's runner itself."""
    flags = flag_texts(sys.argv[1:]) if is_command_line() else {}
    return {key: text for key, text in flags.items() if key not in _OF_THE_RUNNER}


def flag_texts(words: Sequence[str]) -> dict[str, str]:
    flags = {}
    for word, following in pairwise([*words, "--"]):
        name, equals, text = word.partition("=")
        if word.startswith("--"):
            flags[name[2:].replace("-", "_")] = text if equals else "True" if following.startswith("--") else following
    return flags


def flag_value(text: str) -> Any:
    """A number, list, table, true, false or null if the text spells one, and else the text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    # The parser takes `#` for the start of a comment, which only inside brackets would show as a fault.
    if "#" in text and not text.startswith(("[", "{", "(")):
        return text
    from fire.parser import DefaultParseValue  # It takes a tenth of a second, which most commands need not wait.

    return DefaultParseValue(text)

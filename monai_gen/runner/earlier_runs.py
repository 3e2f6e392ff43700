"""Continuing a run that an earlier version began, although presets and shipped components have changed since.

``earlier_runs.json`` has version 0.1.0's preset values, which its records do not tell from a user's. It also has a
digest of every shipped definition, then or since, that computes the same as those of the versions before it.
"""

import importlib.resources
import json
import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from monai_gen import __version__
from monai_gen.files import content_checksum, read_json
from monai_gen.runner.expressions import without_handlers
from monai_gen.runner.settings import SETTINGS
from monai_gen.runner.stages import STAGES

logger = logging.getLogger(__name__)

# What version 0.1.0 recorded in place of a component that its user had not replaced.
_AS_SHIPPED = "as shipped"
# By stage, the preset settings that a record may be too old to have, with the values that its run had in effect.
_BEFORE_THEY_EXISTED = {"autoencoder": {"maisi_autoencoder": False}}


@cache
def _known() -> dict[str, Any]:
    return json.loads(importlib.resources.files(__package__).joinpath("earlier_runs.json").read_bytes())


def digests(key: str, definition: Any) -> set[str]:
    """One for each argument of a component, or one for any other value."""
    parts = without_handlers(definition) if isinstance(definition, dict) else {"": definition}
    return {content_checksum(key, name, value)[:10] for name, value in parts.items()}


def is_equivalent(key: str, recorded: Any, now: Any) -> bool:
    """Whether a component differs from an earlier version's record only in what the versions themselves ship."""
    before = set() if recorded == _AS_SHIPPED else digests(key, recorded)
    return (before ^ digests(key, now)) <= set(_known()["equivalent_definitions"].split())


def is_shipped(key: str, definition: Any) -> bool:
    """Whether some version of the bundles declares the component so."""
    return is_equivalent(key, _AS_SHIPPED, definition)


def began_with(record: Mapping[str, Any]) -> str:
    return record.get("began_with") or record.get("versions", {}).get("monai_gen", __version__)


def keep_earlier_presets(config: Mapping[str, Any], output_dir: Path) -> dict[str, Any]:
    """The keys to replace, so that settings left to the preset keep the values that an earlier version gave them."""
    kept, from_preset = {}, config["_meta_"]["from_preset"]
    paths = (output_dir / "records" / f"{stage}.json" for stage in STAGES)
    for record in (read_json(path) for path in paths if from_preset and path.exists()):
        for key, value in record["settings"].items() if began_with(record) != __version__ else ():
            if key in from_preset and _was_presets(record, key, config["preset"]) and not str(value).startswith("$"):
                kept[key] = SETTINGS[key].read(value)
    for stage, values in _BEFORE_THEY_EXISTED.items():
        record = read_json(path) if (path := output_dir / "records" / f"{stage}.json").exists() else {}
        for key, value in values.items() if record else ():
            same_preset = key in from_preset and record.get("preset", config["preset"]) == config["preset"]
            if same_preset and record["settings"].get(key, value) == value:
                kept[key] = value
    for key, value in kept.items():
        if value != (now := config[key]) and str(value).replace("@light::", "@by_scan_size::") != now:
            logger.info("%s stays %s, as when this run began. The preset now has %s.", key, value, now)
    return kept | {"_meta_": config["_meta_"] | {"from_preset": from_preset | kept}}


def _was_presets(record: Mapping[str, Any], key: str, preset: str) -> bool:
    if "from_preset" in record:
        return record["preset"] == preset and key in record["from_preset"]
    return record["settings"][key] in _known()["presets"].get(key, {}).get(preset, ())

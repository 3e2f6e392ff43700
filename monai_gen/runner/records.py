"""What each stage ran with, so that a second run continues it or says what has changed."""

import json
import logging
import platform
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from torch import nn

from monai_gen import __version__, distributed
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.runner.recipe import RECIPE_VALUES
from monai_gen.runner.references import dependencies, recipe_reads, without_handlers
from monai_gen.runner.resolution import setting_named
from monai_gen.runner.settings import SETTINGS
from monai_gen.utils.files import read_json
from monai_gen.utils.output_folder import OutputFolder

logger = logging.getLogger(__name__)

# Where things are. What they hold is compared by its content.
_BY_CONTENT = {
    "samples_dir",
    "model",
    "dataset",
    "data_list",
    "converted",
    "real_scans",
    "held_out_cases",
    "connections",
}


@cache
def _package_versions() -> dict[str, str]:
    return {name: version(name) for name in ("torch", "monai", "pytorch-ignite", "numpy", "nibabel")}


def has_begun(output_dir: Path) -> bool:
    return any(output_dir.glob("checkpoints/*/*.pt"))


def _described(value: Any) -> str:
    """The same in every process, unlike an address."""
    if " at 0x" not in str(value):
        return str(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def as_json(value: Any) -> Any:
    """The value as it reads back from JSON."""
    return json.loads(json.dumps(value, default=_described))


def recorded_settings(config: Mapping[str, Any], root: str) -> dict[str, Any]:
    """The settings, values of the recipe and definitions that a component is built from, without its handlers."""
    free = {name for name, setting in (RECIPE_VALUES | SETTINGS).items() if setting.change == "free"}
    keys = dependencies(config, [root], stop_at={"recipe", *_BY_CONTENT, *free}, handlers=False)
    found = {key: without_handlers(config[key]) for key in keys}
    found |= {name: getattr(config["recipe"], name) for name in recipe_reads(found) - free}
    return as_json(dict(sorted(found.items())))


def _difference(key: str, before: Any, now: Any) -> str:
    if isinstance(before, dict) and isinstance(now, dict) and "_target_" in now:
        names = [name for name in before | now if before.get(name) != now.get(name)]
        return "; ".join(f"{key}::{name} was {before.get(name)}, and is now {now.get(name)}" for name in names)
    return f"{key} was {before}, and is now {now}"


def data_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    groups = {
        "new": [name for name in now if name not in before],
        "gone": [name for name in before if name not in now],
        "changed, or moved across the split": [name for name in now if name in before and now[name] != before[name]],
    }
    return [f"data: {len(names)} case(s) {what}: {brief(names, 5)}" for what, names in groups.items() if names]


class _Content(BaseModel):
    """The entries that several kinds of record have. A record is only ever compared, and never evaluated."""

    model_config = ConfigDict(extra="allow")

    settings: dict[str, Any] = {}
    versions: dict[str, str] = {}
    builds_on: dict[str, str] = {}
    given: list[str] = []
    from_preset: list[str] = []


class Record:
    """A JSON file under ``records/``."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.path = folder, folder / "records" / f"{name}.json"

    def read(self) -> dict[str, Any]:
        if not self.path.exists():
            return {}
        try:
            _Content.model_validate(content := read_json(self.path))
        except ValidationError:
            raise UserError(f"{self.path} is no record of a run. Move it, or choose a new output_dir.") from None
        return content if content.keys() & {"versions", "_meta_"} else {}  # Any other is a file of the user's.

    def refuse_changes(self, settings: Mapping[str, Any], others: list[str], *, accept: bool) -> bool:
        """Raise if a setting that shapes the results differs from the record, or if ``others`` lists any change.

        Returns whether such a change was accepted instead.
        """
        refused, noted, record = list(others), list[str](), self.read()
        upgraded = record.get("versions", {}).get("monai_gen") != __version__
        for key, before in record.get("settings", {}).items():
            if key not in settings or settings[key] == before:
                continue
            # Definitions, and settings that were expressions, are comparable only within one version.
            setting = setting_named(key)
            if not upgraded or (setting and not {str(before)[:1], str(settings[key])[:1]} & {"$", "@"}):
                flexible = setting is not None and setting.change == "noted"
                (noted if flexible else refused).append(_difference(key, before, settings[key]))
        if not accept:
            raise_problems(
                f"{self.folder} holds results from other data or settings. Restore them, choose a new "
                "output_dir, or use --accept_changes true to continue regardless. Changed:",
                refused,
            )
        for change in refused + noted:
            logger.warning("Continuing with a change: %s.", change)
        return bool(refused)

    def update(self, **content: Any) -> None:
        """Change these entries, if there is a record."""
        if before := self.read():
            self.store(before | content)

    def write(self, **content: Any) -> None:
        versions = {"monai_gen": __version__, "python": platform.python_version(), **_package_versions()}
        self.store({**content, "ranks": distributed.world_size(), "versions": versions})

    def store(self, content: Mapping[str, Any]) -> None:
        folder = OutputFolder(self.folder, keep_aside=True)
        if self.path.exists() and not folder.has_written(self.path.absolute()) and self._is_a_releases():
            folder.adopt(self.path.absolute())
        folder.write_json(self.path.absolute(), as_json(content))

    def _is_a_releases(self) -> bool:
        """Versions before 0.3 kept no list of the files that they wrote."""
        content = self.read()
        return content.get("versions", {}).get("monai_gen", __version__) != __version__ or "_meta_" in content


def parameter_counts(engine: Any) -> dict[str, int]:
    """Over the networks that an engine trains or samples with."""
    codec = getattr(getattr(engine, "synthesizer", engine), "codec", None)
    parts = [
        *getattr(engine, "components", {}).values(),
        getattr(getattr(engine, "synthesizer", None), "denoiser", None),
        getattr(codec, "autoencoder", None),
    ]
    parameters = [parameter for part in parts if isinstance(part, nn.Module) for parameter in part.parameters()]
    total, trainable = (
        sum(p.numel() for p in parameters if p.requires_grad or everything) for everything in (True, False)
    )
    return {"total": total, "trainable": trainable, "frozen": total - trainable}

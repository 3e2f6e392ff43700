"""What each stage ran with, so that a second run continues it or says what has changed."""

import json
import logging
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import nn

from monai_gen import __version__, distributed
from monai_gen.errors import brief, raise_problems
from monai_gen.files import read_json, write_json
from monai_gen.runner.config import references, shipped_values
from monai_gen.runner.settings import SETTING_TYPES

logger = logging.getLogger(__name__)

# Where things are, how often they are reported, and how many are asked for. None changes a result.
_IGNORED = {
    "output_dir", "samples_dir", "model_dir", "model", "dataset", "data_list", "masks", "num_samples",
    "mask_library", "scratch_dir", "num_workers", "max_bad_steps", "max_attempts", "converted", "base_model",
    "real_scans", "held_out_cases", "connections", "scans", "text_encoder", "transformer_weights",
}  # fmt: skip
# These may change during a run, with a notice.
_FLEXIBLE = (
    "_steps",
    "batch_size",
    "device",
    "precision",
    "memory_limit_gb",
    "activation_checkpointing",
    "compile",
    "encoder_freeze_step",
)
_FIXED = ("num_steps", "mask_steps", "warmup_steps", "interpolation_steps")


def plain(value: Any) -> Any:
    """The value as it reads back from JSON."""
    return json.loads(json.dumps(value, default=str))


def settings_behind(config: Mapping[str, Any], root: str) -> dict[str, Any]:
    """The settings that a component is built from. Of other components, only those that the user has replaced."""
    found: dict[str, Any] = {}
    waiting = [root]
    while waiting:
        key = waiting.pop()
        if key in found or key not in config or (key != root and (key in _IGNORED or key.endswith("_handlers"))):
            continue
        is_ours = key not in SETTING_TYPES and config[key] in shipped_values().get(key, ())
        found[key] = "as shipped" if is_ours else config[key]
        waiting += references(config[key])
    return plain(dict(sorted(found.items())))


def data_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    groups = {
        "new": [name for name in now if name not in before],
        "gone": [name for name in before if name not in now],
        "changed, or moved across the split": [name for name in now if name in before and now[name] != before[name]],
    }
    return [f"data: {len(names)} case(s) {what}: {brief(names, 5)}" for what, names in groups.items() if names]


class Record:
    """A JSON file under ``records/``."""

    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / "records" / f"{name}.json"

    def read(self) -> dict[str, Any]:
        return read_json(self.path) if self.path.exists() else {}

    def refuse_changes(self, settings: Mapping[str, Any], others: list[str], *, accept: bool) -> None:
        """Raise if a setting that shapes the results differs from the record, or if ``others`` lists any change."""
        refused, noted = list(others), list[str]()
        for key, before in self.read().get("settings", {}).items():
            if key in settings and settings[key] != before:
                flexible = key.endswith(_FLEXIBLE) and key not in _FIXED
                (noted if flexible else refused).append(f"{key} was {before}, and is now {settings[key]}")
        if not accept:
            raise_problems(
                f"{self.path.parent.parent} holds results from other data or settings. Restore them, choose a new "
                "output_dir, or use --accept_changes true to continue regardless. Changed:",
                refused,
            )
        for change in refused + noted:
            logger.warning("Continuing with a change: %s.", change)

    def write(self, **content: Any) -> None:
        packages = {name: version(name) for name in ("torch", "monai", "pytorch-ignite", "numpy", "nibabel")}
        versions = {"monai_gen": __version__, "python": platform.python_version(), **packages}
        write_json(self.path, {**content, "ranks": distributed.world_size(), "versions": versions})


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

"""``records/recipe.json``, by which a run that has begun keeps its recipe when its data or the presets change."""

import logging
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from monai_gen.runner.listing import shown
from monai_gen.runner.recipe import PRESETS, RECIPE_VALUES
from monai_gen.runner.records import Record, has_begun
from monai_gen.runner.stages import STAGES

logger = logging.getLogger(__name__)


def kept_preset(output_dir: Path, preset: str) -> str:
    """For a run that has begun, ``auto`` is the preset that it began with."""
    stored = _stored(output_dir, preset).get("preset")
    return stored if preset == "auto" and stored in PRESETS else preset


def is_settled(output_dir: Path, trainers: Collection[str]) -> bool:
    """Whether these stages' batches are chosen. A run from before version 0.3 keeps the preset's for all of them."""
    stored = _stored(output_dir, "auto")["settings"]
    batches = {f"{name}_batch_size" for name in trainers} & RECIPE_VALUES.keys()
    return has_begun(output_dir) and (batches <= stored.keys() or "width_scale" not in stored)


def kept_values(output_dir: Path, preset: str) -> dict[str, Any]:
    """The values that were chosen for this run, and its kind of denoiser if given. Another preset keeps none."""
    stored = _stored(output_dir, preset)
    chosen = stored["settings"].keys() - (set(stored["given"]) - {"backbone", "mask_input"})
    # Reading each in its type also shows that a record holds a value, and nothing that MONAI would evaluate.
    values = {name: RECIPE_VALUES[name].read(stored["settings"][name], literal=True) for name in chosen}
    return values if stored.get("preset") == preset else {}


def _stored(output_dir: Path, preset: str) -> dict[str, Any]:
    """The record of a run that has begun, and else an empty one."""
    if not has_begun(output_dir):
        return {"preset": preset, "settings": {}, "given": []}
    stored = Record(output_dir, "recipe").read()
    if "given" not in stored:
        stored = _from_stage_records(output_dir, stored, preset)
    return stored | {"settings": {key: x for key, x in stored.get("settings", {}).items() if key in RECIPE_VALUES}}


def _from_stage_records(output_dir: Path, fitted: dict[str, Any], preset: str) -> dict[str, Any]:
    """Before version 0.3, ``recipe.json`` had only the fitted values, and each stage's record had the rest."""
    values: dict[str, Any] = {"planned_recipe": bool(fitted), "backbone": "unet", "mask_input": "controlnet"}
    given = set[str]()
    for name in STAGES:
        if record := Record(output_dir, name).read():
            own = {
                key: value for key, value in record.get("settings", {}).items() if not str(value).startswith(("$", "@"))
            }
            values |= {"maisi_autoencoder": False} | own if name == "autoencoder" else own
            given |= own.keys() - set(record.get("from_preset", own))
            preset = record.get("preset") or preset
    planned = fitted.get("settings", {})
    preset = "tiny" if preset == "auto" else preset
    return {"preset": preset, "settings": values | planned, "given": given - planned.keys()}


def show_recipe(preset: str, values: Mapping[str, Any]) -> None:
    flags = (f"{name}={shown(value).replace(' ', '') or 'null'}" for name, value in values.items())
    lines = textwrap.fill("  ".join(flags), 118, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    logger.info("The recipe, from the preset %s:\n%s", preset, lines)


def store_recipe(
    output_dir: Path, preset: str, values: Mapping[str, Any], given: Collection[str], *, accepted: bool
) -> None:
    """Add values to the record. Until the stages have ``accepted`` them, they replace none that a run began with."""
    stored = _stored(output_dir, preset)
    if stored.get("preset") != preset:
        if accepted:
            stored = {"preset": preset, "settings": {}, "given": []}
        else:
            values = {}
    new = {name: value for name, value in values.items() if accepted or name not in stored["settings"]}
    settings = stored["settings"] | new
    own = [name for name in sorted(settings) if name in (given if name in new else stored["given"])]
    Record(output_dir, "recipe").write(preset=stored.get("preset"), given=own, settings=settings)

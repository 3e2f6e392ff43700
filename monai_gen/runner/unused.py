"""Every setting that a user gives is used, refused, or named as left out."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from monai.bundle import ConfigParser

from monai_gen.diffusion import process_for
from monai_gen.errors import UserError, brief, raise_problems
from monai_gen.runner.earlier_runs import is_shipped
from monai_gen.runner.expressions import behind, references
from monai_gen.runner.resolution import shipped_values
from monai_gen.runner.settings import SETTINGS
from monai_gen.runner.stages import ENGINES, Stage
from monai_gen.weights import RunModel

logger = logging.getLogger(__name__)

# What a base model's network brings with it, beside the settings of its architecture.
_BROUGHT = {"unet": ("conditions", "condition_scale"), "controlnet": ("label_bits", "default_mask_guidance")}
_OF_THE_SCHEDULER = {"scheduler", "flow_base_voxels", "flow_sample_method"}


def _is_default(config: Mapping[str, Any], key: str) -> bool:
    defaults = [*shipped_values().get(key, ()), *config.get("presets", {}).get(key, {}).values()]
    for default in defaults:
        with suppress(UserError):
            if SETTINGS[key].read(default) == config[key]:
                return True
    return not defaults or key in config["_meta_"].get("from_preset", ())


def _changed(config: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    return sorted(key for key in set(keys) & set(SETTINGS) & set(config) if not _is_default(config, key))


def check_settings_are_used(parser: ConfigParser, stages: Sequence[Stage]) -> None:
    config = parser.get()
    used = behind(config, ["run", "dataset", *(stage.engine for stage in stages)])
    if stages and (idle := _changed(config, set(behind(config, ENGINES.values())) - set(used))):
        logger.warning("These settings are only for stages that do not run, and are left out: %s.", brief(idle, 40))
    if isinstance(model := parser.get_parsed_content("model"), RunModel) and model.base is not None:
        raise_problems(
            "base_model keeps what it was trained with. Unset these, or train without it:", _conflicts(parser, model)
        )
        for part in model.base_manifest.networks:
            own = [*references(config.get(f"{part}_network")), *_BROUGHT.get(part, ())]
            if left_out := _changed(config, set(own) & set(used)):
                logger.warning("The %s is base_model's, so these settings are left out: %s.", part, brief(left_out))


def _conflicts(parser: ConfigParser, model: RunModel) -> list[str]:
    config, base = parser.get(), model.base_manifest
    given = {*config["_meta_"].get("restated", ()), *_changed(config, config)}
    problems = [
        f"{key} is {list(value)}, and base_model's is {list(getattr(base.intensity, key))}"
        for key in ("ct_window", "mr_percentiles")
        if base.intensity
        and key in given
        and tuple(value := parser.get_parsed_content(key)) != getattr(base.intensity, key)
    ]
    if base.process and "scheduler" in config:
        declared = given & _OF_THE_SCHEDULER or not is_shipped("scheduler", config["scheduler"])
        if declared and (process := process_for(parser.get_parsed_content("scheduler"))) != base.process:
            problems.append(f"scheduler is {process!r:.200}, and base_model's is {base.process!r:.200}")
    return problems

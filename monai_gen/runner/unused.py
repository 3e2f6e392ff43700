"""Every setting that a user gives is used, refused, or named as left out."""

import inspect
import logging
from collections.abc import Iterable, Sequence

from monai_gen.diffusion.process import process_for
from monai_gen.errors import UserError, brief
from monai_gen.networks.backbones import OFFERED, SHIPPED_BACKBONES
from monai_gen.runner.denoiser_choice import changed_arguments, controlnet_settings
from monai_gen.runner.merging import shipped_pipeline
from monai_gen.runner.recipe import DECIDING, ONLY_FOR
from monai_gen.runner.references import dependencies, recipe_reads, references
from monai_gen.runner.resolution import READ_BY_NAME, RUN_SETTINGS
from monai_gen.runner.run import Run
from monai_gen.runner.stages import Stage
from monai_gen.weights.run_model import RunModel

logger = logging.getLogger(__name__)

# What a base model's network brings with it, beside the arguments of its architecture.
_BROUGHT = {
    "unet": ("conditions", "condition_scale", "pretrained_backbone"),
    "controlnet": ("label_bits", "default_mask_guidance"),
}


def _names_in(run: Run, keys: Iterable[str]) -> set[str]:
    """The settings and values of the recipe that these components read."""
    definitions = [run.config.get(key) for key in keys]
    return {*references(definitions), *recipe_reads(definitions)}


def check_settings_are_used(run: Run, stages: Sequence[Stage]) -> None:
    given = {*run.given, *getattr(run.shared.get("recipe"), "given", ())}
    used = _names_in(run, dependencies(run.config, ["run", "dataset", *(stage.engine for stage in stages)]))
    if stages and (idle := given - used - READ_BY_NAME - RUN_SETTINGS - {*DECIDING}):
        logger.warning(
            "These settings are only for stages that do not run, and are left out: %s.", brief(sorted(idle), 40)
        )
    if "recipe" in run.shared and any(stage.name == "diffusion" for stage in stages):
        _name_those_of_another_denoiser(run, given & used)
    if isinstance(model := run.value("model"), RunModel) and model.base is not None:
        _refuse_another_scheduler(run, model, given)
        for part in model.base_manifest.networks:
            brought = {*_names_in(run, [f"{part}_network"]), *_BROUGHT.get(part, ())}
            if part == "unet" and model.base_manifest.conditioner("LabelConditioner"):
                brought.add("default_mask_guidance")
            if left_out := brought & given & used:
                logger.warning(
                    "The %s is base_model's, so these settings are left out: %s.", part, brief(sorted(left_out))
                )


def _name_those_of_another_denoiser(run: Run, given: set[str]) -> None:
    recipe = run.shared["recipe"]
    if recipe.backbone in ONLY_FOR:
        taken = {"num_channels", *inspect.signature(SHIPPED_BACKBONES[recipe.backbone]).parameters}
        left_out = [f"unet_network::{name}" for name in changed_arguments(run).keys() & OFFERED - taken]
        left_out += [name for other in ONLY_FOR.keys() - {recipe.backbone} for name in ONLY_FOR[other] & given]
        if left_out:
            logger.warning("backbone is %s, so these are left out: %s.", recipe.backbone, brief(sorted(left_out)))
    if "mask_input" in given and recipe.mask_input == "concat" and not any(run.value("dataset").labels):
        raise UserError("mask_input is concat, but no training case has labels. Unset it, or give the cases labels.")
    if "mask_input" in run.config and recipe.mask_input in ("concat", "unused") and (own := controlnet_settings(run)):
        logger.warning(
            "mask_input is %s, so the ControlNet's settings are left out: %s.", recipe.mask_input, brief(own)
        )


def _refuse_another_scheduler(run: Run, model: RunModel, given: set[str]) -> None:
    if (trained_with := model.base_manifest.process) is None or "diffusion_trainer" not in run.config:
        return
    is_chosen = run.config["scheduler"] != shipped_pipeline()["scheduler"] or given & _names_in(run, ["scheduler"])
    if is_chosen and (process := process_for(run.value("scheduler"))) != trained_with:
        raise UserError(
            f"base_model keeps what it was trained with. scheduler is {process!r:.200}, and base_model's is "
            f"{trained_with!r:.200}. Unset it, or train without base_model."
        )

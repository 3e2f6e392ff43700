"""Stages: the steps of a pipeline, each with its engine and what its results depend on."""

from collections.abc import Callable
from typing import Any, Literal

from monai.bundle import ConfigParser
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from monai_gen.diffusion.student import NOT_TRAINABLE
from monai_gen.errors import UserError, suggestion
from monai_gen.moved import moved_names
from monai_gen.runner.settings import Setting, register_setting


class Stage(BaseModel):
    """A step that ``stages`` can name.

    Args:
        engine: the config key of an object with ``run()``.
        after: the stage that it follows; by default, the last.
        needs: stages that run with it, though ``stages`` does not name them.
        builds_on: parts of the model folder. If one changes, the stage starts again.
        results: ``checkpoints`` under its name, or ``samples``, both of which are protected from changed settings;
            or ``fresh`` ones that each run makes anew.
        trains: it has the settings that ``shared/trainer.yaml`` reads, such as ``NAME_steps``.
        networks: config keys of networks for the model folder, to try before any stage runs.
        check: raises ``UserError`` before any stage runs, if this one could not.
        skip: gives a reason to leave the stage out when its turn comes, or None.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    engine: str
    help: str = ""
    after: str | None = None
    needs: tuple[str, ...] = ()
    builds_on: tuple[str, ...] = ()
    results: Literal["checkpoints", "samples", "fresh"] = "checkpoints"
    trains: bool = False
    networks: tuple[str, ...] = ()
    check: Callable[[ConfigParser], None] | None = None
    skip: Callable[[ConfigParser], str | None] | None = None


# Both are in the order in which stages run.
STAGES: dict[str, Stage] = {}
ENGINES: dict[str, str] = {}


def register_stage(stage: Stage) -> Stage:
    """Let ``stages`` name it, in every config that declares its engine."""
    order = [item for item in STAGES.values() if item.name != stage.name]
    place = order.index(STAGES[known_stage(stage.after)]) + 1 if stage.after else len(order)
    order.insert(place, stage)
    for table in (STAGES, ENGINES):
        table.clear()
    STAGES.update({item.name: item for item in order})
    ENGINES.update({item.name: item.engine for item in order})
    for suffix, kind, change, text in _TRAINER_SETTINGS if stage.trains else ():
        name, section = f"{stage.name}_{suffix}", "Each trainer"
        register_setting(Setting(name=name, type=kind, help=text, change=change, section=section))
    return stage


def known_stage(name: str) -> str:
    if name not in STAGES:
        raise UserError(f"There is no stage '{name}'.{suggestion(name, STAGES)} Use any of: {', '.join(STAGES)}.")
    return name


_TRAINER_SETTINGS: list[tuple[str, Any, Any, str]] = [
    ("steps", PositiveInt, "noted", "Optimiser steps"),
    ("batch_size", PositiveInt, "noted", "For each rank"),
    ("learning_rate", PositiveFloat, "refused", "The peak. It falls to zero over the last 60% of the steps."),
    ("handlers", Any, "free", "[Your own](own_trainer.md#handlers), for this trainer"),
    ("loss_terms", Any, "refused", "[Your own](own_trainer.md#a-loss-term), by name"),
]


def _why_no_controlnet(parser: ConfigParser) -> str | None:
    if parser.get("controlnet_patches::labelled") and not parser.get_parsed_content("dataset").labelled:
        return "The data has no labels"
    roles = [item.build().role for item in parser.get_parsed_content("model").manifest.conditioners]
    return next((f"The U-Net itself reads a {role}" for role in roles if role in ("mask", "scan", "code")), None)


def _check_measures(parser: ConfigParser) -> None:
    if isinstance(known := parser.get("all_measures"), dict) and parser.get("report::chosen") == "@measures":
        for name in (name for name in parser.get_parsed_content("measures") if name not in known):
            raise UserError(f"measures has '{name}'.{suggestion(name, known)} Use any of: {', '.join(known)}.")


def _check_validation(parser: ConfigParser) -> None:
    wanted = any(parser.get_parsed_content(key) for key in ("keep_best", "patience") if key in parser)
    if wanted and not parser.get_parsed_content("dataset").validation:
        raise UserError("keep_best and patience need held-out cases, and there are none. Raise val_fraction.")


def _check_scans(parser: ConfigParser) -> None:
    _check_validation(parser)
    if latents := [case.latent for case in parser.get_parsed_content("dataset").cases if not case.images]:
        raise UserError(f"{latents[0]} is a latent, and an autoencoder trains on scans. Leave that stage out.")
    if (network := parser.get("perceptual_network")) and network == parser.get("extractor"):
        raise UserError(
            f"perceptual_network and extractor are both {network}, which would flatter the report. Change one."
        )


def _check_denoising(parser: ConfigParser) -> None:
    _check_validation(parser)
    if (model := parser.get_parsed_content("model")).base_manifest.is_student:
        raise UserError(f"base_model, {model.base.path}, {NOT_TRAINABLE}")
    if parser.get("lora_rank") and parser.get("early_share"):
        raise UserError("An adapter cannot hold an early U-Net. Unset early_share or lora_rank.")


_TRAINER: dict[str, Any] = {"trains": True, "check": _check_validation}
_ON_LATENTS: dict[str, Any] = _TRAINER | {"needs": ("encode",), "check": _check_denoising}
for _stage in (
    Stage(
        name="autoencoder",
        engine="autoencoder_trainer",
        help="Trains the autoencoder",
        networks=("autoencoder_network", "discriminator_network"),
        trains=True,
        check=_check_scans,
    ),
    Stage(name="distillation", engine="distillation_trainer", help="Trains a faster autoencoder", **_TRAINER),
    Stage(name="encode", engine="latent_encoder", help="Fills the latent cache"),
    Stage(
        name="diffusion",
        engine="diffusion_trainer",
        help="Trains the U-Net",
        builds_on=("autoencoder",),
        networks=("unet_network",),
        **_ON_LATENTS,
    ),
    Stage(
        name="controlnet",
        engine="controlnet_trainer",
        help="Trains the ControlNet",
        builds_on=("autoencoder", "unet"),
        networks=("controlnet_network",),
        skip=_why_no_controlnet,
        **_ON_LATENTS,
    ),
    Stage(
        name="transformer",
        engine="transformer_trainer",
        help="Trains the token model",
        builds_on=("autoencoder",),
        networks=("transformer_network",),
        **_ON_LATENTS,
    ),
    Stage(
        name="generate",
        engine="sample_generator",
        help="Writes samples",
        builds_on=("autoencoder", "unet", "controlnet", "transformer", "mask_unet"),
        results="samples",
    ),
    Stage(name="likelihood", engine="likelihood_mapper", help="Maps a token model's surprise", results="fresh"),
    Stage(name="evaluate", engine="report", help="Writes the report", results="fresh", check=_check_measures),
):
    register_stage(_stage)

__getattr__ = moved_names(__name__)

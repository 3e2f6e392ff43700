"""Stages: the steps of a pipeline, each with its engine and what its results depend on."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from monai_gen.errors import UserError, suggestion
from monai_gen.runner.recipe import RECIPE_VALUES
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
        trains: it is a trainer, with the settings ``NAME_steps``, ``NAME_batch_size`` and ``NAME_learning_rate``.
        check: takes a parser of the config, and raises ``UserError`` before any stage runs if this one could not.
        skip: takes the same when the stage's turn comes, and gives a reason to leave it out, or None.

    Example::

        Stage(name="site", engine="site_trainer", after="encode", needs=["encode"], trains=True)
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
    check: Callable[[Any], None] | None = None
    skip: Callable[[Any], str | None] | None = None


# In the order in which stages run.
STAGES: dict[str, Stage] = {}


def register_stage(stage: Stage) -> Stage:
    """Let ``stages`` name it, in every config that declares its engine.

    Example::

        register_stage(Stage(name="site", engine="site_trainer", after="encode", trains=True))
    """
    order = [item for item in STAGES.values() if item.name != stage.name]
    place = order.index(STAGES[known_stage(stage.after)]) + 1 if stage.after else len(order)
    order.insert(place, stage)
    STAGES.clear()
    STAGES.update({item.name: item for item in order})
    for suffix, kind, change, text in _TRAINER_SETTINGS if stage.trains else ():
        if (name := f"{stage.name}_{suffix}") not in RECIPE_VALUES:
            default: Any = {"handlers": {"default": []}, "loss_terms": {"default": {}}}.get(suffix, {})
            described: dict[str, Any] = {"help": text.format(stage.name), "section": "Your own additions", **default}
            register_setting(Setting(name=name, type=kind, change=change, **described))
    return stage


def known_stage(name: str) -> str:
    if name not in STAGES:
        raise UserError(f"There is no stage '{name}'.{suggestion(name, STAGES)} Use any of: {', '.join(STAGES)}.")
    return name


_TRAINER_SETTINGS: list[tuple[str, Any, Any, str]] = [
    ("steps", PositiveInt, "noted", "Number of optimiser steps of the {} stage."),
    ("batch_size", PositiveInt, "noted", "Batch size of the {} stage, on each rank."),
    ("learning_rate", PositiveFloat, "refused", "Peak learning rate of the {} stage."),
    ("handlers", Any, "free", "Your own handlers for the {} trainer."),
    ("loss_terms", Any, "refused", "Your own loss terms for the {} trainer, by name."),
]

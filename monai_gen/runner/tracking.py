"""Fits what MONAI's ``--tracking`` adds to a config to a pipeline of several stages."""

from collections.abc import Mapping
from typing import Any

TRACKING_KEYS = ("tracking_uri", "experiment_name", "run_name", "save_execute_config", "is_not_rank0")
_PIPELINE = "monai_gen.runner.Pipeline"


def _owner(config: Mapping[str, Any], *, for_trainer: bool) -> dict[str, Any]:
    """Where ``--tracking`` puts its handler. It is empty if the user has a component of that name."""
    train = config.get("train")
    owner = isinstance(train, dict) and train.get("trainer") if for_trainer else config.get("evaluator")
    return owner if isinstance(owner, dict) and owner.get("_target_") == _PIPELINE else {}


def tracking_handlers(config: Mapping[str, Any], *, for_trainer: bool) -> list[Any]:
    """The definitions of the handlers for every trainer, or for every other engine."""
    return _owner(config, for_trainer=for_trainer).get("train_handlers" if for_trainer else "val_handlers") or []


def adapt_tracking(config: dict[str, Any]) -> None:
    """Give each stage an MLflow run of its own, and allow for an ``output_dir`` that is a path."""
    if not all(key in config for key in TRACKING_KEYS) or "stages" not in config:
        return
    if isinstance(config["tracking_uri"], str):
        config["tracking_uri"] = config["tracking_uri"].replace("@output_dir +", "str(@output_dir) +")
    config["save_execute_config"] = "$str(@output_dir) + '/records/config.json'"
    for handler in (*tracking_handlers(config, for_trainer=True), *tracking_handlers(config, for_trainer=False)):
        if isinstance(handler, dict) and handler.get("_target_") == "MLFlowHandler":
            handler["_target_"] = "monai_gen.handlers.tracking.MLflowRun"
            handler |= {"stage": "@current_stage", "settings": "@current_settings"}

"""The keys that MONAI's tools look for: the bundle properties, and what ``--tracking`` adds."""

from collections.abc import Container
from typing import Any

from monai.bundle import ConfigParser
from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS

from monai_gen.runner.expressions import mapped

_PIPELINE = "monai_gen.runner.Pipeline"
_MLFLOW: dict[str, Any] = DEFAULT_MLFLOW_SETTINGS["configs"]  # type: ignore[assignment]
TRACKING_KEYS = tuple(key for key, value in _MLFLOW.items() if not isinstance(value, dict) and key != "output_dir")


def properties(keys: Container[str]) -> dict[str, Any]:
    """MONAI's names for the parts of a config with these keys."""
    if "stages" not in keys:
        return {}
    pipeline = {"_target_": _PIPELINE, "stages": "@stages"}
    found: dict[str, Any] = {"evaluator": pipeline, "dataset_dir": f"@{data_setting(keys)}"}
    if "data_list" in keys or "train_handlers" in keys:
        return found | {
            "train": {"trainer": pipeline | {"max_epochs": None}, "dataset": "@dataset", "inferer": "@inferer"}
        }
    if "scan_planner" in keys:
        found["dataset"] = "$@scan_planner.requests(@scans, label=@label) if @scans else @mask_requests"
    elif data_setting(keys) in keys:
        found["dataset"] = f"@{data_setting(keys)}"
    return found | {"network_def": "$@model and monai_gen.exchange.Networks.of(@model)"}


def data_setting(keys: Container[str]) -> str:
    """The setting that ``dataset_dir`` stands for."""
    return "data" if "data_list" in keys else next((key for key in ("masks", "scans") if key in keys), "data")


def pipeline_handlers(parser: ConfigParser, *, for_trainer: bool) -> list[str]:
    """The places where ``--tracking`` puts handlers, unless the user has a component of that name."""
    owner, argument = ("train::trainer", "train_handlers") if for_trainer else ("evaluator", "val_handlers")
    return [f"{owner}::{argument}"] if parser.get(f"{owner}::_target_") == _PIPELINE else []


def adapt_tracking(config: dict[str, Any]) -> None:
    """Fit MONAI's MLflow settings to a pipeline: a run for each stage, and an ``output_dir`` that is a path."""
    if not all(key in config for key in TRACKING_KEYS) or "stages" not in config:
        return
    if isinstance(config["tracking_uri"], str):
        config["tracking_uri"] = config["tracking_uri"].replace("@output_dir +", "str(@output_dir) +")
    config["save_execute_config"] = "$str(@output_dir / 'records' / 'config.json')"
    engines = [(config["evaluator"], "val_handlers", "evaluator")]
    engines += [(config["train"]["trainer"], "train_handlers", "trainer")] if "train" in config else []
    for engine, argument, kind in engines:
        for handler in engine.setdefault(argument, [mapped(_MLFLOW[kind])]):
            if isinstance(handler, dict) and handler.get("_target_") == "MLFlowHandler":
                handler |= {"_target_": "monai_gen.handlers.MLflowRun", "stage": "@current_stage"}
                handler |= {"settings": "@current_settings"}

"""What a run's other settings and its trained networks say about its backbone, and about how that reads masks."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from monai_gen.errors import UserError, brief
from monai_gen.networks.backbones import backbone_name
from monai_gen.networks.lean.unet import LeanControlNet, LeanUNet
from monai_gen.runner.merging import shipped_configs, shipped_pipeline
from monai_gen.runner.recipe import BACKBONES, ONLY_FOR, RECIPE_VALUES
from monai_gen.runner.run import Run
from monai_gen.weights.manifest import Manifest
from monai_gen.weights.run_model import RunModel

_OF_A_CONTROLNET = ("controlnet", "control_", "contrastive_weight", "mask_conditioner", "mask_embedding_channels")
# MONAI's U-Net takes these too, with an item for each of its own levels.
_BY_LEVEL = {"num_res_blocks", "attention_levels"}


def controlnet_settings(run: Run) -> list[str]:
    """The settings, values of the recipe and components that the user has changed, and only a ControlNet reads."""
    own = {
        key: value for key, value in {**run.config, **run.config["recipe"]}.items() if key.startswith(_OF_A_CONTROLNET)
    }
    # One shift for both stages belongs to the noise process, as in overlays/ddpm.yaml.
    if own.get("controlnet_time_shift") == run.config["recipe"].get("diffusion_time_shift"):
        own.pop("controlnet_time_shift", None)
    return sorted(key for key in own if not any(key in other and other[key] == own[key] for other in shipped_configs()))


def changed_arguments(run: Run, name: str = "unet_network") -> dict[str, Any]:
    """Those of this component that no shipped config has."""
    declared, shipped = run.config.get(name), [other.get(name, {}) for other in shipped_configs()]
    items = declared.items() if isinstance(declared, dict) else ()
    return {key: x for key, x in items if not any(key in other and other[key] == x for other in shipped)}


def _implied_backbone(run: Run) -> str | None:
    changed = changed_arguments(run)
    if "_target_" in changed:
        name = str(changed["_target_"]).rpartition(".")[2]
        return backbone_name(name if name.isidentifier() else "own")
    only_monais = changed.keys() - (inspect.signature(LeanUNet).parameters.keys() - _BY_LEVEL)
    only_monais |= (
        changed_arguments(run, "controlnet_network").keys() - inspect.signature(LeanControlNet).parameters.keys()
    )
    return "unet" if only_monais or run.config["recipe"].keys() & ONLY_FOR["unet"] else None


def _concatenates(manifest: Manifest) -> bool:
    return manifest.conditioner("LabelConditioner") is not None


def with_denoiser(run: Run, kept: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a run began with, and the ``backbone`` and ``mask_input`` that the recipe may not choose."""
    model, stages, kept = run.value("model"), set(run.value("stages") or ()), dict(kept)
    base = model.base_manifest if isinstance(model, RunModel) else Manifest()
    trained, named = base.networks.get("unet"), run.config["recipe"].get("backbone", "auto")
    named = run.config["backbone"] if named == "@backbone" else named
    if not trained and named != "auto" and named != kept.setdefault("backbone", named):
        # The sizes and rates that the run began with are the other backbone's.
        kept = {name: x for name, x in kept.items() if name not in {"unet_strides", *BACKBONES["unet"]}}
        kept["backbone"] = named
    if "unet_channels" in run.config["recipe"] and not any(run.output_dir.glob("checkpoints/diffusion/*.pt")):
        kept.pop("unet_strides", None)
    if backbone := backbone_name(trained.architecture.name) if trained else _implied_backbone(run):
        kept.setdefault("backbone", RECIPE_VALUES["backbone"].read(backbone, literal=True))
    is_named = "controlnet" in stages and "cohort" not in stages and not stages >= set(shipped_pipeline()["stages"])
    wants_controlnet = is_named or "controlnet" in base.networks or controlnet_settings(run)
    if _concatenates(base):
        kept["mask_input"] = "concat"
    elif wants_controlnet and kept.get("backbone", "lean") in BACKBONES:  # Any other gets one if it takes one.
        kept.setdefault("mask_input", "controlnet")
    return kept


def needs_no_controlnet(run: Run, stages: Sequence[str]) -> bool:
    """Whether an earlier command of this run has taught the denoiser the masks that a ControlNet is to learn now."""
    model = run.value("model")
    if "controlnet" not in stages or "diffusion" in stages or not isinstance(model, RunModel):
        return False
    manifest = model.manifest if model.exists else model.base_manifest
    if not _concatenates(manifest) or manifest.scan_task:
        return False
    if manifest.networks["unet"] == model.base_manifest.networks.get("unet"):
        raise UserError(
            "base_model reads masks as input channels, so it takes no ControlNet. To teach it your scans and labels, "
            "run pipeline.yaml with --stages diffusion,generate."
        )
    if asked := controlnet_settings(run):
        raise UserError(
            f"The denoiser was trained with masks as input channels, so no ControlNet reads {brief(asked)}. Leave out "
            "that stage, or train in a new output_dir with --mask_input controlnet."
        )
    return True

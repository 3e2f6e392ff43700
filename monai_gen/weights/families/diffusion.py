"""Start and save of a diffusion U-Net with its conditioners."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from monai_gen.data.training.dataset import TrainingData
from monai_gen.diffusion.process import Process, process_for
from monai_gen.errors import UserError
from monai_gen.networks import Architecture, Conditioner, Denoiser
from monai_gen.networks.adapters import add_lora, merged, widened
from monai_gen.networks.conditioned import EARLY
from monai_gen.networks.conditioners.unet_inputs import conditioners_for
from monai_gen.networks.tuning.fast import channels_last
from monai_gen.weights.adapter_file import save_adapter
from monai_gen.weights.families.conditioning import (
    generator_sections,
    lacking_in_base,
    learned_parts,
    refuse_new_context,
    with_seeded_weights,
)
from monai_gen.weights.manifest import Labels
from monai_gen.weights.run_model import RunModel

logger = logging.getLogger(__name__)


def with_room_for(architecture: Architecture, added: Sequence[Conditioner]) -> Architecture:
    """A U-Net or ControlNet with input channels and cross-attention for the ``added`` conditioners."""
    arguments = dict(architecture.arguments)
    arguments["in_channels"] += sum(conditioner.channels for conditioner in added)
    if width := sum(conditioner.context_width for conditioner in added):
        before = arguments.get("cross_attention_dim") or 0
        arguments |= {"with_conditioning": True, "cross_attention_dim": before + width}
    return Architecture(name=architecture.name, arguments=arguments)


def new_unet(declared: partial, added: Sequence[Conditioner], seed: int) -> Any:
    own = Architecture.of(declared)
    if any(conditioner.context_width for conditioner in added):
        # Their tokens are the whole context.
        own = Architecture(name=own.name, arguments=own.arguments | {"cross_attention_dim": None})
    return with_room_for(own, added).build(seed, "unet")


def adapted_unet(unet: Any, added: Sequence[Conditioner]) -> Any:
    """A trained U-Net, widened for the ``added`` conditioners."""
    refuse_new_context(added)
    channels = sum(conditioner.channels for conditioner in added)
    return widened(unet, channels) if channels else unet


def start_unet(
    model: RunModel, declared: partial, extra: Sequence[Conditioner] = (), *, lora_rank: int = 0
) -> nn.Module:
    """A U-Net with room for the ``extra`` conditioners. A base model's starts with its output unchanged."""
    if (unet := model.from_base("unet")) is None:
        if lora_rank:
            raise UserError("lora_rank adapts a trained U-Net. Set --base_model to a model that has one.")
        return channels_last(new_unet(declared, extra, model.seed))
    base_learns = any(part.endswith("_conditioner") for part in model.base_manifest.networks)
    if lora_rank and (base_learns or learned_parts(extra)):
        raise UserError(
            "An adapter cannot hold a conditioner's own weights, such as a code's encoder. Unset lora_rank."
        )
    unet = adapted_unet(unet, lacking_in_base(model, extra))
    return channels_last(add_lora(unet, lora_rank, seed=model.seed) if lora_rank else unet)


def start_process(model: RunModel, scheduler: Any) -> Process:
    return model.base_manifest.process or process_for(scheduler)


def start_conditioners(
    model: RunModel, unet: nn.Module, scale: float, extra: Sequence[Conditioner] = (), **outside: Any
) -> list[Conditioner]:
    """The base model's, or those that the U-Net was built with, and then the ``extra`` ones that are new."""
    if model.base is not None and model.base_has_generator:
        own = model.base.conditioners(**outside)
    else:
        has_tokens = any(conditioner.context_width for conditioner in extra)
        own = [item for item in conditioners_for(unet, scale=scale) if not (has_tokens and item.name == "context")]
    return model.connected([*own, *with_seeded_weights(lacking_in_base(model, extra), model.seed)], **outside)


def _early_parts(unet: Any, early: Any) -> dict[str, nn.Module]:
    if early is None:
        return {}
    if early.weights is None:
        logger.warning("The run was past early_share of its steps when it resumed, so the model has no early U-Net.")
        return {}
    own = {key.removeprefix("unet."): value for key, value in early.weights.items() if key.startswith("unet.")}
    return {"early_unet": unet.architecture.load(own, source="The early U-Net")}


def save_unet(
    model: RunModel,
    denoiser: Denoiser,
    data: TrainingData,
    guidance: Mapping[str, float] | None = None,
    early: Any = None,
    num_steps: int | None = None,
) -> None:
    """``guidance`` has default scales by conditioner. LoRA is merged in, and also saved by itself.

    ``early`` is the trainer's ``EarlyWeights``, if it has any. ``num_steps`` becomes the default of sampling.
    """
    unet, conditioners, before, base = denoiser.unet, denoiser.conditioners, model.manifest, model.base_manifest
    sections: dict[str, Any] = generator_sections(model, denoiser, data)
    sections["unet_reads_augmentation"] = denoiser.unet_reads_augmentation
    early_parts = _early_parts(unet, early)
    scales = {name: scale for name, scale in before.sampling.guidance.items() if name != EARLY}
    scales |= denoiser.by_name(guidance or {}) | ({EARLY: early.guidance} if early_parts else {})
    num_steps = num_steps or before.sampling.num_steps
    sampling = before.sampling.model_copy(update={"guidance": scales, "num_steps": num_steps})
    if sampling != before.sampling:
        sections["sampling"] = sampling
    if any(conditioner.channels for conditioner in conditioners.values()):
        sections["labels"] = Labels.of(data, base.labels)
    if (
        "controlnet" in base.networks
        and base.networks["unet"].architecture.arguments["in_channels"] != unet.in_channels
    ):
        logger.warning("The base model's ControlNet does not fit the widened U-Net, and is left out.")
        sections |= {"without": ["controlnet"], "mask_conditioner": None, "control_conditioners": []}
    if "early_unet" in before.networks and not early_parts:
        logger.warning("The early U-Net was the replaced U-Net's, and is left out. Set early_share to keep a new one.")
        sections["without"] = [*sections.get("without", ()), "early_unet"]
    adapted = hasattr(unet, "lora_rank")
    networks = {"unet": merged(unet) if adapted else unet, **learned_parts(conditioners.values())}
    model.store(networks | early_parts, data, process=denoiser.process, **sections)
    if adapted:
        save_adapter(model.path.parent / "adapter.safetensors", unet, base=base, result=model.manifest)

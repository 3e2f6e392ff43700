"""Start and save of a backbone with its conditioners."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from monai_gen.data.slices import along_axes
from monai_gen.data.training.dataset import TrainingData
from monai_gen.diffusion.process import Process, process_for
from monai_gen.errors import UserError
from monai_gen.networks import Architecture, Conditioner, Denoiser
from monai_gen.networks.adapters import add_lora, merged, widened
from monai_gen.networks.backbones import backbone_architecture, refuse_unread, with_room_for
from monai_gen.networks.conditioned import EARLY
from monai_gen.networks.conditioners.masks import LabelConditioner
from monai_gen.networks.conditioners.unet_inputs import AugmentationConditioner, conditioners_for
from monai_gen.networks.protocols import layer_for_code, takes
from monai_gen.networks.tuning.fast import channels_last
from monai_gen.weights.adapter_file import save_adapter
from monai_gen.weights.families.conditioning import (
    generator_sections,
    lacking_in_base,
    learned_parts,
    refuse_new_context,
    with_seeded_weights,
)
from monai_gen.weights.licences import with_terms_of
from monai_gen.weights.manifest import Labels
from monai_gen.weights.pretrained_dit import pretrained_transformer
from monai_gen.weights.run_model import RunModel

logger = logging.getLogger(__name__)

_VOLUME_ROLES = ("mask", "scan", "code")
_MOST_LOCATED = 6


def _architecture(model: RunModel, declared: partial) -> Architecture:
    dims = model.manifest.spatial_dims
    return backbone_architecture(declared, model.latent_channels(), along_axes(model.factor(), dims)[:dims])


def _skeleton(model: RunModel, declared: partial) -> Any:
    """That of the backbone that the run starts with, which tells what it accepts."""
    base = model.base_manifest.networks.get("unet")
    return (base.architecture if base else _architecture(model, declared)).skeleton()


def start_concatenated_mask(
    model: RunModel,
    declared: partial,
    data: TrainingData,
    mask_input: str = "auto",
    *,
    body_label: int | None = None,
    lesions: Sequence[int] = (),
    beside: Sequence[Conditioner] = (),
    conditions: Sequence[str] = (),
) -> list[Conditioner]:
    """The conditioner through which the backbone itself reads the mask, if it is to.

    ``auto`` leaves the mask to a ControlNet wherever the backbone takes residuals. A backbone that reads a mask, scan
    or code through one of the conditioners ``beside`` gets no other. A base model's labels keep their channels, and
    new ones follow. With ``bearings`` among the ``conditions``, a new one locates some of the labels.
    """
    labels, base = [label for label in data.labels if label], model.base_manifest
    if any(item.role in _VOLUME_ROLES for item in beside):
        return []
    if base.scan_task is None and (stored := base.conditioner("LabelConditioner")):
        if mask_input in ("controlnet", "unused"):
            raise UserError(f"mask_input is {mask_input}, but base_model reads masks as input channels. Unset it.")
        known = stored.build()
        labels = list(dict.fromkeys([*known.labels, *labels, body_label or 0]))
        return [LabelConditioner(labels, known.factor, [*known.lesions, *lesions], known.located)]
    if mask_input == "unused" or not labels:
        return []
    if mask_input != "concat" and takes(unet := _skeleton(model, declared), "residuals"):
        return []
    if mask_input == "controlnet":
        raise UserError(f"mask_input is controlnet, but {type(unet).__name__} takes no residuals. Set it to concat.")
    if "bearings" in conditions and ("position" not in conditions or data.spatial_dims != 3):
        raise UserError("conditions has bearings, which need volumes and position. Add that, or leave bearings out.")
    return [LabelConditioner([*labels, body_label or 0], model.factor(), lesions, located(labels, lesions, conditions))]


def located(labels: Sequence[int], lesions: Sequence[int], conditions: Sequence[str]) -> list[int]:
    """A few labels tell a place as well as many. A lesion may lie anywhere, so it tells none."""
    organs = [label for label in labels if label and label not in lesions and "bearings" in conditions]
    return organs[:: 1 + (len(organs) - 1) // _MOST_LOCATED] if organs else []


def start_augmentation_code(model: RunModel, declared: partial, augmented: bool) -> list[Conditioner]:
    """The conditioner that names augmented copies to a backbone which has no layer for that."""
    return [AugmentationConditioner()] if augmented and not layer_for_code(_skeleton(model, declared)) else []


def _new_unet(own: Architecture, added: Sequence[Conditioner], pretrained: str | None, seed: int) -> Any:
    if any(conditioner.context_width for conditioner in added):
        # Their tokens are the whole context.
        own = Architecture(name=own.name, arguments=own.arguments | {"cross_attention_dim": None})
    own = with_room_for(own, added)
    return own.build(seed, "unet") if pretrained is None else pretrained_transformer(own, pretrained, seed)


def _continued_mask(model: RunModel, extra: Sequence[Conditioner]) -> LabelConditioner | None:
    """The one of these that reads the base model's labels in the same channels, and maybe others after them."""
    own = next((item for item in extra if isinstance(item, LabelConditioner)), None)
    if own is None or (stored := model.base_manifest.conditioner("LabelConditioner")) is None:
        return None
    known = stored.build()
    return own if (own.labels[: len(known.labels)], own.located) == (known.labels, known.located) else None


def _added(model: RunModel, extra: Sequence[Conditioner]) -> list[Conditioner]:
    return lacking_in_base(model, [item for item in extra if item is not _continued_mask(model, extra)])


def _widened_for(model: RunModel, unet: Any, extra: Sequence[Conditioner]) -> Any:
    if (mask := _continued_mask(model, extra)) is not None:
        stored = [item.build() for item in model.base_manifest.conditioners]
        place = [item.name for item in stored].index(mask.name)
        if new := mask.channels - stored[place].channels:
            unet = widened(unet, new, before_last=sum(item.channels for item in stored[place + 1 :]))
    added = _added(model, extra)
    refuse_new_context(added)
    refuse_unread(unet, added)
    channels = sum(conditioner.channels for conditioner in added)
    return widened(unet, channels) if channels else unet


def start_unet(
    model: RunModel,
    declared: partial,
    extra: Sequence[Conditioner] = (),
    *,
    lora_rank: int = 0,
    pretrained: str | None = None,
) -> nn.Module:
    """A backbone with room for the ``extra`` conditioners.

    A base model's, or a ``pretrained`` transformer, starts with its output unchanged.
    """
    if (unet := model.from_base("unet")) is None:
        if lora_rank and pretrained is None:
            raise UserError("lora_rank adapts a trained network. Set base_model or pretrained_backbone.")
        unet = _new_unet(_architecture(model, declared), extra, pretrained, model.seed)
        refuse_unread(unet, extra)
    else:
        base_learns = any(part.endswith("_conditioner") for part in model.base_manifest.networks)
        if lora_rank and (base_learns or learned_parts(extra)):
            raise UserError(
                "An adapter cannot hold a conditioner's own weights, such as a code's encoder. Unset lora_rank."
            )
        unet = _widened_for(model, unet, extra)
    return channels_last(add_lora(unet, lora_rank, seed=model.seed) if lora_rank else unet)


def start_process(model: RunModel, scheduler: Any) -> Process:
    return model.base_manifest.process or process_for(scheduler)


def start_conditioners(
    model: RunModel,
    unet: nn.Module,
    scale: float,
    extra: Sequence[Conditioner] = (),
    *,
    wanted: Sequence[str] | None = None,
    required: Sequence[str] = (),
    **outside: Any,
) -> list[Conditioner]:
    """The base model's, or those that the backbone was built with, and then the ``extra`` ones that are new.

    A new backbone does without the ``wanted`` conditions that it does not accept, unless they are ``required``.
    """
    if model.base is not None and model.base_has_generator:
        own, mask = model.base.conditioners(**outside), _continued_mask(model, extra)
        own = [mask if mask is not None and item.name == mask.name else item for item in own]
    else:
        has_tokens = any(conditioner.context_width for conditioner in extra)
        own = conditioners_for(unet, scale=scale, wanted=None if wanted is None else [*wanted, *required])
        own = [item for item in own if not (has_tokens and item.name == "context")]
        if "bearings" in required and not any(getattr(item, "located", ()) for item in extra):
            raise UserError("conditions has bearings, which need labelled organs and mask_input concat. Leave it out.")
        names = {"bearings", *(item.name for item in (*own, *extra))}
        if refused := [name for name in required if name not in names]:
            raise UserError(
                f"{type(unet).__name__} does not accept the condition {refused[0]}. Use a backbone that does, or set "
                "conditions to a list without it."
            )
        if unread := [name for name in wanted or () if name not in names]:
            logger.info("%s is not told the %s, which it does not accept.", type(unet).__name__, " or ".join(unread))
    return model.connected([*own, *with_seeded_weights(_added(model, extra), model.seed)], **outside)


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
    *,
    mask_guidance: float | None = None,
    body_label: int | None = None,
) -> None:
    """``guidance`` has default scales by conditioner. LoRA is merged in, and also saved by itself.

    ``early`` is the trainer's ``EarlyWeights``, if it has any. ``num_steps`` becomes the default of sampling.
    ``mask_guidance`` and ``body_label``, the one that was made from the CT, are for a concatenated mask. A base
    model that reads one keeps its own scale.
    """
    unet, conditioners, before, base = denoiser.unet, denoiser.conditioners, model.manifest, model.base_manifest
    sections: dict[str, Any] = generator_sections(model, denoiser, data) | with_terms_of(unet, before)
    sections["unet_reads_augmentation"] = denoiser.unet_reads_augmentation
    early_parts = _early_parts(unet, early)
    scales = {name: scale for name, scale in before.sampling.guidance.items() if name != EARLY}
    scales |= {} if mask_guidance is None or base.conditioner("LabelConditioner") else {"mask": mask_guidance}
    scales |= denoiser.by_name(guidance or {}) | ({EARLY: early.guidance} if early_parts else {})
    num_steps = num_steps or before.sampling.num_steps
    sampling = before.sampling.model_copy(update={"guidance": scales, "num_steps": num_steps})
    if sampling != before.sampling:
        sections["sampling"] = sampling
    if any(conditioner.channels for conditioner in conditioners.values()):
        is_read = any(body_label in item.labels for item in conditioners.values() if isinstance(item, LabelConditioner))
        sections["labels"] = Labels.of(data, base.labels).with_added_body(body_label if is_read else None)
    if "controlnet" in base.networks and base.networks["unet"].architecture != unet.architecture:
        logger.warning("The base model's ControlNet does not fit the widened U-Net, and is left out.")
        sections |= {"without": ["controlnet"], "mask_conditioner": None, "control_conditioners": []}
    if "early_unet" in before.networks and not early_parts:
        logger.warning("The early U-Net was the replaced U-Net's, and is left out. Set early_share to keep a new one.")
        sections["without"] = [*sections.get("without", ()), "early_unet"]
    adapted = hasattr(unet, "lora_rank")
    networks = {"unet": merged(unet) if adapted else unet, **learned_parts(conditioners.values())}
    model.store(networks | early_parts, data, process=denoiser.process, **sections)
    if adapted and "unet" in base.networks:
        save_adapter(model.path.parent / "adapter.safetensors", unet, base=base, result=model.manifest)
